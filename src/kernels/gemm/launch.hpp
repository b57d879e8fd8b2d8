// The GEMM's launches. Their calls are checked and not empty, and `choice` names a tiling.
#pragma once

#include "epifuse/linear.hpp"
#include "kernels/gemm/plan.hpp"

namespace epifuse::gemm {

void launch(const Linear& call, Choice choice, const Context& context);
void launch(const MultiLinear& call, Choice choice, const Context& context);
void launch(const LinearBackward& call, const View& product, float* partial, Choice choice, const Context& context);

}  // namespace epifuse::gemm
