#include "torch/runner.hpp"

#include <algorithm>
#include <future>
#include <numeric>

#include "codegen/nvrtc.hpp"
#include "core/launches.hpp"
#include "driver/driver.hpp"
#include "torch/eager.hpp"
#include "torch/recording.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

using program::Layout;
using program::Type;

constexpr std::size_t kMostPlans = 256;     // filled in, for a stage. A growing cache brings a new length at every step
constexpr std::size_t kMostAnswers = 4096;  // for a program
// A trial costs what about ten calls gain by it. So once shapes vary, each must first come often, or be recorded.
constexpr std::int64_t kFewShapes = 4, kCallsForATrial = 8;
constexpr std::string_view kLater = "later";  // from python/epifuse/_program/proof.py: no verdict can be had now

// In the order of Type.
const auto& shim_dtypes() {
  static const std::array codes = {aoti_torch_dtype_float32(),       aoti_torch_dtype_float16(),
                                   aoti_torch_dtype_bfloat16(),      aoti_torch_dtype_float64(),
                                   aoti_torch_dtype_int32(),         aoti_torch_dtype_int64(),
                                   aoti_torch_dtype_uint8(),         aoti_torch_dtype_bool(),
                                   aoti_torch_dtype_float8_e4m3fn(), aoti_torch_dtype_float8_e5m2()};
  return codes;
}

Type type_of(const Tensor& tensor) {
  return static_cast<Type>(std::ranges::find(shim_dtypes(), dtype_code_of(tensor)) - shim_dtypes().begin());
}

std::int64_t alignment_of(const Tensor& tensor) {
  return std::gcd(reinterpret_cast<std::intptr_t>(start_of(tensor)), program::kAlignment);
}

bool has_elements(const Tensor& tensor) { return tensor.is_cuda() || tensor.is_cpu(); }

runtime::Facts facts_of(const Tensors& inputs) {
  runtime::Facts facts;
  facts.numbers.reserve(16 * inputs.size());
  for (const Tensor& each : inputs)
    facts.add_operand(type_of(each), device_of(each), alignment_of(each), each.sizes(), each.strides());
  return facts;
}

// The interpreter reads a plan's own numbers. So tests, which alone run on the CPU, also check every formula.
runtime::Filled planned_afresh(const runtime::Filled& filled, runtime::Filled fresh) {
  const runtime::Schedule &old = *filled.schedule, &made = *fresh.schedule;
  require(filled.numbers == fresh.numbers && old.sources == made.sources && old.classes == made.classes,
          "a schedule does not give what planning gives");
  return fresh;
}

using Loading = std::vector<std::future<void*>>;

void start_loading(const runtime::Schedule& schedule, int device, Loading& loading) {
  for (const std::string& source : schedule.sources)
    loading.push_back(std::async(std::launch::async, nvrtc::kernel_of, source, device));
}

// Fewer, if any is missing.
Tensors gathered(const std::vector<MaybeTensor>& values, const std::vector<int>& ids) {
  Tensors tensors;
  tensors.reserve(ids.size());
  for (const int id : ids) {
    if (const MaybeTensor& value = values[id]) tensors.push_back(*value);
  }
  return tensors;
}

std::string without_prefix(std::string_view text) {
  return std::string(text.substr(text.starts_with(kRefused) ? kRefused.size() : 0));
}

}  // namespace

void Runner::finish(std::vector<int> outputs) {
  program.finish(std::move(outputs));
  calls_.clear();
  for (const program::Stage& stage : program.stages)
    calls_.push_back(stage.is_call ? call_row(program.nodes[stage.nodes[0]].name) : nullptr);
}

int Runner::device_for(const Tensors& inputs) const { return inputs.empty() ? home : device_of(inputs[0]); }

