// The strides that eager gives its results. Even those of an axis of size 1 count: they can pick cuDNN's kernel.
#pragma once

#include <optional>
#include <span>

#include "ir/program.hpp"

namespace epifuse::program {

struct Layout {
  Type type = Type::float32;
  Ints shape, strides;
  Int offset = 0;  // in elements, from the start of the buffer

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  [[nodiscard]] Int count() const;
  [[nodiscard]] Int width() const { return shape.empty() ? Int(1) : shape.back(); }
  // One past the last element's place.
  [[nodiscard]] Int span() const;

  bool operator==(const Layout&) const = default;
};

// Axes, innermost first.
using Order = std::vector<int>;

Order row_major(int rank);
Order channels_last(int rank);
Order memory_order(const Layout& layout);

Layout dense_layout(Type type, const Ints& shape, const Order& order);
bool is_dense(const Layout& layout, const Order& order);

// What Tensor::suggest_memory_format says.
bool looks_channels_last(const Layout& layout);

// Of `empty_like`, `clone` and `to`.
Layout layout_like(Type type, const Layout& model);

// Of a pointwise operator's result, with its operands broadcast.
Layout pointwise_layout(Type type, std::span<const Layout> operands);

Layout broadcast(const Layout& layout, const Ints& shape);

// Nothing where eager would copy.
std::optional<Layout> reshaped(const Layout& layout, const Ints& shape);

struct Range {
  Int start, length, step;
};

// Of Python's slice, on an axis of this size.
Range range_of(Int size, Int start, Int stop, Int step);

Layout sliced(Layout x, Int axis, const Range& range);

}  // namespace epifuse::program
