#include "torch/platform.hpp"

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace epifuse::binding {

void* torch_cuda_symbol(const char* name) {
#if defined(_WIN32)
  const HMODULE library = GetModuleHandleA("torch_cuda.dll");
  return library == nullptr ? nullptr : reinterpret_cast<void*>(GetProcAddress(library, name));
#else
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return library == nullptr ? nullptr : dlsym(library, name);
#endif
}

}  // namespace epifuse::binding
