// Decides which calls are worth recording, and keeps a bounded number of recordings. It knows nothing of the GPU.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

namespace epifuse::runtime {

// A try at recording takes as long as about ten calls. Tries are paid for from what calls earn, so that shapes which
// come back too seldom to repay one cost a few hundredths of the time at most.
class Allowance {
 public:
  static constexpr int kPrice = 256, kMostTries = 1024;

  void earn_by_call() { earn(1); }
  void earn_by_replay() { earn(kPrice / 16); }

  bool pay() {
    if (left_ < kPrice) return false;
    left_ -= kPrice;
    return true;
  }

 private:
  void earn(int amount) {
    if (left_.load(std::memory_order_relaxed) < kPrice * kMostTries) left_ += amount;
  }

  std::atomic<int> left_ = kPrice * kMostTries;
};

// All that a recording depends on. Calls of one `owner`, which is a block with its weights, compete for its places.
struct Signature {
  std::uint64_t owner = 0;
  std::vector<std::int64_t> facts;
};

template <class Recording>
class Repeats {
 public:
  static constexpr std::size_t kMostRecordings = 8, kMostCandidates = 4, kMostOwners = 4096;
  static constexpr int kMostDoublings = 12;

  std::shared_ptr<Recording> find(const Signature& call) {
    const auto owner = owners_.find(call.owner);
    const auto* entry = owner == owners_.end() ? nullptr : to_front(owner->second.recorded, call);
    return entry == nullptr ? nullptr : entry->recording;
  }

  // Notes a call that has no recording. It is due at its third coming if `may_try()`, and then ever more seldom.
  template <class Test>
  bool is_due(const Signature& call, Test may_try) {
    if (owners_.size() >= kMostOwners)
      std::erase_if(owners_, [](const auto& each) { return each.second.recorded.empty(); });
    if (owners_.size() >= kMostOwners) return false;
    auto& candidates = owners_[call.owner].candidates;
    Candidate* candidate = to_front(candidates, call);
    if (candidate == nullptr) candidate = &put_first(candidates, {call.facts}, kMostCandidates);
    if (++candidate->calls < candidate->due_at || !may_try()) return false;
    candidate->due_at = candidate->calls + (1 << std::min(candidate->tries++, kMostDoublings));
    return true;
  }

  void keep(const Signature& call, std::shared_ptr<Recording> recording) {
    Owner& owner = owners_[call.owner];
    std::erase_if(owner.candidates, [&](const Candidate& each) { return each.facts == call.facts; });
    put_first(owner.recorded, {call.facts, std::move(recording)}, kMostRecordings);
  }

  void clear() { owners_.clear(); }

 private:
  struct Candidate {
    std::vector<std::int64_t> facts;
    std::int64_t calls = 0, due_at = 3;
    int tries = 0;
  };

  struct Recorded {
    std::vector<std::int64_t> facts;
    std::shared_ptr<Recording> recording;
  };

  // Each list has the latest first.
  struct Owner {
    std::vector<Candidate> candidates;
    std::vector<Recorded> recorded;
  };

  template <class Entry>
  static Entry* to_front(std::vector<Entry>& entries, const Signature& call) {
    const auto found = std::ranges::find(entries, call.facts, &Entry::facts);
    if (found == entries.end()) return nullptr;
    std::rotate(entries.begin(), found, found + 1);
    return entries.data();
  }

  template <class Entry>
  static Entry& put_first(std::vector<Entry>& entries, Entry entry, std::size_t most) {
    if (entries.size() >= most) entries.pop_back();
    return *entries.insert(entries.begin(), std::move(entry));
  }

  std::unordered_map<std::uint64_t, Owner> owners_;
};

}  // namespace epifuse::runtime
