// What generated kernels call. NVRTC gets this text with folds.hpp in place of its include, and no header.
#define EPIFUSE_INLINE __device__ __forceinline__
#define EPIFUSE_UNROLL _Pragma("unroll")
#include "codegen/folds.hpp"

// Elements in one aligned load or store.
template <int Bytes>
struct alignas(Bytes) Chunk {
  unsigned words[Bytes / 4];
};
template <>
struct Chunk<2> {
  unsigned short words[1];
};
template <>
struct Chunk<1> {
  unsigned char words[1];
};

// Each type reads element `at` of a chunk. One that kernels write also rounds, and packs rounded values into a word.
struct float32 {
  static constexpr int kBytes = 4;
  template <class C>
  static EPIFUSE_INLINE float read(const C& chunk, int at) {
    return __uint_as_float(chunk.words[at]);
  }
  static EPIFUSE_INLINE float round(float x) { return x; }
  static EPIFUSE_INLINE unsigned pack(const float* values, int word) { return __float_as_uint(values[word]); }
};

struct float64 {
  static constexpr int kBytes = 8;
  template <class C>
  static EPIFUSE_INLINE double read(const C& chunk, int at) {
    return __hiloint2double(chunk.words[2 * at + 1], chunk.words[2 * at]);
  }
  static EPIFUSE_INLINE double round(double x) { return x; }
  static EPIFUSE_INLINE unsigned pack(const double* values, int word) {
    return word % 2 ? __double2hiint(values[word / 2]) : __double2loint(values[word / 2]);
  }
};

struct bfloat16 {
  static constexpr int kBytes = 2;
  template <class C>
  static EPIFUSE_INLINE float read(const C& chunk, int at) {
    const unsigned word = chunk.words[at / 2];
    return __uint_as_float(at % 2 ? word & 0xffff0000U : word << 16);
  }
  static EPIFUSE_INLINE float round(float x) {
    unsigned bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.F));
#else
    bits = x != x ? 0x7fff0000U : (bits + 0x7fffU + (bits >> 16 & 1U)) & 0xffff0000U;
#endif
    return __uint_as_float(bits);
  }
  static EPIFUSE_INLINE unsigned pack(const float* values, int word) {
    return __byte_perm(__float_as_uint(values[2 * word]), __float_as_uint(values[2 * word + 1]), 0x7632);
  }
};

struct float16 {
  static constexpr int kBytes = 2;
  static EPIFUSE_INLINE float widen(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  static EPIFUSE_INLINE unsigned narrow(float low, float high) {
    unsigned bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(bits)
        : "f"(low), "f"(high));
#endif
    return bits;
  }
  template <class C>
  static EPIFUSE_INLINE float read(const C& chunk, int at) {
    return widen(chunk.words[at / 2] >> 16 * (at % 2));
  }
  static EPIFUSE_INLINE float round(float x) { return widen(narrow(x, 0.F)); }
  static EPIFUSE_INLINE unsigned pack(const float* values, int word) {
    return narrow(values[2 * word], values[2 * word + 1]);
  }
};

struct float8_e4m3fn {
  static constexpr int kBytes = 1;
  template <class C>
  static EPIFUSE_INLINE float read(const C& chunk, int at) {
    const unsigned bits = chunk.words[at / 4] >> 8 * (at % 4), size = bits & 0x7fU;
    return __uint_as_float((bits & 0x80U) << 24 | (size == 0x7fU ? 0x7fffffffU : size << 20)) * 0x1p120F;
  }
};

struct float8_e5m2 {
  static constexpr int kBytes = 1;
  template <class C>
  static EPIFUSE_INLINE float read(const C& chunk, int at) {
    return float16::widen(chunk.words[at / 4] >> 8 * (at % 4) << 8);
  }
};

struct uint8 {
  static constexpr int kBytes = 1;
  template <class C>
  static EPIFUSE_INLINE float read(const C& chunk, int at) {
    return chunk.words[at / 4] >> 8 * (at % 4) & 0xffU;
  }
};

struct boolean {
  static constexpr int kBytes = 1;
  template <class C>
  static EPIFUSE_INLINE float read(const C& chunk, int at) {
    return (chunk.words[at / 4] & 0xffU << 8 * (at % 4)) != 0 ? 1.F : 0.F;
  }
  template <class T>
  static EPIFUSE_INLINE float round(T x) {
    return x != 0 ? 1.F : 0.F;
  }
  static EPIFUSE_INLINE unsigned pack(const float* values, int word) {
    values += 4 * word;
    return (values[0] != 0) | (values[1] != 0) << 8 | (values[2] != 0) << 16 | (values[3] != 0) << 24;
  }
};

