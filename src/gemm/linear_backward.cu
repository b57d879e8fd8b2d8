// The backward Job of pipeline.cuh. The product is the gradient of an activation's result. It goes to shared memory,
// and each warp then does the elementwise backward on its rows, in whole 16-byte accesses.
// Compiled once for each EPIFUSE_ELEMENT.
#include "activations/epilogue.hpp"
#include "core/vector.cuh"
#include "core/views.hpp"
#include "gemm/gemm.hpp"
#include "gemm/pipeline.cuh"

namespace epifuse::gemm {

template <class T>
struct Matrix {
  T* data;
  std::int64_t pitch;

  static Matrix of(const View& view) { return {view ? static_cast<T*>(view.data) : nullptr, view.strides[0]}; }
  __device__ T* at(int row, int column) const { return data + row * pitch + column; }
};

// Saved rows and gradients pass through once, so they should not push the product's operands out of the caches.
inline constexpr auto kEvictFirst = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

template <class T>
__device__ __forceinline__ cuda::Vector<T, 8> load_once(const T* from) {
  uint4 bits;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(from), "l"(kEvictFirst));
  return cuda::Vector<T, 8>::of(bits);
}

template <class T>
__device__ __forceinline__ void store_once(const cuda::Vector<T, 8>& vector, T* to) {
  const auto& [a, b, c, d] = vector.lanes;
  asm volatile("st.global.L1::no_allocate.L2::cache_hint.v4.u32 [%4], {%0, %1, %2, %3}, %5;" ::"r"(a.bits), "r"(b.bits),
               "r"(c.bits), "r"(d.bits), "l"(to), "l"(kEvictFirst));
}

template <class T, bool kGated>
struct Backward {
  using Element = T;
  static constexpr Tiling kTiling = kBackwardTiling;
  static constexpr bool kWeightsByRows = true;
  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns, kSlabs = kRows / kSlabRows;
  static constexpr int kWarpRows = kRows / 4, kScratchBytes = 2 * kWarpRows * kColumns;
  static_assert(kColumns == 128 && kWarpRows == 32, "sixteen lanes span a row");

  CUtensorMap x, weight;
  Schedule schedule;
  Matrix<T> gates, values, out, grad_gates, grad_values;
  float* partial;
  int m, n;
  epifuse::Epilogue epilogue;

  __device__ Source source(int tile_column, int side) const {
    return {&weight, tile_column * kColumns + side * kColumns / 2};
  }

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
      stage(sums);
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
      if (job_.partial == nullptr || at.row >= job_.m) return;
      const int partial_row = at.row / kRows * kPartialRowsPerTile + warp_;
      leave(gate_sums, partial_row, column);
      if constexpr (kGated) leave(value_sums, ceil_div(job_.m, kRows) * kPartialRowsPerTile + partial_row, column);
    }

    __device__ void drain() const {}

   private:
    static __device__ int half() { return threadIdx.x % 32 / 16; }
    static __device__ int column_of(Corner at) { return at.tile_column * kColumns + threadIdx.x % 16 * 8; }
    __device__ int row_of(Corner at, int line) const { return at.row + line / 16 * kSlabRows + warp_ * 16 + line % 16; }

    // The 16-byte cells of a line are swizzled, so that neither the stores nor the loads meet in a bank.
    __device__ char* cell(int line, int index) const {
      return scratch_ + line * 2 * kColumns + 16 * (index ^ line % 8);
    }

    __device__ __forceinline__ void fetch(Corner at, int first) {
      const int column = column_of(at);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = row_of(at, first) + 2 * i + half();
        if (row >= job_.m || column >= job_.n) continue;
        next_.gates[i] = load_once<T>(job_.gates.at(row, column));
        if constexpr (kGated) next_.values[i] = load_once<T>(job_.values.at(row, column));
      }
    }

    __device__ __forceinline__ void stage(const float (&sums)[kSlabs][kColumns / 2]) const {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
        for (int block = 0; block < kColumns / 16; ++block) {
          Two<T> pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) pairs[i] = Two<T>::from(sums[slab] + 8 * block + 2 * i);
          store_matrix(pairs, cell(16 * slab + threadIdx.x % 16, 2 * block + half()));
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
          if (row >= job_.m || column >= job_.n) break;
          const Vec gate = cuda::pop(batch.gates), value = kGated ? cuda::pop(batch.values) : gate;
          Vec out;
          float grad_gate[8], grad_value[8];
          Vec::of(*reinterpret_cast<const uint4*>(cell(line, threadIdx.x % 16))).widen_to(grad_gate);
          epilogue_backward<kGated, Values, Gates>(epilogue, gate.lanes, value.lanes, job_.out.data != nullptr,
                                                   out.lanes, grad_gate, grad_value);
          if (job_.out.data != nullptr) store_once(out, job_.out.at(row, column));
          put(job_.grad_gates, row, column, grad_gate, gate_sums);
          if constexpr (kGated) put(job_.grad_values, row, column, grad_value, value_sums);
        }
      }
    }

    static __device__ __forceinline__ void put(const Matrix<T>& to, int row, int column, const float (&grad)[8],
                                               float (&sums)[8]) {
      if (to.data != nullptr) store_once(Vec::from(grad), to.at(row, column));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += grad[i];
    }

    // The two half-warps hold the same columns. Each finishes four of them.
    __device__ __forceinline__ void leave(const float (&sums)[8], std::int64_t partial_row, int column) const {
      float total[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        total[i] = (half() == 0 ? sums[i] : sums[4 + i]) +
                   __shfl_xor_sync(cuda::kAllLanes, half() == 0 ? sums[4 + i] : sums[i], 16);
      }
      if (column >= job_.n) return;
      *reinterpret_cast<float4*>(job_.partial + partial_row * job_.n + column + 4 * half()) = {total[0], total[1],
                                                                                               total[2], total[3]};
    }

    const Backward& job_;
    char* scratch_;
    int warp_;
    Batch next_;
  };
};

template <class Job>
void launch_backward(const LinearBackward& call, float* partial, const Gpu& gpu, const Context& context) {
  using Operand = Matrix<typename Job::Element>;
  const Elementwise& forward = call.forward;
  const std::int64_t m = forward.x.shape[0], n = forward.x.shape[1];
  const Schedule schedule =
      plan_schedule(Job::kTiling, m, call.grad_next.shape[1], ceil_div(n, Job::kTiling.panel()), gpu);
  cuda::enter(context);
  launch(Job{.x = tensor_map(call.grad_next, schedule.box_rows, kDepth),
             .weight = tensor_map(call.next_weight, kDepth, Job::kTiling.panel()),
             .schedule = schedule,
             .gates = Operand::of(forward.x),
             .values = Operand::of(forward.value),
             .out = Operand::of(forward.out),
             .grad_gates = Operand::of(call.grads.x),
             .grad_values = Operand::of(call.grads.value),
             .partial = partial,
             .m = static_cast<int>(m),
             .n = static_cast<int>(n),
             .epilogue = forward.epilogue},
         context);
}

template <class T>
void launch_linear_backward(const LinearBackward& call, float* partial, const Gpu& gpu, const Context& context) {
  (call.forward.value ? launch_backward<Backward<T, true>> : launch_backward<Backward<T, false>>)(call, partial, gpu,
                                                                                                  context);
}

template void launch_linear_backward<EPIFUSE_ELEMENT>(const LinearBackward&, float*, const Gpu&, const Context&);

}  // namespace epifuse::gemm
