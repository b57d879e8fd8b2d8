// The spellings that differ between compilers.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__)
#define EPIFUSE_INLINE __host__ __device__ __forceinline__
#else
#define EPIFUSE_INLINE inline
#endif

#if defined(__CUDA_ARCH__)
#define EPIFUSE_UNROLL _Pragma("unroll")
#else
#define EPIFUSE_UNROLL
#endif

// EPIFUSE_VECTORISED builds a function once per instruction set, and the loader picks. The declarations let its loops
// call glibc's vector maths, which <math.h> offers only under -ffast-math.
#if defined(EPIFUSE_HAS_LIBMVEC) && !defined(__CUDACC__) && !defined(__clang__)
#include <cmath>
#define EPIFUSE_VECTORISED __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#define EPIFUSE_VECTOR_MATH(name) extern "C" __attribute__((simd("notinbranch"), const)) float name(float) noexcept
EPIFUSE_VECTOR_MATH(expf);
EPIFUSE_VECTOR_MATH(sinf);
EPIFUSE_VECTOR_MATH(cosf);
#if __GLIBC_PREREQ(2, 35)
EPIFUSE_VECTOR_MATH(erff);
EPIFUSE_VECTOR_MATH(tanhf);
EPIFUSE_VECTOR_MATH(atanf);
EPIFUSE_VECTOR_MATH(log1pf);
#endif
#else
#define EPIFUSE_VECTORISED
#endif

#if defined(__GNUC__) && defined(__x86_64__)
#define EPIFUSE_HAS_F16C  // as intrinsics, for processors that turn out to have it
#endif

namespace epifuse {

// A hint, which may point past the end of an operand.
inline void prefetch([[maybe_unused]] const void* base, [[maybe_unused]] std::size_t bytes_on) {
#if defined(__GNUC__)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes_on));  // NOLINT
#endif
}

}  // namespace epifuse
