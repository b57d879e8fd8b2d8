// CUDA's driver API, through which every kernel, prebuilt or generated, is loaded and launched.
#pragma once

#include <string>

#include "driver/library.hpp"
#include "epifuse/context.hpp"

namespace epifuse::cuda {

const Library& driver();

// Refuses if a function of the driver has failed.
void check(int status, const char* doing, Code code = Code::device_error);

// Gives this thread a context if it has none, and refuses if the call's device is not the current one.
void enter(const Context& context);

// An image is a fatbin, machine code or PTX. What is loaded serves every device, for the life of the process.
void* load(const void* image);
void* kernel_in(void* loaded, const std::string& name);

struct Extent {
  unsigned x = 1, y = 1;
};

struct Geometry {
  Extent blocks, threads;
  int shared_bytes = 0;
  bool early = false;  // the kernel may start while the one before it ends, and must wait for that one itself
};

// `arguments` point at the kernel's.
void launch(void* kernel, const Geometry& geometry, void** arguments, const Context& context);

bool is_capturing(const Context& context);

// The GPU's time over what `work` queues. It waits for that.
float milliseconds_of(const std::function<void()>& work, const Context& context);

}  // namespace epifuse::cuda
