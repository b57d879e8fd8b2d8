// The elementwise kernels. The workspace gets the gate's bias sums and then the value's, laid out as the plan says.
#pragma once

#include "kernels/elementwise/walk.hpp"

namespace epifuse {

namespace cpu {
void elementwise(const Walk& walk, const TaskPlan& plan, const Context& context);
}

namespace cuda {
void elementwise(const Walk& walk, const ThreadPlan& plan, const Context& context);
}

// The checks that LinearBackward shares.
void require_elementwise(const Elementwise& call);
void require_gradients(const Elementwise& forward, const EpilogueGradients& grads, const View& upstream,
                       const View& weight = {});

}  // namespace epifuse