std::shared_ptr<const Runner::Prepared> Runner::prepare(int stage, const Tensors& inputs, const Sizes& sizes) {
  runtime::Facts facts = facts_of(inputs);
  facts.add_sizes(program, program.stages[stage], sizes);
  const std::scoped_lock lock(mutex_);
  Memory& memory = memories_[stage];
  if (const auto found = memory.prepared.find(facts.numbers); found != memory.prepared.end())
    return memory.latest = found->second;

  auto prepared = std::make_shared<Prepared>();
  try {
    const int device = device_for(inputs);
    for (const Tensor& tensor : inputs) {
      const bool is_layout_alone = program.is_backward && !has_elements(tensor);
      require(is_layout_alone || device_of(tensor) == device, "its inputs are on different devices");
    }
    runtime::Filled& filled = *prepared;
    filled = memory.schedules.fill(program, program.stages[stage], facts);
    if (device == kCpu) filled = planned_afresh(filled, runtime::schedule_for(program, program.stages[stage], facts));
    for (const program::Kernel& kernel : filled.schedule->plan.kernels) {
      for (const program::Buffer& buffer : kernel.buffers)
        require(buffer.id >= std::ssize(inputs) || has_elements(inputs[buffer.id]), "it would read what was not saved");
    }
    const auto key = std::tie(device, filled.schedule->classes, filled.schedule->sources);
    const auto found = memory.verdicts.find(key);
    prepared->verdict =
        found != memory.verdicts.end() ? found->second : memory.verdicts[key] = std::make_shared<Verdict>();
  } catch (const std::exception& error) {
    prepared->refusal = without_prefix(error.what());
  }
  if (memory.prepared.size() >= kMostPlans) memory.prepared.clear();
  return memory.latest = memory.prepared[facts.numbers] = prepared;
}

Tensors Runner::launch(const Prepared& prepared, Tensors buffers) const {
  const program::Plan& plan = prepared.schedule->plan;
  auto take = [next = prepared.numbers.data()](std::size_t count) mutable {
    return std::span(std::exchange(next, next + count), count);
  };
  std::optional<Call> call;
  if (!plan.kernels.empty()) call.emplace(device_for(buffers));
  while (buffers.size() < plan.buffers.size()) {
    const Layout& layout = plan.buffers[buffers.size()];
    const auto shape = take(layout.rank()), strides = take(layout.rank());
    buffers.push_back(allocate(shape, strides, shim_dtypes()[static_cast<int>(layout.type)], call->context().device));
  }
  for (std::size_t at = 0; at < plan.kernels.size(); ++at) {
    const program::Kernel& kernel = plan.kernels[at];
    const auto blocks = static_cast<unsigned>(take(1)[0]);
    const auto wide = take(prepared.schedule->counts[at]);
    std::vector<void*> data, arguments;
    for (const program::Buffer& buffer : kernel.buffers) data.push_back(start_of(buffers[buffer.id]));
    if (const Context& context = call->context(); context.device == kCpu) {
      Sizes spans;
      for (const program::Buffer& buffer : kernel.buffers) spans.push_back(plan.buffers[buffer.id].span());
      evaluate(kernel, data, spans);
    } else {
      std::vector<std::uint32_t> numbers(wide.begin(), wide.end());
      for (void*& pointer : data) arguments.push_back(static_cast<void*>(&pointer));
      arguments.push_back(numbers.data());
      const cuda::Extent threads{static_cast<unsigned>(kernel.lanes), static_cast<unsigned>(kernel.teams)};
      cuda::launch(prepared.verdict->functions[at], {{blocks}, threads}, arguments.data(), context);
    }
    count_launch(program.is_backward ? Kernel::generated_backward : Kernel::generated);
  }
  Tensors results;
  for (const auto& [buffer, view] : plan.results) {
    if (view) {
      const auto shape = take(view->rank()), strides = take(view->rank());
      results.push_back(eager::restrided(buffers[buffer], {shape.data(), shape.size()},
                                         {strides.data(), strides.size()}, take(1)[0]));
    } else {
      results.push_back(buffers[buffer]);
    }
  }
  return results;
}

