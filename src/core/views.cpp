#include "core/views.hpp"

namespace epifuse {

View dense(const void* data, DType dtype, std::initializer_list<std::int64_t> shape) {
  View view{.data = const_cast<void*>(data), .dtype = dtype, .rank = static_cast<int>(shape.size())};
  if (view.rank > kMaxRank) return view;  // every operation refuses this rank
  std::uint64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape.begin()[axis];
    view.strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(view.shape[axis]);
  }
  return view;
}

View slice(View view, int axis, std::int64_t start, std::int64_t length) {
  if (!view) return view;
  const bool has_axis = axis >= 0 && axis < view.rank && view.rank <= kMaxRank && view.dtype <= DType::uint8;
  if (!has_axis || start < 0 || length < 0 || length > view.shape[axis] - start) return {.rank = -1};
  if (view.data != nullptr)
    view.data = static_cast<char*>(view.data) + start * view.strides[axis] * size_of(view.dtype);
  view.shape[axis] = length;
  return view;
}

}  // namespace epifuse
