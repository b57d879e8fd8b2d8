// Runs a program's stages. A stage that it cannot run, for whatever reason, it hands back to Python.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "runtime/schedule.hpp"
#include "torch/calls.hpp"

namespace epifuse::binding {

using program::Sizes;

class Runner {
 public:
  // Python knows one by its address.
  static Runner& at(std::int64_t address) { return *reinterpret_cast<Runner*>(address); }  // NOLINT(*-int-to-ptr)

  // Once the program has all its nodes.
  void finish(std::vector<int> outputs);

  // It lets go of each input after its last reader. Nothing comes back if a stage that Python ran has raised.
  Tensors run(Tensors inputs, const Sizes& sizes, std::int64_t route);

  // Before a first run, which would compile stage by stage. PyTorch runs them here, to show the next ones' layouts.
  void compile_side_by_side(const Tensors& inputs, const Sizes& sizes, std::int64_t route);

  // For the proof: runs a stage's kernels, proved or not.
  Tensors run_unproved(int stage, const Tensors& inputs, const Sizes& sizes);

  // The stages, each with the kernels of its latest plan, and if asked their source.
  std::string describe(bool with_source);

  // Compiles the latest plans' kernels for a GPU that need not be there, and returns how many there are.
  int compile_for(int capability);

  program::Program program;
  int home = kCpu;             // the device of a stage that has no input
  bool has_definition = true;  // in Python, for each stage. If not, a failure is the caller's to meet

 private:
  // Kernels with the same source have one verdict, whatever lengths they run on, unless those may change eager's sums.
  struct Verdict {
    std::vector<void*> functions;
    std::atomic<bool> is_proved = false;
    std::string failure;
  };

  // A stage's schedule, filled in for one layout of its inputs.
  struct Prepared : runtime::Filled {
    std::string refusal;
    std::shared_ptr<Verdict> verdict;
  };

  struct Memory {
    runtime::Schedules schedules;
    std::map<Sizes, std::shared_ptr<const Prepared>> prepared;
    std::map<std::tuple<int, Sizes, std::vector<std::string>>, std::shared_ptr<Verdict>, std::less<>> verdicts;
    std::shared_ptr<const Prepared> latest;
    std::int64_t shapes = 0;  // for which it was the first to want an approval
  };

  struct Answer {
    std::optional<bool> is_approved;
    std::int64_t calls = 0;  // that have waited for it
  };

  [[nodiscard]] int device_for(const Tensors& inputs) const;
  std::shared_ptr<const Prepared> prepare(int stage, const Tensors& inputs, const Sizes& sizes);
  std::string obstacle(const Prepared& prepared, int stage, const Tensors& inputs, const Sizes& sizes);
  std::string prove(int stage, const Tensors& inputs, const Sizes& sizes);
  bool is_approved(int stage, const Tensors& inputs, const Sizes& sizes);
  Tensors launch(const Prepared& prepared, Tensors buffers) const;
  Tensors in_python(int stage, const Tensors& inputs, const Sizes& sizes, const std::string& reason);
  template <class Run>
  std::vector<MaybeTensor> for_each_stage(Tensors inputs, Run run) const;
  Tensors run_stage(int stage, Tensors inputs, const Sizes& sizes, std::int64_t route);

  std::vector<const CallRow*> calls_;  // for each stage
  std::mutex mutex_;                   // never held across a call of Python
  std::map<int, Memory> memories_;
  std::map<std::pair<const CallRow*, Sizes>, Answer> answers_;  // which like layers share
};

}  // namespace epifuse::binding
