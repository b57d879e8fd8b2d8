// The backward Job of tile.cuh. The product is the gradient of an activation's result. It goes to shared memory, and
// each warp then does the elementwise backward on its rows, in whole 16-byte accesses.
#pragma once

#include "core/vector.cuh"
#include "core/views.hpp"
#include "kernels/activations/epilogue.hpp"
#include "kernels/gemm/tile.cuh"

namespace epifuse::gemm {

// Saved rows and gradients pass through once, so they should not push the product's operands out of the caches.
inline constexpr std::uint64_t kEvictFirstOnHopper = 0x12f0000000000000;

__device__ __forceinline__ cuda::Vector<Element, 8> load_once(const std::uint16_t* from) {
  uint4 bits;
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(from), "l"(kEvictFirstOnHopper));
#else
  bits = __ldcs(reinterpret_cast<const uint4*>(from));
#endif
  return cuda::Vector<Element, 8>::of(bits);
}

__device__ __forceinline__ void store_once(const cuda::Vector<Element, 8>& vector, std::uint16_t* to) {
  const auto& [a, b, c, d] = vector.lanes;
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  asm volatile("st.global.L1::no_allocate.L2::cache_hint.v4.u32 [%4], {%0, %1, %2, %3}, %5;" ::"r"(a.bits), "r"(b.bits),
               "r"(c.bits), "r"(d.bits), "l"(to), "l"(kEvictFirstOnHopper));
#else
  __stcs(reinterpret_cast<uint4*>(to), uint4{a.bits, b.bits, c.bits, d.bits});
#endif
}

template <class L, bool kGated>
struct Backward : BackwardJob<typename L::Source> {
  using Loop = L;
  using T = Element;
  static constexpr bool kWeightsByRows = true;
  static constexpr int kColumns = Loop::kColumns, kSlabs = Loop::kSlabs;
  static constexpr int kWarpRows = 16 * kSlabs, kRows = kPartialRowsPerTile * kWarpRows;
  static constexpr int kScratchBytes = 2 * kWarpRows * kColumns;
  static_assert(kColumns == 128 && kRows == kBackwardTiling.rows, "sixteen lanes span a row");

  __device__ Panel<typename L::Source> panel_of(int tile_column, int side) const {
    return {&this->weight, tile_column * kColumns + side * kColumns / 2};
  }

  __device__ bool holds(int row, int column) const { return row < this->gates.rows && column < this->gates.columns; }

  class Epilogue {
    using Vec = cuda::Vector<T, 8>;
    static constexpr int kBatch = 4;  // accesses in flight for each operand

    struct Batch {
      Vec gates[kBatch], values[kBatch];
    };

   public:
    __device__ Epilogue(const Backward& job, char* scratch, int warp) : job_(job), scratch_(scratch), warp_(warp) {}

    // The first saved rows arrive during the products. Prefetching the rest to L2 measured slower.
    __device__ __forceinline__ void prepare(Corner at) { fetch(at, 0); }

    __device__ __forceinline__ void finish(Corner at, const float (&sums)[kSlabs][kColumns / 2]) {
      stage(at, sums);
      const int column = column_of(at);
      float gate_sums[8] = {}, value_sums[8] = {};
      // One warp to a scheduler cannot hide branches, so for the common gates all is decided outside the loops.
      const epifuse::Epilogue& epilogue = job_.epilogue;
      if (kGated && (clamps(epilogue) || epilogue.value_activation != Activation{})) {
        pull_back_rows<activations::FastValues, activations::All>(epilogue, at, gate_sums, value_sums);
      } else {
        visit(activations::All{}, epilogue.activation, [&]<class A>(A) {
          pull_back_rows<Chosen<activations::Identity>, Chosen<A>>({}, at, gate_sums, value_sums);
        });
      }
      __syncwarp();
      if (job_.partial == nullptr || at.row >= job_.gates.rows) return;
      const int partial_row = at.row / kRows * kPartialRowsPerTile + warp_;
      leave(gate_sums, partial_row, column);
      if constexpr (kGated)
        leave(value_sums, ceil_div(job_.gates.rows, kRows) * kPartialRowsPerTile + partial_row, column);
    }

    __device__ void drain() const {}

