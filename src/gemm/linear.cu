// Compiled once for each EPIFUSE_ELEMENT.
#include "gemm/forward.cuh"

namespace epifuse::gemm {

template <class T>
void launch_linear(const Linear& call, int tiling, const Gpu& gpu, const Context& context) {
  const Projection both[] = {call.layer, call.value};
  const std::span<const Projection> layers(both, call.value.weight ? 2 : 1);
  if (call.value.weight) {
    launch_tiling<T, Mode::gated>(tiling, call.x, layers, call.out, call.epilogue, call.late_bias, gpu, context);
  } else {
    launch_tiling<T, Mode::plain>(tiling, call.x, layers, call.out, call.epilogue, call.late_bias, gpu, context);
  }
}

template void launch_linear<EPIFUSE_ELEMENT>(const Linear&, int, const Gpu&, const Context&);

}  // namespace epifuse::gemm
