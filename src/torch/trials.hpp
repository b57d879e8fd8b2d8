// What is found out on the user's own GPU: which way of running a product is fastest, and whether ours has cuBLAS's
// bits.
#pragma once

#include "kernels/gemm/plan.hpp"
#include "torch/call.hpp"

namespace epifuse::binding {

// From python/epifuse/_ops/blas.py. `name` tells apart all that may change cuBLAS's choice of kernel.
void set_conditions(const std::string& name, bool are_verified);

// For tests: routes are chosen as on a GPU of this capability. 0 ends that.
void pretend_capability(int capability);
Gpu gpu_for_routes(const Call& call);

// Whether gemm::matches_cublas is known to hold here, with no trial.
bool is_verified(const Gpu& gpu);

// x times a weight's transpose, or with `by_rows` times the weight itself.
struct Product {
  View x, weight;
  bool has_bias, by_rows;
};

// Whether the loop has cuBLAS's bits on such operands. A new shape costs a trial, or in a graph capture gives false.
bool has_matched(const Call& call, gemm::Loop loop, const Product& product);

inline constexpr int kWithCublas = -1;
using Attempt = std::function<void(int tiling)>;

// One of the tilings, or kWithCublas. They are timed once for each `job`, N, K and power of two of M, and the answer
// is kept on disk. Until then a graph capture gets kWithCublas.
int fastest(const Call& call, gemm::Loop loop, const gemm::Shape& shape, std::int64_t job,
            const std::function<std::vector<int>()>& tilings, const Attempt& attempt);

}  // namespace epifuse::binding
