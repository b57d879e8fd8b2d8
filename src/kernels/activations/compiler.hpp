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

namespace epifuse {

// A hint, which may point past the end of an operand.
inline void prefetch([[maybe_unused]] const void* base, [[maybe_unused]] std::size_t bytes_on) {
#if defined(__GNUC__)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes_on));  // NOLINT
#endif
}

}  // namespace epifuse
