// Compiled once for each EPIFUSE_ELEMENT.
#include "gemm/forward.cuh"

namespace epifuse::gemm {

template <class T>
void launch_multi_linear(const MultiLinear& call, int tiling, const Gpu& gpu, const Context& context) {
  launch_tiling<T, Mode::multi>(tiling, call.x, call.layers, View{}, Epilogue{}, call.late_bias, gpu, context);
}

template void launch_multi_linear<EPIFUSE_ELEMENT>(const MultiLinear&, int, const Gpu&, const Context&);

}  // namespace epifuse::gemm
