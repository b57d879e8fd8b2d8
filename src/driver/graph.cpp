#include "driver/graph.hpp"

namespace epifuse::cuda {
namespace {

// It is destroyed whenever Python drops a model, which may be inside someone's capture.
std::shared_ptr<void> owned(void* handle, const char* destructor) {
  return {handle, [destroy = driver().function<void*>(destructor)](void* done) {
            const BesideCaptures beside;
            destroy(done);
          }};
}

// Null if the driver lacks it, for calls that must not throw.
template <class Argument>
auto function_or_null(const char* name) noexcept -> int (*)(Argument) {
  try {
    return driver().function<Argument>(name);
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

void BesideCaptures::exchange() noexcept {
  static const auto swap = function_or_null<int*>("cuThreadExchangeStreamCaptureMode");
  if (swap != nullptr) swap(&mode_);
}

void* new_stream(const Context& context) {
  constexpr unsigned kNonBlocking = 1;
  void* stream = nullptr;
  enter(context);
  check(driver().call("cuStreamCreate", &stream, kNonBlocking), "making a stream");
  return stream;
}

void* new_event(const Context& context) {
  constexpr unsigned kNoTiming = 2;
  void* event = nullptr;
  enter(context);
  check(driver().call("cuEventCreate", &event, kNoTiming), "making an event");
  return event;
}

void record_event(void* event, const Context& context) {
  static const auto record = driver().function<void*, void*>("cuEventRecord");
  check(record(event, context.stream), "recording an event");
}

void wait_for_event(void* event) noexcept {
  static const auto wait = function_or_null<void*>("cuEventSynchronize");
  const BesideCaptures beside;
  if (wait != nullptr) wait(event);
}

bool has_passed(void* event) {
  static const auto query = driver().function<void*>("cuEventQuery");
  const BesideCaptures beside;
  return query(event) == 0;
}

bool is_idle(const Context& context) {
  static const auto query = driver().function<void*>("cuStreamQuery");
  const BesideCaptures beside;
  return query(context.stream) == 0;
}

void begin_capture(void* stream) {
  constexpr int kRelaxed = 2;
  check(driver().call("cuStreamBeginCapture_v2", stream, kRelaxed), "beginning a recording");
}

Graph::Graph(void* stream) {
  void* graph = nullptr;
  check(driver().call("cuStreamEndCapture", stream, &graph), "ending a recording");
  captured_ = owned(graph, "cuGraphDestroy");
}

std::size_t Graph::nodes() const {
  std::size_t count = 0;
  check(driver().call("cuGraphGetNodes", captured_.get(), nullptr, &count), "reading a recording");
  return count;
}

void Graph::launch(const Context& context) {
  static const auto start = driver().function<void*, void*>("cuGraphLaunch");
  if (!ready_) {
    void* ready = nullptr;
    check(driver().call("cuGraphInstantiateWithFlags", &ready, captured_.get(), 0ULL), "preparing a recording");
    ready_ = owned(ready, "cuGraphExecDestroy");
    captured_.reset();
  }
  check(start(ready_.get(), context.stream), "replaying");
}

}  // namespace epifuse::cuda
