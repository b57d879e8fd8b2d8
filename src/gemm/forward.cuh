// The forward Job of pipeline.cuh: bias, rounding, activation and gate, then TMA stores.
#pragma once

#include "activations/epilogue.hpp"
#include "gemm/gemm.hpp"
#include "gemm/pipeline.cuh"

namespace epifuse::gemm {

inline constexpr int kChunkRows = 16;

// A warp stores a chunk of 16 x kColumns values at a time, through its own ring of buffers, so that warps never wait
// for each other.
template <int kBuffers, int kColumns>
class StoreRing {
 public:
  static constexpr int kChunkPairs = kColumns / 4, kChunkBytes = 2 * kChunkRows * kColumns;

  __device__ explicit StoreRing(char* buffers) : buffers_(buffers) {}

  template <class Pair>
  __device__ __forceinline__ void store(const CUtensorMap& map, const Pair (&pairs)[kChunkPairs], int row, int column) {
    const int lane = threadIdx.x % 32, line = lane % 16;
    char* buffer = buffers_ + next_ * kChunkBytes;
    next_ = next_ + 1 == kBuffers ? 0 : next_ + 1;
    if (lane == 0) cute::tma_store_wait<kBuffers - 1>();
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
      constexpr int kCells = kColumns / 8;  // of 16 bytes, swizzled as the tensor map expects
      store_matrix(pairs + 4 * block,
                   buffer + 16 * (line * kCells + ((2 * block + lane / 16) ^ (line * kCells / 8 % kCells))));
    }
    cute::tma_store_fence();
    __syncwarp();
    if (lane == 0) {
      cute::SM90_TMA_STORE_2D::copy(&map, buffer, column, row);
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

// Calls body(integral_constant<index>). Registers cannot be indexed at run time, so this branches instead.
template <int kBegin, int kEnd, class Body>
__device__ __forceinline__ void with_constant(int index, Body body) {
  if constexpr (kEnd - kBegin == 1) {
    body(std::integral_constant<int, kBegin>{});
  } else if (constexpr int kMiddle = (kBegin + kEnd) / 2; index < kMiddle) {
    with_constant<kBegin, kMiddle>(index, body);
  } else {
    with_constant<kMiddle, kEnd>(index, body);
  }
}

template <class T, int kIndex, Mode kMode>
struct Forward {
  using Element = T;
  static constexpr Tiling kTiling = kTilings[kIndex];
  static constexpr bool kWeightsByRows = false;
  static constexpr int kLayers = kMode == Mode::multi ? kMostLayersPerLaunch : (kMode == Mode::gated ? 2 : 1);
  static constexpr int kPanel = kTiling.panel(), kSlabs = kTiling.rows / kSlabRows;
  static constexpr int kChunkColumns = kPanel % 32 == 0 ? 32 : 16;
  using Ring = StoreRing<kTiling.ring, kChunkColumns>;
  static constexpr int kScratchBytes = kTiling.ring * Ring::kChunkBytes, kChunkPairs = Ring::kChunkPairs;

  struct Layer {
    const T* bias;
    std::int64_t bias_stride;
    int width, first_panel;
  };

  CUtensorMap x, out;
  CUtensorMap weights[kLayers], sums[kLayers];  // `sums` get the pre-activations, which are all that `multi` writes
  Layer layers[kLayers];
  Schedule schedule;
  epifuse::Epilogue epilogue;
  int layer_count;
  bool saves, late_bias;

  struct Panel {
    int layer, column;
  };

  __device__ Panel panel(int tile_column, int side) const {
    if constexpr (kMode == Mode::gated) return {side, tile_column * kPanel};
    const int index = 2 * tile_column + side;
    int layer = 0;
    if constexpr (kMode == Mode::multi) {
      for (int jump = 16; jump > 0; jump /= 2) {
        if (layer + jump < layer_count && layers[layer + jump].first_panel <= index) layer += jump;
      }
    }
    return {layer, (index - layers[layer].first_panel) * kPanel};
  }

  __device__ Source source(int tile_column, int side) const {
    const Panel from = panel(tile_column, side);
    return {weights + from.layer, from.column};
  }

  class Epilogue {
    using Pair = Two<T>;
    static constexpr int kChunks = kPanel / kChunkColumns;  // across a panel
    static constexpr int kPanelPairs = kChunks * kChunkPairs;
    static constexpr int kBiasPairs = (kPanel + 63) / 64;
    static_assert(kPanel % kChunkColumns == 0);

   public:
    __device__ Epilogue(const Forward& job, char* scratch, int warp) : job_(job), ring_(scratch), warp_(warp) {}

    // The warp's lanes share out the tile's biases, which arrive during the products. A missing one is -0, which
    // changes no sum.
    __device__ __forceinline__ void prepare(Corner at) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        panels_[side] = job_.panel(at.tile_column, side);
        const Layer& layer = job_.layers[panels_[side].layer];
#pragma unroll
        for (int i = 0; i < kBiasPairs; ++i) {
          const int column = panels_[side].column + 64 * i + 2 * (threadIdx.x % 32);
          const bool present = layer.bias != nullptr && column < layer.width;
          const T* from = layer.bias + column * layer.bias_stride;
          biases_[side][i][0] = present ? from[0] : T{0x8000};
          biases_[side][i][1] = present ? from[layer.bias_stride] : T{0x8000};
        }
      }
    }

    // The activation runs in a loop that is not unrolled, on values already rounded to 16 bits: the code stays
    // small, and half the accumulator's registers are free.
    __device__ __forceinline__ void finish(Corner at, const float (&sums)[kSlabs][kPanel]) {
      Pair rounded[2][kSlabs * kPanelPairs];
      job_.late_bias ? round<true>(sums, rounded) : round<false>(sums, rounded);

      constexpr int kSides = kMode == Mode::gated ? 1 : 2;
#pragma unroll(kMode == Mode::multi ? kSlabs * kSides * kChunks : 1)
      for (int unit = 0; unit < kSlabs * kSides * kChunks; ++unit) {
        Pair x[kChunkPairs], value[kChunkPairs];
        with_constant<0, kSlabs * kSides * kChunks>(unit, [&](auto known) {
          constexpr int kFirst = known / (kSides * kChunks) * kPanelPairs + known % kChunks * kChunkPairs;
#pragma unroll
          for (int i = 0; i < kChunkPairs; ++i) {
            copy(rounded[known / kChunks % kSides][kFirst + i], x[i]);
            if constexpr (kMode == Mode::gated) copy(rounded[1][kFirst + i], value[i]);
          }
        });
        const Panel to = unit / kChunks % kSides == 0 ? panels_[0] : panels_[1];
        const int row = at.row + unit / (kSides * kChunks) * kSlabRows + warp_ * kChunkRows;
        const int column = to.column + unit % kChunks * kChunkColumns;
        if constexpr (kMode == Mode::multi) {
          ring_.store(job_.sums[to.layer], x, row, column);
        } else {
          if (job_.saves) {
            ring_.store(job_.sums[0], x, row, column);
            if constexpr (kMode == Mode::gated) ring_.store(job_.sums[1], value, row, column);
          }
          epilogue_forward<kMode == Mode::gated>(job_.epilogue, x, value);
          ring_.store(job_.out, x, row, column);
        }
      }
    }

    __device__ void drain() const { ring_.drain(); }

   private:
    // Opaque, or the compiler turns with_constant's branches back into an array in local memory.
    static __device__ __forceinline__ void copy(Pair from, Pair& to) {
      asm volatile("mov.b32 %0, %1;" : "=r"(to.bits) : "r"(from.bits));
    }

    // A lane holds two neighbouring columns out of every eight, for rows r and r + 8.
    template <bool kLateBias>
    __device__ __forceinline__ void round(const float (&sums)[kSlabs][kPanel],
                                          Pair (&rounded)[2][kSlabs * kPanelPairs]) const {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
#pragma unroll
        for (int eighth = 0; eighth < kPanel / 8; ++eighth) {
          const Pair held = Pair::of(biases_[side][eighth / 8][0], biases_[side][eighth / 8][1]);
          const Pair bias{__shfl_sync(cuda::kAllLanes, held.bits, eighth % 8 * 4 + threadIdx.x % 4)};
#pragma unroll
          for (int i = 0; i < 2 * kSlabs; ++i) {
            const int slab = i / 2, pair = 2 * eighth + i % 2;
            const float* sum = sums[slab] + side * kPanel / 2 + 2 * pair;
            const float biased[] = {sum[0] + bias[0], sum[1] + bias[1]};
            rounded[side][slab * kPanelPairs + pair] = kLateBias ? Pair::from(sum) + bias : Pair::from(biased);
          }
        }
      }
    }

