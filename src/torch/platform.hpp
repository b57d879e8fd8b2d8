// What the operators need that differs between operating systems.
#pragma once

#include <cstddef>

#if defined(_WIN32)
#define EPIFUSE_EXPORT extern "C" __declspec(dllexport)
#else
#define EPIFUSE_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace epifuse::binding {

// A function of PyTorch's CUDA library, or null. It is looked up, not linked, since a CPU build has no such library.
void* torch_cuda_symbol(const char* name);

// The least severity that PyTorch logs, or null.
int* torch_log_level() noexcept;

// For a large new CPU tensor. Faulting in its pages one by one costs more than any of our kernels.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace epifuse::binding
