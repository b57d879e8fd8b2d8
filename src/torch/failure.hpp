// An operator's failure reaches Python as a value. On Windows PyTorch and this library have different compilers, and an
// exception that passed from one to the other would end the process.
#pragma once

#include <torch/csrc/stable/library.h>

#include <exception>
#include <optional>

namespace epifuse::binding {

// python/epifuse/_ops/failures.py takes it from here, and raises it.
void leave_failure(const char* text) noexcept;

// A signal stopped a call of Python before that could catch anything. It is no std::exception, so that nothing on the
// way takes it for a failure to go round.
struct Interrupted {};

// While one lasts, PyTorch does not log a failure inside its C interface with all its stack: Python reports that. The
// log's level is the whole process's, so this does nothing unless Python has said that there is no other thread.
class QuietLog {
 public:
  QuietLog() noexcept;
  ~QuietLog();
  QuietLog(const QuietLog&) = delete;
  QuietLog& operator=(const QuietLog&) = delete;

 private:
  std::optional<int> level_before_;
};

// Fills the stack with what a failed call returns.
template <class Result, class... Arguments>
void put_nothing(Result (* /*function*/)(Arguments...), [[maybe_unused]] StableIValue* stack) {
  if constexpr (requires { std::tuple_size<Result>::value; }) {
    torch::stable::detail::box_from_tuple(stack, Result());
  } else if constexpr (!std::is_void_v<Result>) {
    stack[0] = torch::stable::detail::from(Result());
  }
}

template <auto kFunction>
void boxed(StableIValue* stack, std::uint64_t arguments, std::uint64_t results) noexcept {
  const QuietLog quiet;
  try {
    TORCH_BOX(kFunction)(stack, arguments, results);
  } catch (const std::exception& error) {
    leave_failure(error.what());
    put_nothing(kFunction, stack);
  } catch (const Interrupted&) {
    leave_failure("interrupted");
    put_nothing(kFunction, stack);
  }
}

}  // namespace epifuse::binding
