// Inside the library a refusal is an exception. `answer` turns it into a Status at the API.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>

#include "epifuse/context.hpp"

namespace epifuse {

// Python knows bad input by these first words.
inline constexpr std::string_view kRefused = "epifuse: ";

struct Unsupported : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

[[noreturn]] inline void raise(const Status& status) {
  if (status.code == Code::device_error) throw std::runtime_error(status.message());
  const std::string text = std::string(kRefused) + status.message();
  if (status.code == Code::unsupported) throw Unsupported(text);
  throw std::invalid_argument(text);
}

template <class... Values>
Status failure(Code code, const char* format, Values... values) {
  Status status{.code = code};
  // The trailing 0 keeps compilers from warning about a format with no arguments.
  static_cast<void>(std::snprintf(status.text.data(), status.text.size(), format, values..., 0));
  return status;
}

template <class... Values>
[[noreturn]] void refuse(Code code, const char* format, Values... values) {
  raise(failure(code, format, values...));
}

template <class... Values>
void require(bool holds, const char* format, Values... values) {
  if (!holds) refuse(Code::invalid_argument, format, values...);
}

template <class Body>
Status answer(Body body) {
  try {
    body();
    return {};
  } catch (const Unsupported& error) {
    return failure(Code::unsupported, "%s", error.what() + kRefused.size());
  } catch (const std::invalid_argument& error) {
    return failure(Code::invalid_argument, "%s", error.what() + kRefused.size());
  } catch (const std::exception& error) {
    return failure(Code::device_error, "%s", error.what());
  }
}

// `check` refuses a bad call, and returns the bytes of workspace that a good one needs.
template <class Check>
Support answer_query(Check check) {
  Support support;
  support.status = answer([&] { support.workspace_bytes = check(); });
  return support;
}

inline void require_workspace(const Context& context, std::size_t bytes) {
  if (bytes == 0) return;
  require(context.workspace != nullptr && context.workspace_bytes >= bytes,
          "workspace has %zu bytes, but this call needs %zu", context.workspace_bytes, bytes);
  require(reinterpret_cast<std::uintptr_t>(context.workspace) % 16 == 0, "workspace must be aligned to 16 bytes");
}

}  // namespace epifuse
