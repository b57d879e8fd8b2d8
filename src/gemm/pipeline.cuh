// The persistent Hopper GEMM that every product shares: one warp loads with TMA, and two teams multiply with wgmma.
//
// A Job says what is multiplied and what becomes of a tile:
//   Element, kTiling, kWeightsByRows   the types; whether a weight's rows run along K, as when going backward
//   kScratchBytes                      shared memory for each warp's epilogue
//   x, schedule                        the left operand's tensor map, and the order of tiles
//   source(tile column, side)          where one panel of the weights comes from
//   Epilogue                           per-warp state, with prepare() before a tile's products and finish() after
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for 160 columns

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <atomic>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "activations/number.hpp"
#include "core/launch.cuh"
#include "gemm/plan.hpp"
#include "gemm/tensor_map.hpp"

namespace epifuse::gemm {

inline constexpr int kMathWarps = 8, kThreads = 384;
inline constexpr int kRowBytes = 2 * kDepth;
inline constexpr int kSlabRows = 64;  // of one wgmma, 16 to each warp

struct Source {
  const CUtensorMap* map;
  int column;
};

// A team's part of a tile.
struct Corner {
  int row, tile_column;
};

template <class Job>
struct Layout {
  static constexpr int kRows = Job::kTiling.rows, kColumns = Job::kTiling.columns, kStages = Job::kTiling.stages;
  static constexpr bool kPingpong = Job::kTiling.pingpong;
  static constexpr int kTileRows = Job::kTiling.tile_rows(), kSlabs = kRows / kSlabRows;
  static constexpr int kXBytes = kTileRows * kRowBytes, kPanelBytes = Job::kTiling.panel() * kRowBytes;
  static constexpr int kStageBytes = kXBytes + 2 * kPanelBytes;
  static constexpr int kBarriersAt = kStages * kStageBytes + kMathWarps * Job::kScratchBytes;
  static constexpr int kSharedBytes = kBarriersAt + (2 * kStages + 2) * sizeof(std::uint64_t);
  static_assert(kSharedBytes <= 227 * 1024);
  static_assert(kPanelBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(!Job::kWeightsByRows || Job::kTiling.panel() == kDepth, "such a panel is one swizzled row wide");
};

template <class Job>
class Pipeline : Layout<Job> {
  using L = Layout<Job>;
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Barrier = cutlass::arch::ClusterBarrier;
  using Major = cute::SM90::GMMA::Major;
  using Input = std::conditional_t<std::is_same_v<typename Job::Element, Half>, cute::half_t, cute::bfloat16_t>;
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
    cute::prefetch_tma_descriptor(&job_.x);
    cute::prefetch_tma_descriptor(job_.source(corner(tile_of(0)).tile_column, side()).map);
  }

  // Each block loads its own rows of x, and one panel of the weights for both.
  __device__ void produce() const {
    constexpr auto kHint = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    int stage = 0, phase = 1;
    for (int round = 0; tile_of(round) < tiles(); ++round) {
      const Corner at = corner(tile_of(round));
      const Source source = job_.source(at.tile_column, side());
      const int x_bytes = at.row < job_.schedule.rows ? job_.schedule.box_rows * kRowBytes : 0;
      for (int depth = 0; depth < job_.schedule.steps * kDepth; depth += kDepth) {
        char* to = shared_ + stage * L::kStageBytes;
        Barrier::wait(empty(stage), phase);
        Full::arrive_and_expect_tx(full(stage), x_bytes + 2 * L::kPanelBytes);
        if (x_bytes > 0) cute::SM90_TMA_LOAD_2D::copy(&job_.x, full(stage), kHint, to, depth, at.row);
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(
            source.map, full(stage), 0b11, kHint, to + L::kXBytes + side() * L::kPanelBytes,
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
    const Schedule& s = job_.schedule;
    const unsigned band = s.group * s.across, top = tile / band * s.group, rest = tile % band;
    const unsigned height = min(s.group, s.down - top);
    return {static_cast<int>(((top + rest % height) * 2 + side()) * L::kTileRows), static_cast<int>(rest / height)};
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
__global__ __cluster_dims__(2, 1, 1) __launch_bounds__(kThreads, 1) void hopper_gemm(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared[];
  const Pipeline<Job> pipeline(job, shared);
  const int warp = __shfl_sync(cuda::kAllLanes, threadIdx.x / 32, 0);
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

template <class Job>
void launch(const Job& job, const Context& context) {
  constexpr int kBytes = Layout<Job>::kSharedBytes;
  require(std::int64_t{job.schedule.down} * job.schedule.across < 1 << 30, "the product has over 2^30 tiles");
  static std::atomic<bool> prepared[cuda::kMaxDevices];
  if (!prepared[context.device].load(std::memory_order_acquire)) {
    cuda::check(cudaFuncSetAttribute(hopper_gemm<Job>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
                "reserving shared memory");
    prepared[context.device].store(true, std::memory_order_release);
  }
  cuda::launch(hopper_gemm<Job>, context, 2 * job.schedule.clusters, kThreads, job, kBytes, true);
}

// Puts 16 x 16 values of a warp's accumulator layout into shared memory. Lane l gives the address of row l % 16,
// columns 8 * (l / 16) on.
template <class Pair>
__device__ __forceinline__ void store_matrix(const Pair* pairs, char* to) {
  cute::SM90_U32x4_STSM_N::copy(pairs[0].bits, pairs[1].bits, pairs[2].bits, pairs[3].bits,
                                *reinterpret_cast<cute::uint128_t*>(to));
}

}  // namespace epifuse::gemm
