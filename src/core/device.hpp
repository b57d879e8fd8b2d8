// What the planners need to know of a GPU, and the CPU's thread pool.
#pragma once

#include "epifuse/context.hpp"

namespace epifuse {

struct Gpu {
  int capability = 0;  // 90 for 9.0, and 0 for the CPU
  int processors = 0;
};

// Refuses a GPU that this build or the driver cannot serve.
Gpu gpu_of(const Context& context);

template <class Body>
void parallel_for(const Context& context, std::int64_t count, const Body& body) {
  if (context.parallel_for == nullptr || count <= 1) {
    body(0, count);
  } else {
    context.parallel_for(count, std::cref(body));
  }
}

}  // namespace epifuse
