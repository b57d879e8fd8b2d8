// A pure function from a region to the kernels that make its outputs.
#pragma once

#include "codegen/kernel.hpp"
#include "ir/region.hpp"

namespace epifuse::program {

struct Plan {
  struct Result {
    int buffer;
    std::optional<Layout> view;  // unless it is the buffer itself
  };

  std::vector<Layout> buffers;  // the operands, and then what is to be allocated
  std::vector<Kernel> kernels;
  std::vector<Result> results;
};

Plan plan(const Region& region);

}  // namespace epifuse::program