    const Forward& job_;
    Ring ring_;
    int warp_;
    Panel panels_[2];
    T biases_[2][kBiasPairs][2];
  };
};

template <class Job>
void launch_forward(const View& x, std::span<const Projection> layers, const View& out, const Epilogue& epilogue,
                    bool late_bias, const Gpu& gpu, const Context& context) {
  cuda::enter(context);
  Job job{.epilogue = epilogue,
          .layer_count = static_cast<int>(layers.size()),
          .saves = static_cast<bool>(layers[0].out),
          .late_bias = late_bias};
  if (out) job.out = tensor_map(out, kChunkRows, Job::kChunkColumns);
  int panels = 0;
  for (int i = 0; i < job.layer_count; ++i) {
    const auto& [weight, bias, sums] = layers[i];
    const auto width = static_cast<int>(weight.shape[0]);
    job.weights[i] = tensor_map(weight, Job::kPanel, kDepth);
    if (sums) job.sums[i] = tensor_map(sums, kChunkRows, Job::kChunkColumns);
    job.layers[i] = {bias ? static_cast<const typename Job::Element*>(bias.data) : nullptr, bias.strides[0], width,
                     panels};
    panels += (width + Job::kPanel - 1) / Job::kPanel;
  }
  job.schedule = plan_schedule(Job::kTiling, x.shape[0], x.shape[1], panels, gpu);
  job.x = tensor_map(x, job.schedule.box_rows, kDepth);
  launch(job, context);
}

template <class T, Mode kMode, class... Arguments>
void launch_tiling(int tiling, const Arguments&... arguments) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((tiling == kIndex ? launch_forward<Forward<T, kIndex, kMode>>(arguments...) : void()), ...);
  }(std::make_integer_sequence<int, kTilings.size()>{});
}

}  // namespace epifuse::gemm
