#include "torch/runner.hpp"

#include <algorithm>
#include <future>
#include <numeric>

#include "core/launches.hpp"
#include "driver/driver.hpp"
#include "nvrtc/compiler.hpp"
#include "torch/eager.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

using program::Layout;
using program::Type;

constexpr std::size_t kMostPlans = 256;       // of a stage. A growing cache brings a new length at every step
constexpr std::string_view kLater = "later";  // from python/epifuse/_program/proof.py: no verdict can be had now

// In the order of Type.
const auto& shim_dtypes() {
  static const std::array codes = {aoti_torch_dtype_float32(), aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                   aoti_torch_dtype_float64(), aoti_torch_dtype_int32(),   aoti_torch_dtype_int64(),
                                   aoti_torch_dtype_uint8(),   aoti_torch_dtype_bool()};
  return codes;
}

Type type_of(const Tensor& tensor) {
  return static_cast<Type>(std::ranges::find(shim_dtypes(), dtype_code_of(tensor)) - shim_dtypes().begin());
}

std::int64_t alignment_of(const Tensor& tensor) {
  return std::gcd(reinterpret_cast<std::intptr_t>(start_of(tensor)), program::kAlignment);
}

Ints key_of(const Tensors& inputs) {
  Ints key;
  key.reserve(16 * inputs.size());
  for (const Tensor& tensor : inputs) {
    key.push_back(alignment_of(tensor));
    append_layout(key, tensor);
  }
  return key;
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

std::shared_ptr<const Runner::Prepared> Runner::prepare(int stage, const Tensors& inputs, const Ints& sizes) {
  Ints key = key_of(inputs);
  for (const int id : program.stages[stage].nodes) {
    for (const program::Size& size : program.nodes[id].sizes) {
      if (size.is_place) key.push_back(size.in(sizes));
    }
  }
  const std::scoped_lock lock(mutex_);
  Memory& memory = memories_[stage];
  if (const auto found = memory.plans.find(key); found != memory.plans.end()) return memory.latest = found->second;

  auto prepared = std::make_shared<Prepared>();
  try {
    require(!inputs.empty(), "it has no input");
    std::vector<program::Operand> operands;
    for (const Tensor& tensor : inputs) {
      const bool is_layout_alone = program.is_backward && !tensor.is_cuda() && !tensor.is_cpu();
      require(is_layout_alone || device_of(tensor) == device_of(inputs[0]), "its inputs are on different devices");
      const auto shape = tensor.sizes(), strides = tensor.strides();
      operands.push_back(
          {{type_of(tensor), {shape.begin(), shape.end()}, {strides.begin(), strides.end()}}, alignment_of(tensor)});
    }
    const program::Region region(program, program.stages[stage], operands, sizes);
    prepared->plan = program::plan(region);
    std::vector<std::string> sources;
    for (const program::Kernel& kernel : prepared->plan.kernels) {
      program::Source source = source_of(kernel);
      sources.push_back(std::move(source.text));
      prepared->numbers.push_back(std::move(source.numbers));
    }
    auto& verdict = memory.verdicts[{device_of(inputs[0]), region.classes, sources}];
    if (!verdict) (verdict = std::make_shared<Verdict>())->sources = std::move(sources);
    prepared->verdict = verdict;
  } catch (const std::exception& error) {
    prepared->refusal = without_prefix(error.what());
  }
  if (memory.plans.size() >= kMostPlans) memory.plans.clear();
  return memory.latest = memory.plans[key] = prepared;
}

Tensors Runner::launch(const Prepared& prepared, Tensors buffers) const {
  const program::Plan& plan = prepared.plan;
  std::optional<Call> call;
  if (!plan.kernels.empty()) call.emplace(buffers[0]);
  while (buffers.size() < plan.buffers.size()) {
    const Layout& layout = plan.buffers[buffers.size()];
    buffers.push_back(
        allocate(layout.shape, layout.strides, shim_dtypes()[static_cast<int>(layout.type)], call->context().device));
  }
  for (std::size_t at = 0; at < plan.kernels.size(); ++at) {
    const program::Kernel& kernel = plan.kernels[at];
    std::vector<void*> data, arguments;
    for (const program::Buffer& buffer : kernel.buffers) data.push_back(start_of(buffers[buffer.id]));
    if (const Context& context = call->context(); context.device == kCpu) {
      Ints spans;
      for (const program::Buffer& buffer : kernel.buffers) spans.push_back(plan.buffers[buffer.id].span());
      evaluate(kernel, data, spans);
    } else {
      for (void*& pointer : data) arguments.push_back(static_cast<void*>(&pointer));
      arguments.push_back(const_cast<std::uint32_t*>(prepared.numbers[at].data()));
      const cuda::Extent threads{static_cast<unsigned>(kernel.lanes), static_cast<unsigned>(kernel.teams)};
      cuda::launch(prepared.verdict->functions[at], {{static_cast<unsigned>(kernel.blocks)}, threads}, arguments.data(),
                   context);
    }
    count_launch(program.is_backward ? Kernel::generated_backward : Kernel::generated);
  }
  Tensors results;
  for (const auto& [buffer, view] : plan.results) {
    results.push_back(view ? eager::restrided(buffers[buffer], view->shape, view->strides, view->offset)
                           : buffers[buffer]);
  }
  return results;
}

Tensors Runner::run_unproved(int stage, const Tensors& inputs, const Ints& sizes) {
  const auto prepared = prepare(stage, inputs, sizes);
  require(prepared->refusal.empty(), "%s", prepared->refusal.c_str());
  Verdict& verdict = *prepared->verdict;
  if (const int device = device_of(inputs[0]); device != kCpu) {
    std::vector<std::future<void*>> loading;
    loading.reserve(verdict.sources.size());
    for (const std::string& source : verdict.sources)
      loading.push_back(std::async(std::launch::async, nvrtc::kernel_of, source, device));
    std::vector<void*> functions(loading.size());
    std::ranges::transform(loading, functions.begin(), &std::future<void*>::get);
    const std::scoped_lock lock(mutex_);
    if (verdict.functions.empty()) verdict.functions = std::move(functions);
  }
  return launch(*prepared, inputs);
}

std::string Runner::prove(int stage, const Tensors& inputs, const Ints& sizes) {
  return eager::call_python<std::string>("epifuse_program::prove", reinterpret_cast<std::int64_t>(this),
                                         std::int64_t{stage}, inputs, sizes);
}

bool Runner::is_approved(int stage, const Tensors& inputs, const Ints& sizes) {
  Ints key = key_of(inputs);
  key.push_back(sizes.back());  // Python's digest of cuDNN's settings
  std::unique_lock lock(mutex_);
  auto& approvals = memories_[stage].approvals;
  if (const auto found = approvals.find(key); found != approvals.end()) return found->second;
  lock.unlock();
  const std::string failure = prove(stage, inputs, sizes);
  lock.lock();
  if (approvals.size() >= kMostPlans) approvals.clear();
  return failure != kLater && (approvals[key] = failure.empty());
}

std::string Runner::obstacle(const Prepared& prepared, int stage, const Tensors& inputs, const Ints& sizes) {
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

Tensors Runner::run_stage(int stage, Tensors inputs, const Ints& sizes, std::int64_t route) {
  std::string reason;
  try {
    if (const program::Stage& steps = program.stages[stage]; steps.is_call) {
      if (const CallRow* row = calls_[stage]; row && (!row->needs_approval || is_approved(stage, inputs, sizes))) {
        Arguments arguments(program.nodes[steps.nodes[0]], inputs, sizes, route);
        if (Tensors results = row->run(arguments); !results.empty()) return results;
      }
    } else {
      const auto prepared = prepare(stage, inputs, sizes);
      reason = obstacle(*prepared, stage, inputs, sizes);
      if (reason.empty()) return launch(*prepared, inputs);
    }
  } catch (const std::exception& error) {
    if (!inputs.empty() && inputs[0].get() == nullptr) throw;  // the call has freed it
    // If the fault is the model's, or memory has run out, Python now meets it too, with PyTorch's own message.
    reason = without_prefix(error.what());
  }
  return eager::call_python<Tensors>("epifuse_program::in_python", reinterpret_cast<std::int64_t>(this),
                                     std::int64_t{stage}, inputs, sizes, reason);
}

Tensors Runner::run(const Tensors& inputs, const Ints& sizes, std::int64_t route) {
  require(inputs.size() == program.inputs.size(), "the program takes %zu inputs", program.inputs.size());
  std::vector<MaybeTensor> values(program.nodes.size());
  const auto gather = [&](const std::vector<int>& ids) {
    Tensors tensors;
    tensors.reserve(ids.size());
    for (const int id : ids) tensors.push_back(*values[id]);
    return tensors;
  };
  for (std::size_t at = 0; at < inputs.size(); ++at) values[program.inputs[at]] = inputs[at];
  for (int at = 0; at < std::ssize(program.stages); ++at) {
    const program::Stage& stage = program.stages[at];
    Tensors given = gather(stage.inputs);
    for (const int id : stage.spent) values[id].reset();
    Tensors results = run_stage(at, std::move(given), sizes, route);
    if (results.size() != stage.outputs.size()) return {};
    for (std::size_t place = 0; place < results.size(); ++place)
      values[stage.outputs[place]] = std::move(results[place]);
    for (const int id : stage.spent) values[id].reset();  // results that nothing reads
  }
  return gather(program.outputs);
}

std::string Runner::describe(bool with_source) {
  const std::scoped_lock lock(mutex_);
  std::string text, sources;
  for (int at = 0; at < std::ssize(program.stages); ++at) {
    if (!program.stages[at].is_call) {
      const auto latest = memories_[at].latest;
      std::string how = !latest ? "not run yet" : latest->verdict ? latest->verdict->failure : latest->refusal;
      if (how.empty()) {
        for (const program::Kernel& kernel : latest->plan.kernels)
          how += (how.empty() ? "generated: " : ", ") + std::string(kernel.kind);
        for (const std::string& source : latest->verdict->sources)
          sources += "\n// stage " + std::to_string(at) + "\n" + source;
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
    for (const std::string& source : memory.latest->verdict->sources)
      count += nvrtc::binary_of(source, capability).empty() ? 0 : 1;
  }
  return count;
}

}  // namespace epifuse::binding
