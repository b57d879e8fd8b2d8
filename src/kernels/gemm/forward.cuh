// The forward Job of tile.cuh: bias, rounding, activation and gate.
#pragma once

#include "kernels/activations/epilogue.hpp"
#include "kernels/gemm/tile.cuh"

namespace epifuse::gemm {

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

template <class L, Mode kMode>
struct Forward : ForwardJob<typename L::Source, kMode> {
  using Loop = L;
  using T = Element;
  static constexpr bool kWeightsByRows = false;
  static constexpr int kPanel = Loop::kColumns / 2, kSlabs = Loop::kSlabs;
  static constexpr int kChunkColumns = chunk_columns(kPanel), kChunkPairs = kChunkColumns / 4;
  using Store = typename Loop::template Store<kChunkColumns>;
  static constexpr int kScratchBytes = Store::kBytes;

  struct Place {
    int layer, column;
  };

  __device__ Place place_of(int tile_column, int side) const {
    if constexpr (kMode == Mode::gated) return {side, tile_column * kPanel};
    const int index = 2 * tile_column + side;
    int layer = 0;
    if constexpr (kMode == Mode::multi) {
      for (int jump = 16; jump > 0; jump /= 2) {
        if (layer + jump < this->layer_count && this->layers[layer + jump].first_panel <= index) layer += jump;
      }
    }
    return {layer, (index - this->layers[layer].first_panel) * kPanel};
  }

  __device__ Panel<typename L::Source> panel_of(int tile_column, int side) const {
    const Place from = place_of(tile_column, side);
    return {this->weights + from.layer, from.column};
  }

  class Epilogue {
    using Pair = Two<T>;
    static constexpr int kChunks = kPanel / kChunkColumns;  // across a panel
    static constexpr int kPanelPairs = kChunks * kChunkPairs;
    static constexpr int kBiasPairs = (kPanel + 63) / 64;
    static_assert(kPanel % kChunkColumns == 0);

   public:
    __device__ Epilogue(const Forward& job, char* scratch, int warp) : job_(job), store_(scratch), warp_(warp) {}

    // The warp's lanes share out the tile's biases, which arrive during the products. A missing one is -0, which
    // changes no sum.
    __device__ __forceinline__ void prepare(Corner at) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        places_[side] = job_.place_of(at.tile_column, side);
        const auto& layer = job_.layers[places_[side].layer];
#pragma unroll
        for (int i = 0; i < kBiasPairs; ++i) {
          const int column = places_[side].column + 64 * i + 2 * (threadIdx.x % 32);
          const bool present = layer.bias != nullptr && column < layer.width;
          const T* from = static_cast<const T*>(layer.bias) + column * layer.bias_stride;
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
        const Place to = unit / kChunks % kSides == 0 ? places_[0] : places_[1];
        const int row = at.row + Loop::row_of(warp_, unit / (kSides * kChunks));
        const int column = to.column + unit % kChunks * kChunkColumns;
        if constexpr (kMode == Mode::multi) {
          store_(job_.sums[to.layer], x, row, column);
        } else {
          if (job_.saves) {
            store_(job_.sums[0], x, row, column);
            if constexpr (kMode == Mode::gated) store_(job_.sums[1], value, row, column);
          }
          epilogue_forward<kMode == Mode::gated>(job_.epilogue, x, value);
          store_(job_.out, x, row, column);
        }
      }
    }

    __device__ void drain() const { store_.drain(); }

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
          const Pair bias{__shfl_sync(kAllLanes, held.bits, eighth % 8 * 4 + threadIdx.x % 4)};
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
    Store store_;
    int warp_;
    Place places_[2];
    T biases_[2][kBiasPairs][2];
  };
};

}  // namespace epifuse::gemm
