// CUDA graphs, and the streams and events that go with them.
#pragma once

#include <memory>

#include "driver/driver.hpp"

namespace epifuse::cuda {

// While one lasts, this thread's calls do not spoil a capture that someone else has under way.
class BesideCaptures {
 public:
  BesideCaptures() { exchange(); }
  ~BesideCaptures() { exchange(); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  void exchange() noexcept;

  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

// These two last as long as the process. The stream does not wait for the default one.
void* new_stream(const Context& context);
void* new_event(const Context& context);

void record_event(void* event, const Context& context);
void wait_for_event(void* event) noexcept;
bool has_passed(void* event);
bool is_idle(const Context& context);

void begin_capture(void* stream);

class Graph {
 public:
  // Ends the stream's capture, whether or not that has gone well.
  explicit Graph(void* stream);

  [[nodiscard]] std::size_t nodes() const;
  void launch(const Context& context);

 private:
  std::shared_ptr<void> captured_, ready_;  // the first launch turns one into the other
};

}  // namespace epifuse::cuda
