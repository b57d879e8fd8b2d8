// A linear layer and its SiLU gate in one kernel, on a GPU.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <epifuse/epifuse.hpp>
#include <iostream>

namespace {

epifuse::View filled(std::int64_t rows, std::int64_t columns, float value) {
  __half* data = nullptr;
  if (cudaMallocManaged(&data, rows * columns * sizeof(__half)) == cudaSuccess)
    std::fill_n(data, rows * columns, __half(value));
  return epifuse::dense(data, epifuse::DType::float16, {rows, columns});
}

}  // namespace

int main() {
  constexpr std::int64_t kM = 1000, kK = 512, kN = 256;
  const epifuse::View weight = filled(2 * kN, kK, 1.F / kK);  // the value's rows, then the gate's
  const epifuse::Linear layer{.x = filled(kM, kK, 2),
                              .layer = {.weight = slice(weight, 0, kN, kN)},
                              .value = {.weight = slice(weight, 0, 0, kN)},
                              .out = filled(kM, kN, 0),
                              .epilogue = {epifuse::activation("silu")}};
  if (const epifuse::Status status = run(layer, {.device = 0}); !status.ok()) {
    std::cerr << status.message() << '\n';
    return 1;
  }
  if (cudaDeviceSynchronize() != cudaSuccess) return 1;
  std::cout << "2 * silu(2) = " << __half2float(static_cast<__half*>(layer.out.data)[kM * kN - 1]) << '\n';
}
