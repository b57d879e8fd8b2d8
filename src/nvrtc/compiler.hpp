// Compiles generated source with the NVRTC that PyTorch ships, and keeps the results on disk.
#pragma once

#include <filesystem>
#include <string>

namespace epifuse::nvrtc {

// Before any other call. Refuses a library that does not load.
void configure(const std::filesystem::path& library, const std::filesystem::path& cache);

// What the driver loads: machine code, or PTX for a GPU that is newer than NVRTC.
std::string binary_of(const std::string& source, int capability);

}  // namespace epifuse::nvrtc