   private:
    static __device__ int half() { return threadIdx.x % 32 / 16; }
    static __device__ int column_of(Corner at) { return at.tile_column * kColumns + threadIdx.x % 16 * 8; }
    __device__ int row_of(Corner at, int line) const { return at.row + Loop::row_of(warp_, line / 16) + line % 16; }

    __device__ char* cell(int line, int index) const { return scratch_ + swizzled<kColumns / 8>(line, index); }

    __device__ __forceinline__ void fetch(Corner at, int first) {
      const int column = column_of(at);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = row_of(at, first) + 2 * i + half();
        if (!job_.holds(row, column)) continue;
        next_.gates[i] = load_once(entry(job_.gates, row, column));
        if constexpr (kGated) next_.values[i] = load_once(entry(job_.values, row, column));
      }
    }

    __device__ __forceinline__ void stage(Corner at, const float (&sums)[kSlabs][kColumns / 2]) const {
      if constexpr (Loop::kTakesProducts) {
        if (job_.schedule.steps == 0) {
          const int column = min(column_of(at), job_.x.columns - 8);
#pragma unroll
          for (int first = 0; first < kWarpRows; first += 2) {
            const int line = first + half(), row = min(row_of(at, line), job_.x.rows - 1);
            *reinterpret_cast<uint4*>(cell(line, threadIdx.x % 16)) =
                __ldcs(reinterpret_cast<const uint4*>(entry(job_.x, row, column)));
          }
          return;
        }
      }
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
        for (int block = 0; block < kColumns / 16; ++block) {
          Two<T> pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) pairs[i] = Two<T>::from(sums[slab] + 8 * block + 2 * i);
          Loop::store_matrix(pairs, [&](int line, int side) { return cell(16 * slab + line, 2 * block + side); });
        }
      }
      __syncwarp();
    }

    template <class Values, class Gates>
    __device__ __forceinline__ void pull_back_rows(const epifuse::Epilogue& epilogue, Corner at, float (&gate_sums)[8],
                                                   float (&value_sums)[8]) {
      const int column = column_of(at);
#pragma unroll 1
      for (int first = 0; first < kWarpRows; first += 2 * kBatch) {
        Batch batch = next_;
        if (first + 2 * kBatch < kWarpRows) fetch(at, first + 2 * kBatch);
#pragma unroll 1
        for (int line = first + half(); line < first + 2 * kBatch; line += 2) {
          const int row = row_of(at, line);
          if (!job_.holds(row, column)) break;
          const Vec gate = cuda::pop(batch.gates), value = kGated ? cuda::pop(batch.values) : gate;
          Vec out;
          float grad_gate[8], grad_value[8];
          Vec::of(*reinterpret_cast<const uint4*>(cell(line, threadIdx.x % 16))).widen_to(grad_gate);
          epilogue_backward<kGated, Values, Gates>(epilogue, gate.lanes, value.lanes, job_.out.data != nullptr,
                                                   out.lanes, grad_gate, grad_value);
          if (job_.out.data != nullptr) store_once(out, entry(job_.out, row, column));
          put(job_.grad_gates, row, column, grad_gate, gate_sums);
          if constexpr (kGated) put(job_.grad_values, row, column, grad_value, value_sums);
        }
      }
    }

    static __device__ __forceinline__ void put(const Matrix& to, int row, int column, const float (&grad)[8],
                                               float (&sums)[8]) {
      if (to.data != nullptr) store_once(Vec::from(grad), entry(to, row, column));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += grad[i];
    }

    // The two half-warps hold the same columns. Each finishes four of them.
    __device__ __forceinline__ void leave(const float (&sums)[8], std::int64_t partial_row, int column) const {
      float total[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        total[i] =
            (half() == 0 ? sums[i] : sums[4 + i]) + __shfl_xor_sync(kAllLanes, half() == 0 ? sums[4 + i] : sums[i], 16);
      }
      if (column >= job_.gates.columns) return;
      *reinterpret_cast<float4*>(job_.partial + partial_row * job_.gates.columns + column + 4 * half()) = {
          total[0], total[1], total[2], total[3]};
    }

    const Backward& job_;
    char* scratch_;
    int warp_;
    Batch next_;
  };
};

}  // namespace epifuse::gemm