struct int32 {
  static constexpr int kBytes = 4;
  template <class C>
  static EPIFUSE_INLINE long long read(const C& chunk, int at) {
    return static_cast<int>(chunk.words[at]);
  }
  template <class T>
  static EPIFUSE_INLINE long long round(T x) {
    return static_cast<int>(x);
  }
  static EPIFUSE_INLINE unsigned pack(const long long* values, int word) { return values[word]; }
};

struct int64 {
  static constexpr int kBytes = 8;
  template <class C>
  static EPIFUSE_INLINE long long read(const C& chunk, int at) {
    return 1ULL * chunk.words[2 * at + 1] << 32 | chunk.words[2 * at];
  }
  template <class T>
  static EPIFUSE_INLINE long long round(T x) {
    return static_cast<long long>(x);
  }
  static EPIFUSE_INLINE unsigned pack(const long long* values, int word) { return values[word / 2] >> 32 * (word % 2); }
};

EPIFUSE_INLINE unsigned picked(long long index, unsigned count, bool& are_all_in_range) {
  const bool is_in_range = static_cast<unsigned long long>(index) < count;
  are_all_in_range &= is_in_range;
  return is_in_range ? index : 0;
}

EPIFUSE_INLINE float compare(long long a, long long b) { return a < b ? -1.F : a > b ? 1.F : 0.F; }

template <class Type, int Count>
EPIFUSE_INLINE Chunk<Count * Type::kBytes> load(const char* base, unsigned address) {
  return *reinterpret_cast<const Chunk<Count * Type::kBytes>*>(base + 1ULL * address * Type::kBytes);
}

template <class Type, class... Values>
EPIFUSE_INLINE void store(void* base, unsigned address, Values... given) {
  constexpr int kBytes = sizeof...(Values) * Type::kBytes;
  const decltype(Type::round(0.F)) values[sizeof...(Values) + 3] = {given...};
  Chunk<kBytes> chunk;
  EPIFUSE_UNROLL
  for (int word = 0; 4 * word < kBytes; ++word) chunk.words[word] = Type::pack(values, word);
  *reinterpret_cast<Chunk<kBytes>*>(static_cast<char*>(base) + 1ULL * address * Type::kBytes) = chunk;
}

// For x below 2^31.
EPIFUSE_INLINE unsigned quotient(unsigned x, unsigned magic, unsigned shift) {
  return (__umulhi(x, magic) + x) >> shift;
}

EPIFUSE_INLINE unsigned clamped(int x, int most) { return min(max(x, 0), most); }

EPIFUSE_INLINE Moments from_above(Moments state, int offset) {
  return {__shfl_down_sync(~0U, state.mean, offset), __shfl_down_sync(~0U, state.squares, offset),
          __shfl_down_sync(~0U, state.count, offset)};
}

// Thread i absorbs i + From / 2, then i + From / 4, and so on to i + To.
template <class Fold, int From, int To>
EPIFUSE_INLINE Moments across_lanes(Moments state) {
  EPIFUSE_UNROLL
  for (int offset = From / 2; offset >= To; offset /= 2) state = Fold::merge(state, from_above(state, offset));
  return state;
}

// The same tree, from Width down to Offset, for one thread that stands in for all of eager's that it absorbs.
template <class Fold, int Length, int Vector, int Threads, int Width, int Offset>
EPIFUSE_INLINE Moments within_lane(const float* row, int thread) {
  if constexpr (Offset >= Width) {
    return Fold::share(row, Length, Vector, thread, Threads);
  } else {
    const Moments own = within_lane<Fold, Length, Vector, Threads, Width, 2 * Offset>(row, thread);
    return Fold::merge(own, within_lane<Fold, Length, Vector, Threads, Width, 2 * Offset>(row, thread + Offset));
  }
}

