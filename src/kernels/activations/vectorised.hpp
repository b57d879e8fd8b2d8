// Builds a CPU kernel once for each instruction set, and runs the best that the processor has.
#pragma once

#if defined(__GNUC__) && defined(__x86_64__)
#define EPIFUSE_X86
#include <cpuid.h>
#endif

namespace epifuse {

#if defined(EPIFUSE_X86)
enum class Instructions : unsigned char { oldest, avx2, avx512 };  // the last two with F16C

// Asked of the processor itself, since the compilers' own ways need a run-time library that not every target has.
inline Instructions find_instructions() {
  constexpr unsigned kBasics = bit_OSXSAVE | bit_AVX | bit_F16C, kSavesAvx = 0x6, kSavesAvx512 = 0xe6;
  constexpr unsigned kAvx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
  if (__get_cpuid(1, &a, &b, &c, &d) == 0 || (c & kBasics) != kBasics) return Instructions::oldest;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) == 0 || (b & bit_AVX2) == 0 || (saved & kSavesAvx) != kSavesAvx)
    return Instructions::oldest;
  return (b & kAvx512) == kAvx512 && (saved & kSavesAvx512) == kSavesAvx512 ? Instructions::avx512 : Instructions::avx2;
}

inline const Instructions best_instructions = find_instructions();

template <class Body>
__attribute__((flatten, noinline, target("avx512f,avx512bw,avx512dq,avx512vl,f16c"))) void with_avx512(
    const Body& body) {
  body();
}

template <class Body>
__attribute__((flatten, noinline, target("avx2,f16c"))) void with_avx2(const Body& body) {
  body();
}
#endif

template <class Body>
#if defined(__GNUC__)
__attribute__((flatten, noinline))
#endif
void with_oldest(const Body& body) {
  body();
}

template <class Body>
void vectorised(const Body& body) {
#if defined(EPIFUSE_X86)
  if (best_instructions == Instructions::avx512) return with_avx512(body);
  if (best_instructions == Instructions::avx2) return with_avx2(body);
#endif
  with_oldest(body);
}

}  // namespace epifuse
