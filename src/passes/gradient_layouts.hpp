// The strides that autograd gives each gradient. PyTorch's own backward may depend on them: cuDNN's attention keeps one
// plan whatever they are, and misreads a gradient that has others than the first had.
#pragma once

#include <map>
#include <span>

#include "ir/program.hpp"

namespace epifuse::program {

// Adds nodes to `backward` that follow eager's formulas in layout alone, and returns one for each node of `forward`
// that gets a gradient. `copies` and `seeds` say where the forward's values and given gradients are in `backward`.
std::vector<int> add_gradient_layouts(Program& backward, const Program& forward, std::span<const int> roles,
                                      std::span<const int> copies, const std::map<int, int>& seeds);

}  // namespace epifuse::program
