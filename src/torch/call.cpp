#include "torch/call.hpp"

#include <algorithm>
#include <string>

#include "kernels/copy/copy.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

// In the order of DType.
constexpr std::array kScalarTypes = {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16, ScalarType::Double,
                                     ScalarType::Int,   ScalarType::Long, ScalarType::Byte};

constexpr Axes kInOrder = {0, 1, 2, 3, 4, 5, 6, 7};
static_assert(kInOrder.back() == kMaxRank - 1);

std::int32_t shim_dtype(DType dtype) {
  static const std::array codes = {aoti_torch_dtype_float32(), aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                   aoti_torch_dtype_float64(), aoti_torch_dtype_int32(),   aoti_torch_dtype_int64(),
                                   aoti_torch_dtype_uint8()};
  return codes[static_cast<int>(dtype)];
}

void* current_stream(int device) {
  static const auto get = cuda_shim<AOTITorchError(std::int32_t, void**)>("aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get(device, &stream));
  return stream;
}

void on_torch_threads(std::int64_t count, const std::function<void(std::int64_t, std::int64_t)>& body) {
  torch::stable::parallel_for(0, count, 1, body);
}

Tensor ready(Tensor made) {
  if (made.is_cpu()) prefer_huge_pages(made.data_ptr(), made.numel() * made.element_size());
  return made;
}

bool is_dense(const View& view, const Axes& order) {
  std::int64_t step = 1;
  for (int place = view.rank - 1; place >= 0; step *= view.shape[order[place--]]) {
    if (view.shape[order[place]] != 1 && view.strides[order[place]] != step) return false;
  }
  return true;
}

// The order of axes that eager's elementwise operators give their result, unless zero or equal strides leave it open.
// Even an axis of size 1 counts, since its stride can decide which layout a convolution takes next.
std::optional<Axes> order_of(const View& view) {
  constexpr Axes kChannelsLast = {0, 2, 3, 1};
  if (is_dense(view, kInOrder)) return kInOrder;
  if (view.rank == 4 && is_dense(view, kChannelsLast)) return kChannelsLast;
  const auto& strides = view.strides;
  Axes order = kInOrder;
  std::ranges::sort(order, {}, [&](int axis) { return std::pair(axis < view.rank ? -strides[axis] : 1, axis); });
  for (int place = 1; place < view.rank; ++place) {
    const int inner = order[place];
    if (strides[order[place - 1]] == strides[inner] && (order != kInOrder || view.shape[inner] != 1)) return {};
  }
  return strides[order[view.rank - 1]] > 0 ? std::optional(order) : std::nullopt;
}

std::string device_name(int device) { return device == kCpu ? "cpu" : "cuda:" + std::to_string(device); }

}  // namespace

DType dtype_of(const char* name, ScalarType type) {
  const auto place = std::ranges::find(kScalarTypes, type) - kScalarTypes.begin();
  if (place == std::ssize(kScalarTypes)) {
    refuse(Code::invalid_argument, "%s is %s, but must be float32, float16 or bfloat16", name,
           torch::headeronly::toString(type));
  }
  return static_cast<DType>(place);
}

Call::Call(const Tensor& first) : Call(device_of(first)) {}

Call::Call(int device) {
  if (device != kCpu) {
    context_.device = device;
    guard_.emplace(context_.device);
    context_.stream = current_stream(context_.device);
  } else {
    context_.parallel_for = on_torch_threads;
  }
}

View Call::view(const char* name, const Tensor& tensor) const {
  require(tensor.is_cuda() || tensor.is_cpu(), "%s is on neither the CPU nor a CUDA device", name);
  if (const int device = device_of(tensor); device != context_.device) {
    refuse(Code::invalid_argument, "%s is on %s, but must be on %s", name, device_name(device).c_str(),
           device_name(context_.device).c_str());
  }
  const auto shape = tensor.sizes();
  const auto rank = static_cast<int>(shape.size());
  require(rank >= 1 && rank <= kMaxRank, "%s has rank %d, but must have 1 to %d", name, rank, kMaxRank);
  View view{.data = tensor.data_ptr(), .dtype = dtype_of(name, tensor.scalar_type()), .rank = rank};
  std::copy_n(shape.data(), rank, view.shape.begin());
  std::copy_n(tensor.strides().data(), rank, view.strides.begin());
  return view;
}

Tensor Call::empty(DType dtype, std::span<const std::int64_t> shape) const { return empty(dtype, shape, kInOrder); }

Tensor Call::empty(DType dtype, std::span<const std::int64_t> shape, const Axes& order) const {
  std::array<std::int64_t, kMaxRank> strides{};
  double elements = 1;
  for (auto place = std::ssize(shape) - 1; place >= 0; --place) {
    const int axis = order[place];
    strides[axis] = static_cast<std::int64_t>(elements);
    elements *= static_cast<double>(std::max<std::int64_t>(shape[axis], 1));
    require(shape[axis] >= 0 && elements <= kMaxElements, "the result is too large: the limit is 2^40 elements");
  }
  const bool cpu = context_.device == kCpu;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), shim_dtype(dtype),
                               cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(), context_.device,
                               &handle) != AOTI_TORCH_SUCCESS) {
    // Python knows these words, and asks for as much itself, to raise PyTorch's own error.
    refuse(Code::device_error, "out of memory on %s for %.0f bytes", device_name(context_.device).c_str(),
           elements * size_of(dtype));
  }
  return ready(Tensor(handle));
}

Tensor Call::empty(const View& model, std::int64_t width) const {
  auto shape = model.shape;
  if (width >= 0) shape[model.rank - 1] = width;
  return empty(model.dtype, std::span(shape.data(), model.rank));
}

Tensor Call::empty_like(const Tensor& tensor, const View& part) const {
  if (const auto order = order_of(part)) return empty(part.dtype, std::span(part.shape.data(), part.rank), *order);
  Tensor model = tensor;
  for (int axis = 0; axis < part.rank; ++axis) {
    if (part.shape[axis] != tensor.size(axis)) model = torch::stable::narrow(model, axis, 0, part.shape[axis]);
  }
  return ready(allocating(part.dtype, count(part), [&] { return torch::stable::empty_like(model); }));
}

Tensor Call::contiguous(const Tensor& tensor) const {
  if (tensor.is_contiguous()) return tensor;
  const View from = view("x", tensor);
  if (context_.device != kCpu && from.rank == 3 && from.strides[1] == 1 && size_of(from.dtype) == 2 &&
      count(from) > 0) {
    Tensor result = empty(from);
    cuda::untranspose(from, result.data_ptr(), context_);
    return result;
  }
  return allocating(from.dtype, count(from), [&] { return torch::stable::contiguous(tensor); });
}

}  // namespace epifuse::binding
