// A shared library that is found at run time, so that ours loads where it is missing and builds with no headers.
#pragma once

#include <filesystem>

#include "core/errors.hpp"

namespace epifuse {

// Each gives null for what is not there.
void* open_library(const std::filesystem::path& path);
void* symbol_in(void* library, const char* name);
// Loads nothing.
void* loaded_library(const char* name);

class Library {
 public:
  explicit Library(const std::filesystem::path& path) : handle_(open_library(path)) {
    if (handle_ == nullptr)
      refuse(Code::unsupported, "%s does not load", reinterpret_cast<const char*>(path.filename().u8string().c_str()));
  }

  template <class... Arguments>
  auto function(const char* name) const {
    void* symbol = symbol_in(handle_, name);
    if (symbol == nullptr) refuse(Code::unsupported, "NVIDIA's library is too old to have %s", name);
    return reinterpret_cast<int (*)(Arguments...)>(symbol);
  }

  // Returns the function's status.
  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    return function<Arguments...>(name)(arguments...);
  }

 private:
  void* handle_;
};

}  // namespace epifuse
