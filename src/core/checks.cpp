#include "core/checks.hpp"

#include <algorithm>
#include <string>

#include "kernels/activations/epilogue.hpp"

namespace epifuse {
namespace {

std::string spell(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// The bytes from a view's first element to the end of its last, leaving out axes that step by a multiple of `period`.
std::int64_t reach(const View& view, std::int64_t period = 0) {
  const int element = size_of(view.dtype);
  std::int64_t bytes = element;
  for (int axis = 0; axis < view.rank; ++axis) {
    const std::int64_t step = view.strides[axis] * element;
    if (view.shape[axis] > 1 && (period == 0 || step % period != 0)) bytes += (view.shape[axis] - 1) * step;
  }
  return bytes;
}

bool may_overlap(const View& a, const View& b) {
  if (count(a) == 0 || count(b) == 0) return false;
  const auto distance = reinterpret_cast<std::intptr_t>(b.data) - reinterpret_cast<std::intptr_t>(a.data);
  if (distance >= reach(a) || -distance >= reach(b)) return false;
  // Slices of one tensor interleave: they are apart if they are apart modulo one of its strides.
  for (const View* view : {&a, &b}) {
    for (int axis = 0; axis < view->rank; ++axis) {
      if (view->shape[axis] == 1 || view->strides[axis] == 0) continue;
      const std::int64_t period = view->strides[axis] * size_of(view->dtype);
      const std::int64_t start = (distance % period + period) % period;
      if (reach(a, period) <= start && start + reach(b, period) <= period) return false;
    }
  }
  return true;
}

bool may_overlap_itself(const View& view) {
  if (count(view) == 0) return false;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    std::int64_t inner = 0;
    for (int other = 0; other < view.rank; ++other) {
      if (other == axis || view.shape[other] == 1 || view.strides[other] > view.strides[axis]) continue;
      inner += (view.shape[other] - 1) * view.strides[other];
    }
    if (view.strides[axis] <= inner) return true;
  }
  return false;
}

}  // namespace

void require_view(Operand operand) {
  const auto& [name, view] = operand;
  require(view.rank != 0, "%s is missing", name);
  require(view.rank > 0 && view.rank <= kMaxRank, "%s has rank %d, but must have 1 to %d", name, view.rank, kMaxRank);
  require(view.dtype <= DType::uint8, "%s has an unknown dtype", name);
  double elements = 1;
  double span = 1;
  bool empty = false;
  for (int axis = 0; axis < view.rank; ++axis) {
    require(view.shape[axis] >= 0 && view.strides[axis] >= 0, "%s has a negative size or stride", name);
    empty |= view.shape[axis] == 0;
    const double size = std::max(static_cast<double>(view.shape[axis]), 1.);
    elements *= size;
    span += (size - 1) * static_cast<double>(view.strides[axis]);
  }
  require(std::max(elements, span) <= kMaxElements, "%s is too large: the limit is 2^40 elements", name);
  require(empty || (view.data != nullptr && aligned(view.data, size_of(view.dtype))),
          "%s has a pointer that is null or not aligned to its elements", name);
}

void require_floats(Operand operand, int rank) {
  require_view(operand);
  const auto& [name, view] = operand;
  require(computes_in(view.dtype), "%s is %s, but must be float32, float16 or bfloat16", name, name_of(view.dtype));
  require(rank == 0 || view.rank == rank, "%s has rank %d, but must have %d", name, view.rank, rank);
}

void require_shape(Operand operand, DType dtype, std::span<const std::int64_t> shape) {
  require_view(operand);
  const auto& [name, view] = operand;
  require(view.dtype == dtype, "%s is %s, but must be %s", name, name_of(view.dtype), name_of(dtype));
  const std::span actual(view.shape.data(), view.rank);
  if (!std::ranges::equal(actual, shape)) {
    refuse(Code::invalid_argument, "%s has shape %s, but must have %s", name, spell(actual).c_str(),
           spell(shape).c_str());
  }
}

void allow_floats(Operand operand, std::initializer_list<std::int64_t> shape) {
  if (!operand.view) return;
  require_floats(operand);
  require_shape(operand, operand.view.dtype, shape);
}

void require_apart(std::initializer_list<Operand> outputs, std::initializer_list<Operand> inputs) {
  for (const Operand* output = outputs.begin(); output != outputs.end(); ++output) {
    if (!output->view) continue;
    require(!may_overlap_itself(output->view), "%s overlaps itself", output->name);
    for (const auto others : {std::span(inputs.begin(), inputs.end()), std::span(outputs.begin(), output)}) {
      for (const Operand& other : others) {
        require(!may_overlap(output->view, other.view), "%s overlaps %s", output->name, other.name);
      }
    }
  }
}

void require_epilogue(const Epilogue& epilogue, bool gated) {
  const auto known = [](Activation id) { return visit(activations::All{}, id, [](auto) {}); };
  require(known(epilogue.activation), "activation is unknown");
  require(known(epilogue.value_activation), "value_activation is unknown");
  require(epilogue.clamp > 0, "clamp is %g, but must be positive", static_cast<double>(epilogue.clamp));
  require(gated || (epilogue.value_activation == Activation{} && !clamps(epilogue)),
          "value_activation and clamp need a value");
}

}  // namespace epifuse
