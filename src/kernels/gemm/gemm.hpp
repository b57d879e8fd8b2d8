// What the PyTorch operators need beyond the public API: a cheap test of support, and a tiling of their choice.
#pragma once

#include "epifuse/linear.hpp"
#include "kernels/gemm/plan.hpp"

namespace epifuse::gemm {

// Why our GEMM cannot take these, or null if it can. They expect views that passed the checks.
const char* obstacle(Loop loop, const Gpu& gpu, DType dtype);
const char* obstacle(const View& matrix);
const char* obstacle(const Epilogue& epilogue);

// Hopper's where that can run, and else Ampere's.
Loop loop_of(const Gpu& gpu);

Shape shape_of(const MultiLinear& call);

Status run(const Linear& call, const Context& context, Choice choice);
Status run(const MultiLinear& call, const Context& context, Choice choice);
// The Ampere loop can be given the product, and then runs only its epilogue, with the same order of bias sums.
Status run(const LinearBackward& call, const Context& context, Choice choice, const View& product);
Support query(const LinearBackward& call, const Context& context, Loop loop);

}  // namespace epifuse::gemm
