// Facts about a tensor of any dtype, straight from PyTorch's C interface.
#pragma once

#include "torch/call.hpp"

namespace epifuse::binding {

// Unlike data_ptr, this does not count as a write.
inline char* start_of(const Tensor& tensor) { return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())); }

inline int device_of(const Tensor& tensor) { return tensor.is_cuda() ? tensor.get_device_index() : kCpu; }

inline std::int32_t dtype_code_of(const Tensor& tensor) {
  std::int32_t code = 0;
  aoti_torch_get_dtype(tensor.get(), &code);
  return code;
}

inline void append_layout(std::vector<std::int64_t>& facts, const Tensor& tensor) {
  const auto shape = tensor.sizes(), strides = tensor.strides();
  facts.insert(facts.end(), {dtype_code_of(tensor), device_of(tensor), std::ssize(shape)});
  facts.insert(facts.end(), shape.begin(), shape.end());
  facts.insert(facts.end(), strides.begin(), strides.end());
}

inline Tensor allocate(std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                       std::int32_t dtype_code, int device) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      std::ssize(shape), shape.data(), strides.data(), dtype_code,
      device == kCpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(), device, &handle));
  return Tensor(handle);
}

}  // namespace epifuse::binding
