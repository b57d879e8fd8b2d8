#include "torch/failure.hpp"

#include <atomic>
#include <mutex>

#include "core/errors.hpp"
#include "torch/platform.hpp"

namespace epifuse::binding {
namespace {

thread_local Status left;
std::atomic<int> failures_left = 0;  // by all threads. Python reads it after each call, with no call of its own

std::mutex hushing;
int hushes = 0, level_before = 0;
std::atomic<bool> may_hush = true;

}  // namespace

void leave_failure(const char* text) noexcept {
  if (left.ok()) ++failures_left;
  left = failure(Code::device_error, "%s", text);
}

Hush::Hush() noexcept : is_on_(may_hush && torch_log_level() != nullptr) {
  constexpr int kOnlyFatal = 3;
  if (!is_on_) return;
  const std::scoped_lock lock(hushing);
  if (hushes++ == 0) level_before = std::exchange(*torch_log_level(), kOnlyFatal);
}

Hush::~Hush() {
  if (!is_on_) return;
  const std::scoped_lock lock(hushing);
  if (--hushes == 0) *torch_log_level() = level_before;
}

EPIFUSE_EXPORT const void* epifuse_failures_left() { return &failures_left; }

// This thread's, or null.
EPIFUSE_EXPORT const char* epifuse_take_failure() {
  if (std::exchange(left.code, Code::ok) == Code::ok) return nullptr;
  --failures_left;
  return left.message();
}

EPIFUSE_EXPORT void epifuse_keep_torch_logs() { may_hush = false; }

}  // namespace epifuse::binding
