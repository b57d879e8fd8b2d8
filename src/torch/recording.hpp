// A CUDA graph of a part of a block. It reads weights where they lie. Other inputs are copied in, and results are
// copied out to new tensors, so nothing of the caller's ever lies in its memory, and all recordings of a stream can
// share that.
#pragma once

#include "core/launches.hpp"
#include "driver/graph.hpp"
#include "torch/call.hpp"

namespace epifuse::binding {

class Recording {
 public:
  // The graph was captured on `inputs`, of which the first `copied` stand in for the caller's, and gave `results`.
  // It keeps none of these tensors.
  Recording(cuda::Graph graph, const Tally& launches, const Tensors& inputs, std::size_t copied,
            const Tensors& results);

  [[nodiscard]] std::int64_t copied_bytes() const;
  [[nodiscard]] Tensors allocate_buffers(int device) const;
  // Nothing else that uses the same memory may be queued meanwhile.
  void play(const Tensors& inputs, const Tensors& buffers, const Context& context);
  [[nodiscard]] Tensors results_in(Tensors buffers) const;

  // For the report, as if its kernels had been launched one by one.
  void count_launches() const;

 private:
  struct Stretch {
    char* start;
    std::int64_t bytes;
  };

  struct Layout {
    std::vector<std::int64_t> shape, strides;
  };

  // The whole memory of one or more results.
  struct Buffer {
    Stretch memory;
    std::int32_t dtype_code;
    Layout layout;
  };

  struct Result {
    std::size_t buffer;
    std::optional<Layout> view;  // unless it is the buffer itself
    std::int64_t offset = 0;
  };

  static Stretch storage_of(const Tensor& tensor);
  void add_result(const Tensor& result, const Tensors& inputs);

  cuda::Graph graph_;
  Tally launches_;
  const char* gemm_obstacle_;
  std::vector<Stretch> inputs_;
  std::vector<Buffer> buffers_;
  std::vector<Result> results_;
};

// Whether this thread's last call of `replay` should now be recorded.
bool is_recording_due();

}  // namespace epifuse::binding
