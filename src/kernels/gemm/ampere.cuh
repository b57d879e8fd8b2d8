// The main loop on mma.sync, for GPUs from sm_75 on. A block takes one tile, and two blocks share a processor where
// they fit, so that one's epilogue hides behind the other's products.
#pragma once

#include "kernels/gemm/tile.cuh"

namespace epifuse::gemm {

template <int kIndex, bool kBackward>
struct Ampere {
  static constexpr WarpTiling kTiling = warp_tiling(kIndex, kBackward);
  static constexpr int kSlabs = kTiling.rows / 16, kColumns = kTiling.columns;
  static constexpr int kThreads = kTiling.threads(), kBlocks = kTiling.blocks;
  static constexpr bool kTakesProducts = true;
  using Source = Matrix;

  static __device__ int row_of(int warp, int slab) { return warp * kTiling.rows + 16 * slab; }

  template <class Pair, class Cell>
  static __device__ __forceinline__ void store_matrix(const Pair* pairs, Cell cell) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<Pair*>(cell(lane / 4 + 8 * (i % 2), i / 2))[lane % 4] = pairs[i];
  }

  // A chunk goes through shared memory, so that each lane writes 16 bytes at once.
  template <int kWidth>
  class Store {
   public:
    static constexpr int kBytes = 2 * kChunkRows * kWidth;

    __device__ explicit Store(char* buffer) : buffer_(buffer) {}

    template <class Pair>
    __device__ __forceinline__ void operator()(const Matrix& to, const Pair (&pairs)[kWidth / 4], int row, int column) {
      constexpr int kCells = kWidth / 8;
      __syncwarp();
#pragma unroll
      for (int block = 0; block < kWidth / 16; ++block) {
        store_matrix(pairs + 4 * block,
                     [&](int line, int half) { return buffer_ + swizzled<kCells>(line, 2 * block + half); });
      }
      __syncwarp();
#pragma unroll
      for (int first = 0; first < kChunkRows; first += 32 / kCells) {
        const int line = first + threadIdx.x % 32 / kCells, cell = threadIdx.x % kCells;
        const uint4 bits = *reinterpret_cast<const uint4*>(buffer_ + swizzled<kCells>(line, cell));
        if (row + line < to.rows && column + 8 * cell < to.columns)
          __stwb(reinterpret_cast<uint4*>(entry(to, row + line, column + 8 * cell)), bits);
      }
    }

    __device__ void drain() const {}

   private:
    char* buffer_;
  };
};

// Copies kRows x kCells cells of 16 bytes into each stage. Past K they are zeros. Any other row or column past the edge
// repeats the last, and gives sums that are never stored.
template <class Loop, int kRows, int kCells>
class Copier {
  static constexpr int kRowsPerPass = Loop::kThreads / kCells, kPasses = kRows / kRowsPerPass;
  static constexpr bool kIsAsync = Loop::kTiling.is_async();
  static_assert(kRows % kRowsPerPass == 0 && kRowsPerPass % 8 == 0);

 public:
  static constexpr int kBytes = 16 * kRows * kCells;

  // source(row) is the start of that row of the tile.
  template <class Source>
  __device__ __forceinline__ Copier(char* stages, Source source) : to_(stages + swizzled<kCells>(line(0), cell())) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) from_[pass] = source(line(pass));
  }

  static __device__ int cell() { return threadIdx.x % kCells; }
  static __device__ int line(int pass) { return pass * kRowsPerPass + threadIdx.x / kCells; }

  // Starts one of `parts` shares of a stage, and moves on by `stride` elements. is_inside(row) is false past K.
  template <class IsInside>
  __device__ __forceinline__ void start(int stage_at, int part, int parts, std::int64_t stride, IsInside is_inside) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * parts / kPasses != part) continue;
      if constexpr (kIsAsync) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                         static_cast<unsigned>(__cvta_generic_to_shared(place(stage_at, pass)))),
                     "l"(from_[pass]), "r"(is_inside(line(pass)) ? 16 : 0));
      } else {
        held_[pass] = is_inside(line(pass)) ? __ldg(reinterpret_cast<const uint4*>(from_[pass])) : uint4{};
      }
      from_[pass] += stride;
    }
  }

  __device__ __forceinline__ void land(int stage_at) const {
#pragma unroll
    for (int pass = 0; pass < kPasses && !kIsAsync; ++pass)
      *reinterpret_cast<uint4*>(place(stage_at, pass)) = held_[pass];
  }

 private:
  __device__ char* place(int stage_at, int pass) const { return to_ + stage_at + 16 * pass * kRowsPerPass * kCells; }

  char* to_;
  const std::uint16_t* from_[kPasses];
  uint4 held_[kPasses];  // where there is no cp.async
};

