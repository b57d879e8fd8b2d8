// Makes a program's backward, as another program. That works out again, in float32, whatever was not kept.
#pragma once

#include <span>

#include "ir/program.hpp"

namespace epifuse::program {

// What is asked about a node of the forward, and then what is found. python/epifuse/_program/gradients.py has them too.
enum Role : std::uint8_t {
  kWanted = 1,     // an input whose gradient is asked for
  kSeeded = 2,     // its gradient is given
  kKept = 4,       // its value is given, as every input's is
  kRead = 8,       // an input or kept value whose elements are needed, and not just its layout
  kCarries = 16,   // it depends on a wanted input in a way that has a derivative
  kAnswered = 32,  // a wanted input that gets a gradient
  kMeasured = 64,  // in a span, a value of which backward needs the layout alone
};

bool has_derivative(const Node& node, int operand);

// Of a permutation.
std::vector<Size> inverse_of(const std::vector<Size>& axes);

// `forward` has no calls. The result takes the seeds, then the inputs and kept values, and gives the answers: each list
// in the order of the nodes. The answers have the strides that eager's would.
Program derive(const Program& forward, std::span<int> roles);

}  // namespace epifuse::program
