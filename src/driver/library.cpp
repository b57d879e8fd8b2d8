#include "driver/library.hpp"

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace epifuse {

#if defined(_WIN32)
void* open_library(const std::filesystem::path& path) { return LoadLibraryW(path.c_str()); }

void* symbol_in(void* library, const char* name) {
  return library == nullptr ? nullptr : reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

void* loaded_library(const char* name) { return GetModuleHandleA((std::string(name) + ".dll").c_str()); }
#else
void* open_library(const std::filesystem::path& path) { return dlopen(path.c_str(), RTLD_LAZY); }

void* symbol_in(void* library, const char* name) { return library == nullptr ? nullptr : dlsym(library, name); }

void* loaded_library(const char* name) {
  return dlopen(("lib" + std::string(name) + ".so").c_str(), RTLD_LAZY | RTLD_NOLOAD);
}
#endif

}  // namespace epifuse