// One warp, or the team if that is less, does the work of eager's Width x Height threads. Busy of those rows of
// threads, a power of two, have any element. Every thread of the team gets the result.
template <class Fold, int Length, int Vector, int Width, int Height, int Busy, int Team>
EPIFUSE_INLINE Moments fold(const float* shared) {
  constexpr int kLanes = Team < 32 ? Team : 32, kAcross = kLanes / Busy < Width ? kLanes / Busy : Width;
  const float* row = static_cast<const float*>(__builtin_assume_aligned(shared, 16));
  Moments state = {0, 0, 0};
  Team > 32 ? __syncthreads() : __syncwarp();
  if (Team <= 32 || threadIdx.x < 32) {
    const int thread = threadIdx.x / kAcross % Busy * Width + threadIdx.x % kAcross;
    state =
        across_lanes<Fold, kAcross, 1>(within_lane<Fold, Length, Vector, Width * Height, Width, kAcross>(row, thread));
    EPIFUSE_UNROLL
    for (int idle = Height / 2; idle >= Busy; idle /= 2) state = Fold::merge(state, {0, 0, 0});
    state = across_lanes<Fold, Busy * kAcross, kAcross>(state);
  }
  if constexpr (Team > 32) {
    __shared__ Moments found;
    if (threadIdx.x == 0) found = state;
    __syncthreads();
    return found;
  } else {
    __syncwarp();
    return {__shfl_sync(~0U, state.mean, 0, Team), __shfl_sync(~0U, state.squares, 0, Team), 0};
  }
}

// For eager's 32 whole warps, which the team's share out. One warp's lanes would all meet in one bank of memory.
template <class Fold, int Length, int Team>
EPIFUSE_INLINE Moments fold_by_warps(const float* row) {
  __shared__ Moments warps[32];
  const int lane = threadIdx.x % 32;
  __syncthreads();
  for (int warp = threadIdx.x / 32; warp < 32; warp += Team / 32) {
    const Moments state = across_lanes<Fold, 32, 1>(Fold::share(row, Length, 1, 32 * warp + lane, 1024));
    if (lane == 0) warps[warp] = state;
  }
  __syncthreads();
  return {0, __shfl_sync(~0U, across_lanes<Fold, 32, 1>(warps[lane]).squares, 0), 0};
}

struct Sum {
  static EPIFUSE_INLINE float of(float a, float b) { return a + b; }
};

struct Max {
  static EPIFUSE_INLINE float of(float a, float b) { return a > b || a != a ? a : b; }
};

// Every thread of the team gets it. Turns alternate between two places, so that one barrier is enough.
template <class Join, int Team, int Site>
EPIFUSE_INLINE float across_team(float x, unsigned turn) {
  EPIFUSE_UNROLL
  for (int offset = (Team < 32 ? Team : 32) / 2; offset > 0; offset /= 2)
    x = Join::of(x, __shfl_xor_sync(~0U, x, offset));
  if constexpr (Team > 32) {
    __shared__ __align__(16) float warps[2][(Team / 32 + 3) / 4 * 4];
    if (threadIdx.x % 32 == 0) warps[turn % 2][threadIdx.x / 32] = x;
    __syncthreads();
    x = warps[turn % 2][0];
    EPIFUSE_UNROLL
    for (int warp = 1; warp < Team / 32; ++warp) x = Join::of(x, warps[turn % 2][warp]);
  }
  return x;
}

// A thread's elements must be taken in order, so it loads the next few while it works through the last.
template <class Type, int Threads>
EPIFUSE_INLINE void group_moments(const char* x, void* out, unsigned offset, unsigned length) {
  constexpr int kAhead = 16;
  const unsigned start = offset + blockIdx.x * length;
  Chunk<Type::kBytes> next[kAhead];
  const auto fetch = [&](unsigned first) {
    EPIFUSE_UNROLL
    for (int turn = 0; turn < kAhead; ++turn)
      next[turn] = load<Type, 1>(x, start + min(first + turn * Threads, length - 1));
  };
  Moments state = {0, 0, 0};
  fetch(threadIdx.x);
  for (unsigned first = threadIdx.x; first < length; first += kAhead * Threads) {
    float values[kAhead];
    EPIFUSE_UNROLL
    for (int turn = 0; turn < kAhead; ++turn) values[turn] = Type::read(next[turn], 0);
    fetch(first + kAhead * Threads);
    EPIFUSE_UNROLL
    for (int turn = 0; turn < kAhead; ++turn) {
      if (first + turn * Threads < length) state = GroupFold::take(state, values[turn]);
    }
  }
  state = across_lanes<GroupFold, 32, 1>(state);
  if constexpr (Threads > 32) {
    __shared__ Moments warps[Threads / 32];
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = state;
    __syncthreads();
    state = across_lanes<GroupFold, Threads / 32, 1>(warps[threadIdx.x % (Threads / 32)]);
  }
  if (threadIdx.x == 0) store<float32>(out, 2 * blockIdx.x, state.mean, state.squares / state.count);
}
