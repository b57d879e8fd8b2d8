// Finds a call's recording and plays it. python/epifuse/_replay makes the recordings, and owns their memory.
#include <map>
#include <mutex>
#include <utility>

#include "runtime/repeats.hpp"
#include "torch/recording.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

using Ints = std::vector<std::int64_t>;
using runtime::Signature;

constexpr std::int64_t kAlignment = 256;                         // the most that cuBLAS or cuDNN chooses a kernel by
constexpr std::int64_t kMostLooseElements = 4096;                // since they may have to be copied byte by byte
constexpr std::int64_t kMostFreeCopies = std::int64_t{1} << 24;  // bytes

// The recordings of one of the user's streams.
struct Lane {
  std::mutex mutex;  // held while a replay is queued, and never across a call of PyTorch
  runtime::Repeats<Recording> repeats;
  std::int64_t era = 0;  // goes up when its recordings are dropped, after which their memory may be gone
  std::array<void*, 2> capture_streams{};  // ours, and one for a capture of PyTorch's beside it
  void* last_replay = nullptr;             // an event
  std::array<void*, 3> marks{};            // events at the latest calls whose replay copies much, the oldest first
};

struct Lanes {
  std::mutex mutex;
  std::map<std::pair<int, void*>, Lane> by_stream;
};

// It is never destroyed, since the driver may have gone by then.
Lanes& lanes() {
  static auto* const all = new Lanes;
  return *all;
}

Lane& lane_of(const Context& context) {
  const std::scoped_lock lock(lanes().mutex);
  return lanes().by_stream[{context.device, context.stream}];
}

runtime::Allowance allowance;

// This thread's try at a recording.
struct Draft {
  Context context;
  Signature signature;
  std::int64_t era = 0;
  std::optional<cuda::Graph> graph;
  std::shared_ptr<Recording> recording;
};

thread_local std::optional<Draft> draft;
thread_local Tally captured_launches;

Signature signature_of(std::int64_t section, const Tensors& inputs, std::int64_t loose, std::int64_t copied,
                       const Ints& numbers) {
  constexpr std::uint64_t kMixer = 0x9e3779b97f4a7c15;
  Signature call{static_cast<std::uint64_t>(section)};
  call.facts.reserve(1 + numbers.size() + 12 * inputs.size());
  call.facts.push_back(section);
  call.facts.insert(call.facts.end(), numbers.begin(), numbers.end());
  for (std::int64_t at = 0; at < std::ssize(inputs); ++at) {
    const auto address = reinterpret_cast<std::intptr_t>(start_of(inputs[at]));
    const bool may_lie_anywhere = at < loose && inputs[at].numel() <= kMostLooseElements;
    call.facts.push_back(may_lie_anywhere ? 0 : at < copied ? address % kAlignment : address);
    if (at >= copied) call.owner = call.owner * kMixer + address;
    append_layout(call.facts, inputs[at]);
  }
  return call;
}

// A block that finds work still queued may itself leave the GPU waiting, as the next few then find.
bool has_gpu_waited_lately(const Context& context) {
  constexpr int kLately = 4;
  thread_local int busy_looks = kLately;
  busy_looks = cuda::is_idle(context) ? 0 : std::min(busy_looks + 1, kLately);
  return busy_looks < kLately;
}

// A replay's copies pay only while the GPU keeps up. Plain runs slow the host down, until it does again.
bool is_too_far_behind(Lane& lane, const Recording& recording, const Context& context) {
  if (recording.copied_bytes() < kMostFreeCopies) return false;
  std::ranges::rotate(lane.marks, lane.marks.begin() + 1);
  void*& oldest = lane.marks.back();
  if (oldest == nullptr) oldest = cuda::new_event(context);
  const bool is_behind = !cuda::has_passed(oldest);
  cuda::record_event(oldest, context);
  return is_behind;
}

// Nothing, if the recording has been dropped since `era`.
Tensors play_in(Lane& lane, std::int64_t era, Recording& recording, const Tensors& inputs, const Context& context) {
  Tensors buffers = recording.allocate_buffers(context.device);
  {
    const std::scoped_lock lock(lane.mutex);
    if (lane.era != era) return {};
    recording.play(inputs, buffers, context);
    cuda::record_event(lane.last_replay, context);
  }
  return recording.results_in(std::move(buffers));
}

