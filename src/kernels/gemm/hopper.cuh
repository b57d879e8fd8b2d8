// The persistent Hopper main loop: one warp loads with TMA, and two teams multiply with wgmma.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for 160 columns

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "kernels/gemm/tile.cuh"

namespace epifuse::gemm {

inline constexpr int kMathWarps = 8;
inline constexpr int kRowBytes = 2 * kDepth;
inline constexpr int kSlabRows = 64;  // of one wgmma, 16 to each warp

template <int kIndex, bool kBackward>
struct Hopper {
  static constexpr Tiling kTiling = kBackward ? kBackwardTiling : kTilings[kIndex];
  static constexpr int kSlabs = kTiling.rows / kSlabRows, kColumns = kTiling.columns;
  static constexpr bool kTakesProducts = false;
  using Source = TensorMap;

  static __device__ int row_of(int warp, int slab) { return slab * kSlabRows + 16 * warp; }

  template <class Pair, class Cell>
  static __device__ __forceinline__ void store_matrix(const Pair* pairs, Cell cell) {
    cute::SM90_U32x4_STSM_N::copy(pairs[0].bits, pairs[1].bits, pairs[2].bits, pairs[3].bits,
                                  *reinterpret_cast<cute::uint128_t*>(cell(threadIdx.x % 16, threadIdx.x % 32 / 16)));
  }

  // Each warp has its own ring of buffers, so that warps never wait for each other.
  template <int kWidth>
  class Store {
   public:
    static constexpr int kBytes = kTiling.scratch_bytes, kChunkBytes = 2 * kChunkRows * kWidth;
    static constexpr int kBuffers = kBytes / kChunkBytes;

    __device__ explicit Store(char* buffers) : buffers_(buffers) {}

    template <class Pair>
    __device__ __forceinline__ void operator()(const TensorMap& to, const Pair (&pairs)[kWidth / 4], int row,
                                               int column) {
      const int lane = threadIdx.x % 32;
      char* buffer = buffers_ + next_ * kChunkBytes;
      next_ = next_ + 1 == kBuffers ? 0 : next_ + 1;
      if (lane == 0) cute::tma_store_wait<kBuffers - 1>();
      __syncwarp();
#pragma unroll
      for (int block = 0; block < kWidth / 16; ++block) {
        store_matrix(pairs + 4 * block,
                     [&](int line, int half) { return buffer + swizzled<kWidth / 8>(line, 2 * block + half); });
      }
      cute::tma_store_fence();
      __syncwarp();
      if (lane == 0) {
        cute::SM90_TMA_STORE_2D::copy(&to, buffer, column, row);
        cute::tma_store_arrive();
      }
    }

    __device__ void drain() const {
      if (threadIdx.x % 32 == 0) cute::tma_store_wait<0>();
    }

   private:
    char* buffers_;
    int next_ = 0;
  };
};

template <class Job>
struct Layout {
  static constexpr Tiling kTiling = Job::Loop::kTiling;
  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns, kStages = kTiling.stages;
  static constexpr bool kPingpong = kTiling.pingpong;
  static constexpr int kTileRows = kTiling.tile_rows(), kSlabs = kRows / kSlabRows;
  static constexpr int kXBytes = kTileRows * kRowBytes, kPanelBytes = kTiling.panel() * kRowBytes;
  static constexpr int kStageBytes = kTiling.stage_bytes(), kBarriersAt = kTiling.barriers_at();
  static_assert(kTiling.shared_bytes() <= shared_bytes_of(90) && Job::kScratchBytes == kTiling.scratch_bytes);
  static_assert(kPanelBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(!Job::kWeightsByRows || kTiling.panel() == kDepth, "such a panel is one swizzled row wide");
};

template <class Job>
class Pipeline : Layout<Job> {
  using L = Layout<Job>;
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Barrier = cutlass::arch::ClusterBarrier;
  using Major = cute::SM90::GMMA::Major;
  using Input = std::conditional_t<std::is_same_v<Element, Half>, cute::half_t, cute::bfloat16_t>;
  using Mma = decltype(cute::SM90::GMMA::ss_op_selector<Input, Input, float,
                                                        cute::Shape<cute::_64, cute::Int<L::kColumns>, cute::_64>,
                                                        Major::K, Job::kWeightsByRows ? Major::MN : Major::K>());

