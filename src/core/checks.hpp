// Checks on operands, each refusing with the operand's name.
#pragma once

#include <span>

#include "core/errors.hpp"
#include "core/views.hpp"
#include "epifuse/epilogue.hpp"

namespace epifuse {

// An operand may neither hold nor span more elements than this.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 40;

struct Operand {
  const char* name;
  const View& view;
};

// A well-formed view, of any dtype.
void require_view(Operand operand);
// A well-formed view of a computing dtype, and of this rank unless it is 0.
void require_floats(Operand operand, int rank = 0);
void require_shape(Operand operand, DType dtype, std::span<const std::int64_t> shape);

inline void require_shape(Operand operand, DType dtype, std::initializer_list<std::int64_t> shape) {
  require_shape(operand, dtype, std::span(shape.begin(), shape.size()));
}

inline void require_like(Operand operand, const View& model) {
  require_shape(operand, model.dtype, std::span(model.shape.data(), model.rank));
}

// If it is there, it has this shape and any computing dtype.
void allow_floats(Operand operand, std::initializer_list<std::int64_t> shape);

// No output overlaps itself, another output or an input. Column slices of one matrix may lie side by side.
void require_apart(std::initializer_list<Operand> outputs, std::initializer_list<Operand> inputs);

void require_epilogue(const Epilogue& epilogue, bool gated);

}  // namespace epifuse
