// Loads and launches generated kernels, through the driver's API.
#pragma once

#include "generate/kernel.hpp"

namespace epifuse::nvrtc {

// Compiles and loads it, once in a process for each device. Any thread may call this.
void* function_of(const std::string& source, int device);

// `arguments` point at the kernel's. The device must be current.
void launch(void* function, const program::Kernel& kernel, void** arguments, int device, void* stream);

}  // namespace epifuse::nvrtc
