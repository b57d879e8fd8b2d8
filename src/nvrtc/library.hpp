// One of NVIDIA's libraries, found at run time, so that ours loads where it is missing and builds with no headers.
#pragma once

#include <filesystem>

#include "core/errors.hpp"
#include "torch/platform.hpp"

namespace epifuse::nvrtc {

class Library {
 public:
  explicit Library(const std::filesystem::path& path) : handle_(binding::open_library(path)) {
    require(handle_ != nullptr, "%s does not load", reinterpret_cast<const char*>(path.filename().u8string().c_str()));
  }

  template <class... Arguments>
  auto function(const char* name) const {
    void* symbol = binding::symbol_in(handle_, name);
    require(symbol != nullptr, "%s is missing from NVIDIA's library", name);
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

}  // namespace epifuse::nvrtc
