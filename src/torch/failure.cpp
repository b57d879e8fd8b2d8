#include "torch/failure.hpp"

#include <atomic>
#include <utility>

#include "core/errors.hpp"
#include "torch/platform.hpp"

namespace epifuse::binding {
namespace {

thread_local Status left;
std::atomic<int> failures_left = 0;        // by all threads. Python reads it after each call, with no call of its own
std::atomic<bool> is_only_thread = false;  // Python writes it before each call

}  // namespace

void leave_failure(const char* text) noexcept {
  if (left.ok()) ++failures_left;
  left = failure(Code::device_error, "%s", text);
}

QuietLog::QuietLog() noexcept {
  constexpr int kOnlyFatal = 3;
  if (is_only_thread && torch_log_level() != nullptr) level_before_ = std::exchange(*torch_log_level(), kOnlyFatal);
}

QuietLog::~QuietLog() {
  if (level_before_) *torch_log_level() = *level_before_;
}

EPIFUSE_EXPORT const void* epifuse_failures_left() { return &failures_left; }

// This thread's, or null.
EPIFUSE_EXPORT const char* epifuse_take_failure() {
  if (std::exchange(left.code, Code::ok) == Code::ok) return nullptr;
  --failures_left;
  return left.message();
}

EPIFUSE_EXPORT void* epifuse_is_only_thread() { return &is_only_thread; }

}  // namespace epifuse::binding
