// Compiled once for each EPIFUSE_ELEMENT, so that the builds run side by side.
#include "elementwise/gpu.cuh"

namespace epifuse::cuda {

template void elementwise<EPIFUSE_ELEMENT>(const Walk&, const ThreadPlan&, const Context&);

}
