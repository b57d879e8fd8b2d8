// Which elements of a kernel's result each thread works on.
#pragma once

#include "codegen/kernel.hpp"

namespace epifuse::program {

struct Share {
  std::vector<Coordinates> elements;
  // In a row kernel: the thread's columns, and for each what it would be if the last were not repeated.
  std::vector<Index> columns, unclamped;
  Int row_length = 0;
};

// Each of these sets the kernel's grid.

// In the order of memory.
Share flat_share(Kernel& kernel, const Layout& result);

// A small tile, with vectors along the result's innermost axis and along `across`, where an operand has its own.
Share tiled_share(Kernel& kernel, const Layout& result, int across);

// A team of threads for each `length` elements of memory, or with `one_each` for each element.
Share row_share(Kernel& kernel, const Layout& result, Int length, bool one_each, bool is_backward);

}  // namespace epifuse::program
