#include "torch/recording.hpp"

#include <algorithm>

#include "kernels/copy/copy.hpp"
#include "torch/eager.hpp"
#include "torch/route.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

std::int64_t bytes_each(const Tensor& tensor) { return static_cast<std::int64_t>(tensor.element_size()); }

// From its first element to its last.
std::int64_t span_in_bytes(const Tensor& tensor) {
  std::int64_t last = 0;
  for (int axis = 0; axis < tensor.dim(); ++axis) last += (tensor.size(axis) - 1) * tensor.stride(axis);
  return tensor.numel() == 0 ? 0 : (last + 1) * bytes_each(tensor);
}

std::int64_t offset_of(const Tensor& tensor) {
  std::int64_t offset = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(tensor.get(), &offset));
  return offset;
}

}  // namespace

Recording::Stretch Recording::storage_of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {nullptr, 0};
  std::int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  return {start_of(tensor) - offset_of(tensor) * bytes_each(tensor), bytes};
}

Recording::Recording(cuda::Graph graph, const Tally& launches, const Tensors& inputs, std::size_t copied,
                     const Tensors& results)
    : graph_(std::move(graph)), launches_(launches), gemm_obstacle_(last_obstacle) {
  constexpr std::size_t kLaunchesOfAReplay = 3;
  require(graph_.nodes() >= kLaunchesOfAReplay, "it has too few kernels to gain");
  for (const Tensor& input : std::span(inputs).first(copied))
    inputs_.push_back({start_of(input), span_in_bytes(input)});
  for (const Tensor& result : results) add_result(result, inputs);
}

void Recording::add_result(const Tensor& result, const Tensors& inputs) {
  const Stretch memory = storage_of(result);
  const auto is_there = [&](const Stretch& other) { return memory.bytes > 0 && other.start == memory.start; };
  require(std::ranges::none_of(inputs, is_there, storage_of), "a result shares an input's memory");
  const auto shape = result.sizes(), strides = result.strides();
  const Layout layout{{shape.begin(), shape.end()}, {strides.begin(), strides.end()}};
  const auto place =
      static_cast<std::size_t>(std::ranges::find_if(buffers_, is_there, &Buffer::memory) - buffers_.begin());
  const bool is_new = place == buffers_.size(), is_whole = is_new && span_in_bytes(result) == memory.bytes;
  if (is_new) {
    buffers_.push_back(
        {memory, dtype_code_of(result), is_whole ? layout : Layout{{memory.bytes / bytes_each(result)}, {1}}});
  }
  require(buffers_[place].dtype_code == dtype_code_of(result) && memory.bytes % bytes_each(result) == 0,
          "results of different dtypes share memory");
  results_.push_back({place, is_whole ? std::nullopt : std::optional(layout), offset_of(result)});
}

std::int64_t Recording::copied_bytes() const {
  std::int64_t bytes = 0;
  for (const Stretch& input : inputs_) bytes += input.bytes;
  for (const Buffer& buffer : buffers_) bytes += buffer.memory.bytes;
  return bytes;
}

Tensors Recording::allocate_buffers(int device) const {
  Tensors buffers;
  buffers.reserve(buffers_.size());
  for (const auto& [memory, dtype_code, layout] : buffers_)
    buffers.push_back(allocate(layout.shape, layout.strides, dtype_code, device));
  return buffers;
}

void Recording::play(const Tensors& inputs, const Tensors& buffers, const Context& context) {
  cuda::Copies copies;
  for (std::size_t at = 0; at < inputs_.size(); ++at)
    cuda::add_copy(copies, {start_of(inputs[at]), inputs_[at].start, inputs_[at].bytes}, context);
  cuda::finish_copies(copies, context);
  graph_.launch(context);
  for (std::size_t at = 0; at < buffers_.size(); ++at)
    cuda::add_copy(copies, {buffers_[at].memory.start, start_of(buffers[at]), buffers_[at].memory.bytes}, context);
  cuda::finish_copies(copies, context);
}

Tensors Recording::results_in(Tensors buffers) const {
  Tensors results;
  results.reserve(results_.size());
  for (const auto& [buffer, view, offset] : results_)
    results.push_back(view ? eager::restrided(buffers[buffer], view->shape, view->strides, offset) : buffers[buffer]);
  return results;
}

void Recording::count_launches() const {
  count_replay(launches_);
  last_obstacle = gemm_obstacle_;
}

}  // namespace epifuse::binding