 public:
  __device__ Pipeline(const Job& job, char* shared) : job_(job), shared_(shared) {}

  __device__ void set_up() const {
    for (int stage = 0; stage < L::kStages; ++stage) {
      Full::init(full(stage), 1);
      Barrier::init(empty(stage), L::kPingpong ? 8 : 16);  // every warp that reads it, in both blocks
    }
    Barrier::init(turn(0), 4);
    Barrier::init(turn(1), 4);
    cutlass::arch::fence_barrier_init();
  }

  __device__ void prefetch_descriptors() const {
    for (const TensorMap* map : {&job_.x, job_.panel_of(corner(tile_of(0)).tile_column, side()).weight}) {
      cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(map));
    }
  }

  // Each block loads its own rows of x, and one panel of the weights for both.
  __device__ void produce() const {
    constexpr auto kHint = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    int stage = 0, phase = 1;
    for (int round = 0; tile_of(round) < tiles(); ++round) {
      const Corner at = corner(tile_of(round));
      const Panel<TensorMap> source = job_.panel_of(at.tile_column, side());
      const int x_bytes = at.row < job_.schedule.rows ? job_.schedule.box_rows * kRowBytes : 0;
      for (int depth = 0; depth < job_.schedule.steps * kDepth; depth += kDepth) {
        char* to = shared_ + stage * L::kStageBytes;
        Barrier::wait(empty(stage), phase);
        Full::arrive_and_expect_tx(full(stage), x_bytes + 2 * L::kPanelBytes);
        if (x_bytes > 0) cute::SM90_TMA_LOAD_2D::copy(&job_.x, full(stage), kHint, to, depth, at.row);
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(
            source.weight, full(stage), 0b11, kHint, to + L::kXBytes + side() * L::kPanelBytes,
            Job::kWeightsByRows ? source.column : depth, Job::kWeightsByRows ? depth : source.column);
        if (++stage == L::kStages) stage = 0, phase ^= 1;
      }
    }
  }

  __device__ void consume(int warp) const {
    const int team = warp / 4;
    typename Job::Epilogue epilogue(job_, shared_ + L::kStages * L::kStageBytes + warp * Job::kScratchBytes, warp % 4);
    for (int round = L::kPingpong ? team : 0; tile_of(round) < tiles(); round += L::kPingpong ? 2 : 1) {
      Corner at = corner(tile_of(round));
      if (!L::kPingpong) at.row += team * L::kRows;
      epilogue.prepare(at);
      // Zeroed, not left to the first wgmma to ignore: ptxas would keep them alive through the epilogue, and spill.
      float sums[L::kSlabs][L::kColumns / 2] = {};
      multiply(round, team, sums);
      epilogue.finish(at, sums);
    }
    epilogue.drain();
  }

 private:
  __device__ std::uint64_t* full(int stage) const {
    return reinterpret_cast<std::uint64_t*>(shared_ + L::kBarriersAt) + stage;
  }
  __device__ std::uint64_t* empty(int stage) const { return full(L::kStages + stage); }
  __device__ std::uint64_t* turn(int team) const { return full(2 * L::kStages + team); }

  static __device__ int side() { return blockIdx.x % 2; }
  static __device__ int tile_of(int round) { return blockIdx.x / 2 + round * (gridDim.x / 2); }
  __device__ int tiles() const { return job_.schedule.down * job_.schedule.across; }

  __device__ Corner corner(unsigned tile) const {
    const Corner place = place_of(tile, job_.schedule);
    return {(2 * place.row + side()) * L::kTileRows, place.tile_column};
  }

