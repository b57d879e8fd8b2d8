// One operator call: its device, stream and allocations, and tensors as views.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "core/checks.hpp"
#include "core/device.hpp"
#include "epifuse/epifuse.hpp"
#include "torch/failure.hpp"
#include "torch/platform.hpp"

namespace epifuse::binding {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Axes = std::array<int, kMaxRank>;

DType dtype_of(const char* name, ScalarType type);

// The product of every size but the last.
inline std::int64_t rows_of(const View& view) {
  std::int64_t rows = 1;
  for (int axis = 0; axis < view.rank - 1; ++axis) rows *= view.shape[axis];
  return rows;
}

inline void raise_unless_ok(const Status& status) {
  if (!status.ok()) raise(status);
}

// For a function that Python calls through ctypes: why the body failed, or null.
template <class Body>
const char* problem_of(Body body) {
  thread_local Status status;
  status = answer(body);
  return status.ok() ? nullptr : status.message();
}

template <class Function>
Function* cuda_shim(const char* name) {
  void* symbol = torch_cuda_symbol(name);
  if (symbol == nullptr) refuse(Code::unsupported, "this PyTorch is not built for CUDA");
  return reinterpret_cast<Function*>(symbol);
}

class Call {
 public:
  // Makes the tensor's device current.
  explicit Call(const Tensor& first);
  explicit Call(int device);

  // Refuses a tensor on another device.
  [[nodiscard]] View view(const char* name, const Tensor& tensor) const;
  [[nodiscard]] View view(const char* name, const MaybeTensor& tensor) const {
    return tensor ? view(name, *tensor) : View{};
  }

  [[nodiscard]] Tensor empty(DType dtype, std::span<const std::int64_t> shape) const;
  // With the shape and dtype of `model`, contiguous, and `width` in place of its last size if that is given.
  [[nodiscard]] Tensor empty(const View& model, std::int64_t width = -1) const;
  // With the tensor's order of axes in memory, as eager's elementwise results have. `part` is its view, or a slice of
  // that along one axis, and gives the shape.
  [[nodiscard]] Tensor empty_like(const Tensor& tensor, const View& part) const;

  // Runs one of PyTorch's operators. The stable ABI hides why one failed, so a failure counts as running out of memory
  // if a tensor like its result, `elements` of `dtype`, cannot be had either.
  template <class Operator>
  Tensor allocating(DType dtype, std::int64_t elements, Operator call) const {
    try {
      return call();
    } catch (const std::runtime_error&) {
      static_cast<void>(empty(dtype, std::span(&elements, 1)));
      throw;
    }
  }

  [[nodiscard]] Tensor contiguous(const Tensor& tensor) const;

  template <class Operation>
  void run(const Operation& operation) const {
    raise_unless_ok(epifuse::run(operation, context_));
  }

  // Calls launch(context), with the workspace that `support` asks for.
  template <class Launch>
  void with_workspace(const Support& support, Launch launch) const {
    raise_unless_ok(support.status);
    const auto bytes = static_cast<std::int64_t>(support.workspace_bytes);
    const Tensor workspace = empty(DType::uint8, std::span(&bytes, 1));
    Context context = context_;
    context.workspace = workspace.data_ptr();
    context.workspace_bytes = support.workspace_bytes;
    raise_unless_ok(launch(context));
  }

  template <class Operation>
  void run_with_workspace(const Operation& operation) const {
    with_workspace(query(operation, context_),
                   [&](const Context& context) { return epifuse::run(operation, context); });
  }

  [[nodiscard]] const Context& context() const { return context_; }

 private:
  // `order` lists the axes, outermost first.
  [[nodiscard]] Tensor empty(DType dtype, std::span<const std::int64_t> shape, const Axes& order) const;

  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Context context_;
};

}  // namespace epifuse::binding

// Every operator serves both devices, or says itself why it cannot.
#define EPIFUSE_IMPLEMENT(registrations)                                              \
  STABLE_TORCH_LIBRARY_IMPL(epifuse_native, CPU, library) { registrations(library); } \
  STABLE_TORCH_LIBRARY_IMPL(epifuse_native, CUDA, library) { registrations(library); }
