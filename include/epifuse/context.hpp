// Where a call runs, and how it answers.
//
// Every operation is a struct of views with two functions. `query` says whether the call is supported and how much
// workspace it needs; `run` queues it. Neither throws, synchronises or allocates device memory, and a call that is
// refused writes nothing.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace epifuse {

// Calls body(begin, end) on ranges that together cover [0, count), and returns when all are done.
using ParallelFor = void (*)(std::int64_t count, const std::function<void(std::int64_t, std::int64_t)>& body);

inline constexpr int kCpu = -1;

struct Context {
  int device = kCpu;                   // kCpu, or the calling thread's current CUDA device
  void* stream = nullptr;              // a cudaStream_t
  ParallelFor parallel_for = nullptr;  // on the CPU; null runs on the calling thread
  void* workspace = nullptr;           // on `device`, aligned to 16 bytes
  std::size_t workspace_bytes = 0;
};

enum class Code : std::uint8_t { ok, invalid_argument, unsupported, device_error };

struct [[nodiscard]] Status {
  Code code = Code::ok;
  std::array<char, 255> text{};

  [[nodiscard]] bool ok() const { return code == Code::ok; }
  [[nodiscard]] const char* message() const { return text.data(); }
};

struct [[nodiscard]] Support {
  Status status;
  std::size_t workspace_bytes = 0;
};

}  // namespace epifuse