template <bool kTransposed>
__device__ __forceinline__ void load_matrices(unsigned (&to)[4], unsigned from) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
  }
}

// 16 x 16 times 16 x 8.
__device__ __forceinline__ void multiply_add(float* sums, const unsigned (&a)[4], const unsigned* b) {
#define EPIFUSE_SUMS "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
#define EPIFUSE_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : EPIFUSE_SUMS                                                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#if __CUDA_ARCH__ < 800
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : EPIFUSE_SUMS
                 : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#else
  if constexpr (std::is_same_v<Element, Half>) {
    EPIFUSE_MMA("f16");
  } else {
    EPIFUSE_MMA("bf16");
  }
#endif
}

// K is summed in order, in one accumulator, which is what gives cuBLAS's bits.
template <class Job>
class AmperePipeline {
  using Loop = typename Job::Loop;
  static constexpr WarpTiling kTiling = Loop::kTiling;
  static constexpr bool kByRows = Job::kWeightsByRows, kIsAsync = kTiling.is_async();
  static constexpr int kDepth = kTiling.depth, kStages = kTiling.stages;
  static constexpr int kRows = kTiling.tile_rows(), kColumns = kTiling.tile_columns(), kAcross = kTiling.across;
  static constexpr int kPanel = Loop::kColumns / 2;
  // A turn multiplies a slice of 16 along K by a group of blocks, each 16 columns wide: as many as registers allow.
  static constexpr int kBlocks = kIsAsync && Loop::kColumns >= 64 ? 4 : 2, kGroups = Loop::kColumns / 16 / kBlocks;
  static constexpr int kTurns = kDepth / 16 * kGroups;
  static constexpr int kXCells = kDepth / 8, kWeightCells = kByRows ? kColumns / 8 : kXCells;
  using XCopier = Copier<Loop, kRows, kXCells>;
  using WeightCopier = Copier<Loop, kByRows ? kDepth : kColumns, kWeightCells>;
  static constexpr int kStageBytes = XCopier::kBytes + WeightCopier::kBytes;
  static_assert(kStages * kStageBytes == kTiling.shared_bytes());
  static_assert(Loop::kThreads / 32 * Job::kScratchBytes <= kTiling.shared_bytes());

 public:
  __device__ __forceinline__ AmperePipeline(const Job& job, char* shared, Corner at)
      : job_(job),
        shared_(__cvta_generic_to_shared(shared)),
        x_(shared, [&](int line) { return entry(job.x, min(at.row + line, job.x.rows - 1), 8 * XCopier::cell()); }),
        weights_(shared + XCopier::kBytes, [&](int line) {
          if constexpr (kByRows) {
            const auto [weight, column] = job.panel_of(at.tile_column, 0);
            return entry(*weight, line, min(column + 8 * WeightCopier::cell(), weight->columns - 8));
          } else {
            const auto [weight, column] = job.panel_of(at.tile_column + line / Loop::kColumns, line / kPanel % 2);
            return entry(*weight, min(column + line % kPanel, weight->rows - 1), 8 * WeightCopier::cell());
          }
        }) {}

