// value * silu(gate) on the two halves of a row, on the CPU.
#include <epifuse/epifuse.hpp>
#include <iostream>

int main() {
  const float x[] = {1, 2, 3, 4};
  float y[2] = {};
  const epifuse::View packed = epifuse::dense(x, epifuse::DType::float32, {4});
  const epifuse::Elementwise glu{.x = slice(packed, 0, 2, 2),
                                 .value = slice(packed, 0, 0, 2),
                                 .out = epifuse::dense(y, epifuse::DType::float32, {2}),
                                 .epilogue = {epifuse::activation("silu")}};
  if (const epifuse::Status status = run(glu, {}); !status.ok()) {
    std::cerr << status.message() << '\n';
    return 1;
  }
  std::cout << y[0] << ' ' << y[1] << '\n';
}