// The results, or nothing if the caller must run the section itself. That also meets whatever went wrong here.
Tensors replay(std::int64_t section, const Tensors& inputs, std::int64_t loose, std::int64_t copied,
               const Ints& numbers) try {
  draft.reset();
  const Call call(inputs.back());
  const Context& context = call.context();
  if (context.device == kCpu || cuda::is_capturing(context)) return {};
  Signature signature = signature_of(section, inputs, loose, copied, numbers);
  Lane& lane = lane_of(context);
  std::unique_lock lock(lane.mutex);
  const std::int64_t era = lane.era;
  const auto recording = lane.repeats.find(signature);
  if (!recording) {
    allowance.earn_by_call();
    if (lane.repeats.is_due(signature, [&] { return has_gpu_waited_lately(context) && allowance.pay(); }))
      draft = Draft{context, std::move(signature), era};
    return {};
  }
  if (is_too_far_behind(lane, *recording, context)) return {};
  lock.unlock();
  Tensors results = play_in(lane, era, *recording, inputs, context);
  if (!results.empty()) recording->count_launches();
  allowance.earn_by_replay();
  return results;
} catch (const std::exception&) {
  return {};
}

Draft& current_draft() {
  if (!draft) refuse(Code::invalid_argument, "no recording is due");
  return *draft;
}

void describe_draft(const Tensors& inputs, std::int64_t copied, const Tensors& results) {
  Draft& made = current_draft();
  if (!made.graph) refuse(Code::invalid_argument, "nothing has been captured");
  made.recording = std::make_shared<Recording>(*std::move(made.graph), captured_launches, inputs, copied, results);
}

Tensors play_draft(const Tensors& inputs) {
  const Draft& made = current_draft();
  return play_in(lane_of(made.context), made.era, *made.recording, inputs, made.context);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(epifuse_replay, CompositeImplicitAutograd, library) {
  library.impl("replay", boxed<replay>);
  library.impl("describe_draft", boxed<describe_draft>);
  library.impl("play_draft", boxed<play_draft>);
}

bool is_recording_due() { return draft.has_value(); }

// The functions below are for that recording.
EPIFUSE_EXPORT bool epifuse_has_draft() { return is_recording_due(); }

// PyTorch hands its own streams out again and again, so another thread might be using one.
EPIFUSE_EXPORT const char* epifuse_capture_stream(bool for_pytorch, void** stream) {
  return problem_of([&] {
    const Context& context = current_draft().context;
    Lane& lane = lane_of(context);
    const std::scoped_lock lock(lane.mutex);
    if (lane.last_replay == nullptr) lane.last_replay = cuda::new_event(context);
    void*& own = lane.capture_streams[for_pytorch ? 1 : 0];
    if (own == nullptr) own = cuda::new_stream(context);
    *stream = own;
  });
}

EPIFUSE_EXPORT const char* epifuse_begin_capture(void* stream) {
  return problem_of([&] {
    cuda::begin_capture(stream);
    recorded_launches = &(captured_launches = {});
  });
}

EPIFUSE_EXPORT const char* epifuse_end_capture(void* stream) {
  recorded_launches = nullptr;
  return problem_of([&] {
    cuda::Graph graph(stream);
    current_draft().graph = std::move(graph);
  });
}

EPIFUSE_EXPORT void epifuse_close_draft(bool keeps) {
  const std::optional<Draft> made = std::exchange(draft, {});
  if (!made || !keeps) return;
  Lane& lane = lane_of(made->context);
  const std::scoped_lock lock(lane.mutex);
  if (lane.era == made->era) lane.repeats.keep(made->signature, made->recording);
}

// Once it returns, no recording is running or will run again.
EPIFUSE_EXPORT void epifuse_drop_recordings() {
  std::vector<void*> last_replays;
  {
    const std::scoped_lock all(lanes().mutex);
    for (auto& [stream, lane] : lanes().by_stream) {
      const std::scoped_lock lock(lane.mutex);
      lane.repeats.clear();
      ++lane.era;
      if (lane.last_replay != nullptr) last_replays.push_back(lane.last_replay);
    }
  }
  std::ranges::for_each(last_replays, cuda::wait_for_event);
}

EPIFUSE_EXPORT std::int64_t epifuse_replays() { return replays; }

}  // namespace epifuse::binding
