// Every call that differs between operating systems.
#pragma once

#include <cstddef>
#include <filesystem>

#if defined(_WIN32)
#define EPIFUSE_EXPORT extern "C" __declspec(dllexport)
#else
#define EPIFUSE_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace epifuse::binding {

#if defined(_WIN32)
inline constexpr const char* kDriverLibrary = "nvcuda.dll";
#else
inline constexpr const char* kDriverLibrary = "libcuda.so.1";
#endif

// Each gives null for what is not there.
void* open_library(const std::filesystem::path& path);
void* symbol_in(void* library, const char* name);

// A function of PyTorch's CUDA library, or null. It is looked up, not linked, since a CPU build has no such library.
void* torch_cuda_symbol(const char* name);

// For a large new CPU tensor. Faulting in its pages one by one costs more than any of our kernels.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace epifuse::binding