Tensors Runner::run_unproved(int stage, const Tensors& inputs, const Sizes& sizes) {
  const auto prepared = prepare(stage, inputs, sizes);
  require(prepared->refusal.empty(), "%s", prepared->refusal.c_str());
  Verdict& verdict = *prepared->verdict;
  if (const int device = device_for(inputs); device != kCpu) {
    Loading loading;
    start_loading(*prepared->schedule, device, loading);
    std::vector<void*> functions(loading.size());
    std::ranges::transform(loading, functions.begin(), &std::future<void*>::get);
    const std::scoped_lock lock(mutex_);
    if (verdict.functions.empty()) verdict.functions = std::move(functions);
  }
  return launch(*prepared, inputs);
}

std::string Runner::prove(int stage, const Tensors& inputs, const Sizes& sizes) {
  return eager::call_python<std::string>("epifuse_program::prove", reinterpret_cast<std::int64_t>(this),
                                         std::int64_t{stage}, inputs, sizes);
}

bool Runner::is_approved(int stage, const Tensors& inputs, const Sizes& sizes) {
  std::pair question(calls_[stage], facts_of(inputs).numbers);
  for (const program::Size& option : program.nodes[program.stages[stage].nodes[0]].sizes)
    question.second.push_back(option.in(sizes));
  question.second.push_back(sizes.back());  // Python's digest of the settings that choose kernels
  std::unique_lock lock(mutex_);
  if (answers_.size() >= kMostAnswers) answers_.clear();
  Answer& answer = answers_[question];
  if (answer.is_approved) return *answer.is_approved;
  std::int64_t& shapes = memories_[stage].shapes;
  if (++answer.calls == 1) ++shapes;
  const bool may_repay = shapes <= kFewShapes || answer.calls >= kCallsForATrial || is_recording_due();
  if (question.first->approval == Approval::by_trial && !may_repay) return false;
  lock.unlock();
  const std::string failure = prove(stage, inputs, sizes);
  if (failure == kLater) return false;
  lock.lock();
  answers_[question].is_approved = failure.empty();
  return failure.empty();
}

std::string Runner::obstacle(const Prepared& prepared, int stage, const Tensors& inputs, const Sizes& sizes) {
  if (!prepared.refusal.empty()) return prepared.refusal;
  Verdict& verdict = *prepared.verdict;
  if (verdict.is_proved) return {};
  if (const std::scoped_lock lock(mutex_); !verdict.failure.empty()) return verdict.failure;
  std::string failure = prove(stage, inputs, sizes);
  if (failure == kLater) return "its kernels could not be proved just then";
  const std::scoped_lock lock(mutex_);
  verdict.is_proved = failure.empty();
  return verdict.failure = std::move(failure);
}

Tensors Runner::run_stage(int stage, Tensors inputs, const Sizes& sizes, std::int64_t route) {
  std::string reason;
  try {
    if (const program::Stage& steps = program.stages[stage]; steps.is_call) {
      const CallRow* row = calls_[stage];
      if (row && (row->approval == Approval::none || is_approved(stage, inputs, sizes))) {
        Arguments arguments(program.nodes[steps.nodes[0]], inputs, sizes, route);
        if (Tensors results = row->run(arguments); !results.empty() || !has_definition) return results;
      }
    } else {
      const auto prepared = prepare(stage, inputs, sizes);
      reason = obstacle(*prepared, stage, inputs, sizes);
      if (reason.empty()) return launch(*prepared, inputs);
    }
  } catch (const std::exception& error) {
    const bool has_freed_input = !inputs.empty() && inputs[0].get() == nullptr;
    if (has_freed_input || !has_definition) throw;
    // If the fault is the model's, or memory has run out, Python now meets it too, with PyTorch's own message.
    reason = without_prefix(error.what());
  }
  return in_python(stage, inputs, sizes, reason);
}

Tensors Runner::in_python(int stage, const Tensors& inputs, const Sizes& sizes, const std::string& reason) {
  return eager::call_python<Tensors>("epifuse_program::in_python", reinterpret_cast<std::int64_t>(this),
                                     std::int64_t{stage}, inputs, sizes, reason);
}