  // A tile in the 128-byte swizzle, with 1024 bytes from one group of eight rows to the next.
  static __device__ std::uint64_t descriptor(const char* tile, int panel_bytes = 16) {
    return cute::cast_smem_ptr_to_uint(tile) % (1 << 18) >> 4 | std::uint64_t(panel_bytes >> 4) << 16 | 64ULL << 32 |
           1ULL << 62;
  }

  template <std::size_t... I>
  static __device__ void mma(std::uint64_t a, std::uint64_t b, float* sums, std::index_sequence<I...>) {
    Mma::fma(a, b, sums[I]..., cute::SM90::GMMA::ScaleOut::One);
  }

  // K is summed in order, in one accumulator, which is what gives cuBLAS's bits.
  __device__ void multiply(int round, int team, float (&sums)[L::kSlabs][L::kColumns / 2]) const {
    constexpr int kSlice = 16;  // K of one wgmma
    constexpr int kXStep = 2 * kSlice >> 4, kSlabStep = kSlabRows * kRowBytes >> 4;
    constexpr int kWeightStep = Job::kWeightsByRows ? kSlice * kRowBytes >> 4 : kXStep;
    const int lane = threadIdx.x % 32, steps = job_.schedule.steps;
    const unsigned before = round % (2U * L::kStages) * (steps % (2U * L::kStages));
    int stage = before % L::kStages, phase = before / L::kStages % 2, previous = 0;

    pin(sums);
    if (L::kPingpong) Barrier::wait(turn(team), (round / 2 + (team == 0)) % 2);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const char* from = shared_ + stage * L::kStageBytes;
      const std::uint64_t a = descriptor(from + (L::kPingpong ? 0 : team * L::kRows * kRowBytes));
      const std::uint64_t b = descriptor(from + L::kXBytes, Job::kWeightsByRows ? L::kPanelBytes : 16);
      Full::wait(full(stage), phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < kDepth / kSlice; ++slice) {
#pragma unroll
        for (int slab = 0; slab < L::kSlabs; ++slab) {
          mma(a + slice * kXStep + slab * kSlabStep, b + slice * kWeightStep, sums[slab],
              std::make_index_sequence<L::kColumns / 2>{});
        }
      }
      cute::warpgroup_commit_batch();
      // The step before has now finished: lanes 0 and 1 hand its stage back to the two blocks' producers.
      cute::warpgroup_wait<1>();
      Barrier::arrive(empty(previous), lane, step > 0 && lane < 2);
      previous = stage;
      if (++stage == L::kStages) stage = 0, phase ^= 1;
    }
    if (L::kPingpong && lane == 0) Barrier::arrive(turn(team ^ 1));
    cute::warpgroup_wait<0>();
    Barrier::arrive(empty(previous), lane, lane < 2);
    pin(sums);
  }

  // Keeps the compiler from moving work on the accumulators into the time when wgmma owns them.
  static __device__ void pin(float (&sums)[L::kSlabs][L::kColumns / 2]) {
#pragma unroll
    for (int slab = 0; slab < L::kSlabs; ++slab) {
#pragma unroll
      for (float& sum : sums[slab]) cute::warpgroup_fence_operand(sum);
    }
  }

  const Job& job_;
  char* shared_;
};

template <class Job>
__device__ __forceinline__ void run_on_hopper(const Job& job) {
  extern __shared__ __align__(1024) char shared[];
  const Pipeline<Job> pipeline(job, shared);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) pipeline.set_up();
  if (threadIdx.x == 32 * kMathWarps) pipeline.prefetch_descriptors();
  cute::cluster_sync();
  // All of the above overlaps the kernel before, and the next kernel's set-up overlaps this one.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");

  if (warp >= kMathWarps) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == kMathWarps && cute::elect_one_sync()) pipeline.produce();
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    pipeline.consume(warp);
  }
  // Neither block may leave while the other can still signal it.
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

}  // namespace epifuse::gemm