  __device__ __forceinline__ void multiply(int down, int across, float (&sums)[Loop::kSlabs][kPanel]) {
    constexpr int kParts = kIsAsync ? kTurns - 1 : 1;
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) {
      start(stage * kStageBytes, 0, 1);
      end(stage * kStageBytes);
    }
    wait();
    unsigned x[2][Loop::kSlabs][4], weights[2][kBlocks][4];  // one is multiplied while the other is read
    read_x(x[0], 0, 0, down);
    read_weights(weights[0], 0, 0, across);
    int reading = 0, writing = (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (int step = 0; step < job_.schedule.steps; ++step) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int slice = turn / kGroups, next = (turn + 1) % kTurns;
        if (next == 0) {  // all of this stage has been read
          end(writing);
          wait();
          writing = reading;
          reading = reading == (kStages - 1) * kStageBytes ? 0 : reading + kStageBytes;
        }
        if (next % kGroups == 0) read_x(x[(slice + 1) % 2], reading, next / kGroups, down);
        read_weights(weights[next % 2], reading, next, across);
        if (turn < kParts) start(writing, turn, kParts);
        accumulate(sums, turn % kGroups, x[slice % 2], weights[turn % 2]);
      }
    }
    if constexpr (kIsAsync) asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();  // the epilogue takes the stages' memory
  }

 private:
  __device__ __forceinline__ void start(int stage_at, int part, int parts) {
    const auto has_cell = [&](int /*line*/) { return 8 * XCopier::cell() < left_; };
    x_.start(stage_at, part, parts, kDepth, has_cell);
    if constexpr (kByRows) {
      weights_.start(stage_at, part, parts, kDepth * job_.weight.pitch, [&](int line) { return line < left_; });
    } else {
      weights_.start(stage_at, part, parts, kDepth, has_cell);
    }
  }

  __device__ __forceinline__ void end(int stage_at) {
    if constexpr (kIsAsync) asm volatile("cp.async.commit_group;" ::: "memory");
    x_.land(stage_at);
    weights_.land(stage_at);
    left_ -= kDepth;
  }

  static __device__ __forceinline__ void wait() {
    if constexpr (kIsAsync) asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
  }

  // In a swizzled row, 16 values on are 32 bytes on by exclusive or.
  __device__ __forceinline__ void read_x(unsigned (&to)[Loop::kSlabs][4], int stage_at, int slice, int down) const {
    const int lane = threadIdx.x % 32;
    const unsigned from =
        shared_ + stage_at + (swizzled<kXCells>(Loop::row_of(down, 0) + lane % 16, lane / 16) ^ 32 * slice);
#pragma unroll
    for (int slab = 0; slab < Loop::kSlabs; ++slab) load_matrices<false>(to[slab], from + slab * 16 * 16 * kXCells);
  }

  __device__ __forceinline__ void read_weights(unsigned (&to)[kBlocks][4], int stage_at, int turn, int across) const {
    constexpr int kSixteenRows = 16 * 16 * kWeightCells;
    const int lane = threadIdx.x % 32, slice = turn / kGroups;
    const int first = kByRows
                          ? swizzled<kWeightCells>(lane % 16, lane / 16)
                          : swizzled<kWeightCells>(across * Loop::kColumns + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int block = turn % kGroups * kBlocks + i, along = kByRows ? block : slice;
      const int at = (first ^ 32 * (along % 4)) + 128 * (along / 4) + (kByRows ? slice : block) * kSixteenRows;
      load_matrices<kByRows>(to[i], shared_ + stage_at + XCopier::kBytes + at);
    }
  }

  static __device__ __forceinline__ void accumulate(float (&sums)[Loop::kSlabs][kPanel], int group,
                                                    const unsigned (&x)[Loop::kSlabs][4],
                                                    const unsigned (&weights)[kBlocks][4]) {
#pragma unroll
    for (int eighth = 0; eighth < 2 * kBlocks; ++eighth) {
#pragma unroll
      for (int i = 0; i < Loop::kSlabs; ++i) {
        const int slab = eighth % 2 == 0 ? i : Loop::kSlabs - 1 - i;  // to and fro, so that an operand is reused
        multiply_add(sums[slab] + 8 * kBlocks * group + 4 * eighth, x[slab], weights[eighth / 2] + eighth % 2 * 2);
      }
    }
  }

  const Job& job_;
  unsigned shared_;
  XCopier x_;
  WeightCopier weights_;
  int left_ = job_.x.columns;  // of K, from the stage being started on
};

template <class Job>
__device__ __forceinline__ void run_on_ampere(const Job& job) {
  using Loop = typename Job::Loop;
  constexpr int kDown = Loop::kTiling.down, kAcross = Loop::kTiling.across, kRows = Loop::kTiling.tile_rows();
  extern __shared__ __align__(128) char shared[];
  const int warp = threadIdx.x / 32, down = warp % kDown, across = kAcross == 1 ? 0 : warp / kDown;
  const Corner place = place_of(blockIdx.x, job.schedule), block{place.row * kRows, place.tile_column * kAcross};
  const Corner at{block.row, block.tile_column + across};
  typename Job::Epilogue epilogue(job, shared + warp * Job::kScratchBytes, down);
  float sums[Loop::kSlabs][Loop::kColumns / 2] = {};
  if constexpr (!Job::kWeightsByRows) epilogue.prepare(at);
  if (!Job::kWeightsByRows || job.schedule.steps > 0)
    AmperePipeline<Job>(job, shared, block).multiply(down, across, sums);
  if constexpr (Job::kWeightsByRows) epilogue.prepare(at);  // there are no registers for it until now
  epilogue.finish(at, sums);
}

}  // namespace epifuse::gemm