// It passes over the stages that read one which gave nothing, and stops if `run` gives null.
template <class Run>
std::vector<MaybeTensor> Runner::for_each_stage(Tensors inputs, Run run) const {
  require(inputs.size() == program.inputs.size(), "the program takes %zu inputs", program.inputs.size());
  std::vector<MaybeTensor> values(program.nodes.size());
  for (std::size_t at = 0; at < inputs.size(); ++at) values[program.inputs[at]] = std::move(inputs[at]);
  for (int at = 0; at < std::ssize(program.stages); ++at) {
    const program::Stage& stage = program.stages[at];
    Tensors given = gathered(values, stage.inputs);
    for (const int id : stage.spent) values[id].reset();
    std::optional<Tensors> results = given.size() == stage.inputs.size() ? run(at, std::move(given)) : Tensors();
    if (!results) return std::vector<MaybeTensor>(values.size());
    for (std::size_t place = 0; place < results->size(); ++place)
      values[stage.outputs.at(place)] = std::move((*results)[place]);
    for (const int id : stage.spent) values[id].reset();  // results that nothing reads
  }
  return values;
}

Tensors Runner::run(Tensors inputs, const Sizes& sizes, std::int64_t route) {
  const auto run_or_stop = [&](int at, Tensors given) -> std::optional<Tensors> {
    Tensors results = run_stage(at, std::move(given), sizes, route);
    if (results.size() != program.stages[at].outputs.size()) return {};
    return results;
  };
  return gathered(for_each_stage(std::move(inputs), run_or_stop), program.outputs);
}

void Runner::compile_side_by_side(const Tensors& inputs, const Sizes& sizes, std::int64_t route) {
  auto left = std::ranges::count(program.stages, false, &program::Stage::is_call);
  if (left < 2) return;
  Loading loading;  // which waits for them as it ends. The proofs meet any failure again
  for_each_stage(inputs, [&](int at, Tensors given) -> std::optional<Tensors> {
    // A call that only Python knows may draw at random, or do anything else.
    if (program.stages[at].is_call) return calls_[at] ? run_stage(at, std::move(given), sizes, route) : Tensors();
    if (const auto prepared = prepare(at, given, sizes); prepared->refusal.empty())
      start_loading(*prepared->schedule, device_for(given), loading);
    if (--left == 0) return {};
    return in_python(at, given, sizes, {});
  });
}

std::string Runner::describe(bool with_source) {
  const std::scoped_lock lock(mutex_);
  std::string text, sources;
  for (int at = 0; at < std::ssize(program.stages); ++at) {
    if (!program.stages[at].is_call) {
      const auto latest = memories_[at].latest;
      std::string how = !latest ? "not run yet" : latest->verdict ? latest->verdict->failure : latest->refusal;
      if (how.empty()) {
        for (const program::Kernel& kernel : latest->schedule->plan.kernels)
          how += (how.empty() ? "generated: " : ", ") + std::string(kernel.kind);
        for (const std::string& source : latest->schedule->sources)
          sources += "\n// stage " + std::to_string(at) + ": " + program::name_in(source) + "\n" + source;
      } else if (latest) {
        how.insert(0, "left to PyTorch: ");
      }
      text += "stage " + std::to_string(at) + ", " + (how.empty() ? "views" : how) + "\n";
    }
    text += program::describe(program, program.stages[at]);
  }
  return with_source ? text + sources : text;
}

int Runner::compile_for(int capability) {
  const std::scoped_lock lock(mutex_);
  int count = 0;
  for (const auto& [stage, memory] : memories_) {
    if (!memory.latest || !memory.latest->verdict) continue;
    for (const std::string& source : memory.latest->schedule->sources)
      count += nvrtc::binary_of(source, capability).empty() ? 0 : 1;
  }
  return count;
}

}  // namespace epifuse::binding
