#include "torch/trials.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <sstream>

#include "core/cache.hpp"
#include "core/launches.hpp"
#include "driver/driver.hpp"
#include "torch/eager.hpp"

namespace epifuse::binding {
namespace {

using Key = std::array<std::int64_t, 10>;

std::mutex mutex;  // never held across a trial
std::string conditions;
std::map<Key, int> verdicts, choices;
std::atomic<bool> has_verified_software = false;
std::atomic<int> pretended = 0;

template <class Find>
std::optional<int> remembered(std::map<Key, int>& memory, const Key& key, Find find) {
  constexpr std::size_t kMost = std::size_t{1} << 16;
  std::unique_lock lock(mutex);
  if (const auto found = memory.find(key); found != memory.end()) return found->second;
  const std::string name = conditions;
  lock.unlock();
  const std::optional<int> answer = find(name);
  lock.lock();
  if (memory.size() >= kMost) memory.clear();
  if (answer && name == conditions) memory[key] = *answer;
  return answer;
}

// Its kernels are not counted as the call's. A graph capture leaves the question open. A trial that fails, as for want
// of memory, gives `otherwise`, and is not made again at every call.
template <class Body>
std::optional<int> as_trial(const Call& call, int otherwise, Body body) {
  if (cuda::is_capturing(call.context())) return {};
  int answer = 0;
  const bool was_in_trial = std::exchange(is_in_trial, true);
  try {
    answer = body();
  } catch (const std::exception&) {
    answer = otherwise;
  }
  is_in_trial = was_in_trial;
  return answer;
}

int race(const Call& call, const std::vector<int>& candidates, const Attempt& attempt) {
  constexpr int kRounds = 4;  // the first loads the kernels
  constexpr float kHopeless = 1.5F;
  std::vector<float> times(candidates.size(), INFINITY);
  for (int round = 0; round < kRounds; ++round) {
    const float best = std::ranges::min(times);
    for (std::size_t at = 0; at < candidates.size(); ++at) {
      if (round >= 2 && times[at] > kHopeless * best) continue;
      times[at] = std::min(times[at], cuda::milliseconds_of([&] { attempt(candidates[at]); }, call.context()));
    }
  }
  return candidates[std::ranges::min_element(times) - times.begin()];
}

std::string name_of_gpu(int device) {
  std::array<char, 256> name{};
  cuda::driver().call("cuDeviceGetName", name.data(), static_cast<int>(name.size() - 1), device);
  return name.data();
}

}  // namespace

void set_conditions(const std::string& name, bool are_verified) {
  const std::scoped_lock lock(mutex);
  conditions = name;
  has_verified_software = are_verified;
  verdicts.clear();
  choices.clear();
}

void pretend_capability(int capability) { pretended = capability; }

Gpu gpu_for_routes(const Call& call) {
  const Gpu gpu = gpu_of(call.context());
  return pretended != 0 && gpu.capability != 0 ? Gpu{pretended, gpu.processors} : gpu;
}

bool is_verified(const Gpu& gpu) { return has_verified_software && gemm::is_measured(gpu); }

bool has_matched(const Call& call, gemm::Loop loop, const Product& product) {
  const auto& [x, weight, has_bias, by_rows] = product;
  const Key key{call.context().device,
                static_cast<int>(x.dtype),
                static_cast<int>(loop),
                x.shape[0],
                x.shape[1],
                weight.shape[by_rows ? 1 : 0],
                x.strides[0],
                weight.strides[0],
                has_bias ? 1 : 0,
                by_rows ? 1 : 0};
  const auto compare = [&] {
    const std::vector<std::int64_t> question(key.begin(), key.end());
    return eager::dispatch<bool>("epifuse_native::matches_cublas", "", question) ? 1 : 0;
  };
  return remembered(verdicts, key, [&](const std::string&) { return as_trial(call, 0, compare); }) == 1;
}

int fastest(const Call& call, gemm::Loop loop, const gemm::Shape& shape, std::int64_t job,
            const std::function<std::vector<int>()>& tilings, const Attempt& attempt) {
  const int device = call.context().device;
  const Key key{device,
                pretended,
                static_cast<int>(loop),
                job,
                static_cast<int>(shape.mode),
                shape.layers,
                shape.n,
                shape.k,
                static_cast<int>(std::bit_width(static_cast<std::uint64_t>(shape.m - 1)))};
  const auto find = [&](const std::string& name) -> std::optional<int> {
    std::ostringstream question;
    question << "the fastest tiling on " << name_of_gpu(device) << ", " << name << ':';
    for (const std::int64_t part : std::span(key).subspan(1)) question << ' ' << part;
    const std::string text = question.str() + " is ";
    std::vector<int> candidates = tilings();
    candidates.insert(candidates.begin(), kWithCublas);
    const std::optional<std::string> cached = read_cached(text);
    for (const int candidate : candidates) {
      if (cached == std::to_string(candidate)) return candidate;
    }
    return as_trial(call, kWithCublas, [&] {
      const int winner = race(call, candidates, attempt);
      write_cached(text, std::to_string(winner));
      return winner;
    });
  };
  return remembered(choices, key, find).value_or(kWithCublas);
}

}  // namespace epifuse::binding
