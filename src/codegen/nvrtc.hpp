// Compiles generated source with the NVRTC that PyTorch ships, and keeps the results on disk.
#pragma once

#include <filesystem>
#include <string>

namespace epifuse::nvrtc {

// Before any other call. Refuses a library that does not load.
void configure(const std::filesystem::path& library);

// What the driver loads: machine code, or PTX for a GPU that is newer than NVRTC.
std::string binary_of(const std::string& source, int capability);

// Compiles and loads it, once in a process. Any thread may call this.
void* kernel_of(const std::string& source, int device);

}  // namespace epifuse::nvrtc
