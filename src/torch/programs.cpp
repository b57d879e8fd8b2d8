// How Python builds programs, through ctypes, and runs them, as operators. A function that can fail returns why, or
// null.
#include "codegen/nvrtc.hpp"
#include "core/launches.hpp"
#include "passes/span.hpp"
#include "torch/derivatives.hpp"
#include "torch/runner.hpp"

using namespace epifuse;
using binding::problem_of;
using binding::Runner;
using binding::Tensors;
using program::Sizes;

namespace {

// An operator's caller holds its arguments until it returns. So inputs that a run is to free come in a call before it.
thread_local Tensors handed_over;

void hand_over(Tensors inputs) { handed_over = std::move(inputs); }

Tensors run_program(std::int64_t runner, Tensors inputs, const Sizes& sizes, std::int64_t route) {
  if (inputs.size() < Runner::at(runner).program.inputs.size())
    std::ranges::move(std::exchange(handed_over, {}), std::back_inserter(inputs));
  return Runner::at(runner).run(std::move(inputs), sizes, route);
}

void compile_side_by_side(std::int64_t runner, const Tensors& inputs, const Sizes& sizes, std::int64_t route) {
  Runner::at(runner).compile_side_by_side(inputs, sizes, route);
}

Tensors run_unproved(std::int64_t runner, std::int64_t stage, const Tensors& inputs, const Sizes& sizes) {
  return Runner::at(runner).run_unproved(static_cast<int>(stage), inputs, sizes);
}

}  // namespace

// Above autograd and autocast, so that PyTorch's operators inside see what they would in eager.
STABLE_TORCH_LIBRARY_IMPL(epifuse_program, CompositeImplicitAutograd, library) {
  library.impl("run", binding::boxed<run_program>);
  library.impl("hand_over", binding::boxed<hand_over>);
  library.impl("compile_side_by_side", binding::boxed<compile_side_by_side>);
  library.impl("run_unproved", binding::boxed<run_unproved>);
}

EPIFUSE_EXPORT const char* epifuse_use_nvrtc(const char8_t* library) {
  return problem_of([&] { nvrtc::configure(library); });
}

EPIFUSE_EXPORT std::int64_t epifuse_compilations() { return compilations; }

EPIFUSE_EXPORT std::int64_t epifuse_plannings() { return runtime::plannings; }

EPIFUSE_EXPORT Runner* epifuse_program_new(int home) {
  auto* runner = new Runner;
  runner->home = home;
  return runner;
}

EPIFUSE_EXPORT void epifuse_program_delete(Runner* runner) { delete runner; }

// `counts` are of the inputs, sizes and scalars. A size is two numbers: see program::Size.
EPIFUSE_EXPORT const char* epifuse_program_add(Runner* runner, const char* name, const char* type, const int* counts,
                                               const int* inputs, const std::int64_t* sizes, const double* scalars) {
  program::Node node{name, program::type_named(type), {inputs, inputs + counts[0]}, {}, {scalars, scalars + counts[2]}};
  for (int at = 0; at < counts[1]; ++at) node.sizes.push_back({sizes[2 * at], sizes[2 * at + 1] != 0});
  return problem_of([&] { runner->program.add(std::move(node)); });
}

// Returns the number of stages.
EPIFUSE_EXPORT int epifuse_program_finish(Runner* runner, const int* outputs, int count) {
  runner->finish({outputs, outputs + count});
  return static_cast<int>(runner->program.stages.size());
}

// `roles` has an entry for each node of `forward`: see program::Role.
EPIFUSE_EXPORT const char* epifuse_program_derive(const Runner* forward, Runner* backward, int* roles) {
  return problem_of([&] { backward->program = derive(forward->program, {roles, forward->program.nodes.size()}); });
}

// Adds the roles of a chain's places, and writes its backward's sizes. Returns how many those are, or -1 if it fails.
using DeriveChain = int (*)(int call, int* roles, std::int64_t* sizes);

// Makes one of a span's two programs: see src/passes/span.hpp.
EPIFUSE_EXPORT const char* epifuse_program_split(const Runner* span, Runner* made, bool is_backward, int* roles,
                                                 DeriveChain derive_chain) {
  const auto derive_call = [&](int call, std::span<int> places) {
    if (binding::add_roles(span->program.nodes[call], places)) return Sizes();
    Sizes sizes(2 + 2 * places.size());
    const int count = derive_chain(call, places.data(), sizes.data());
    require(count >= 0, "a chain has no derivative");
    sizes.resize(count);
    return sizes;
  };
  return problem_of([&] {
    const auto split = is_backward ? program::backward_of : program::forward_of;
    made->program = split(span->program, {roles, span->program.nodes.size()}, derive_call);
    made->has_definition = false;
    made->finish(made->program.outputs);
  });
}

// Copies the stage's nodes, inputs or outputs, for `which` from 0 to 2, and returns how many there are.
EPIFUSE_EXPORT int epifuse_program_stage(Runner* runner, int stage, int which, int* ids) {
  const program::Stage& steps = runner->program.stages[stage];
  const std::vector<int>& list = which == 0 ? steps.nodes : which == 1 ? steps.inputs : steps.outputs;
  std::ranges::copy(list, ids);
  return static_cast<int>(list.size());
}

EPIFUSE_EXPORT const char* epifuse_program_describe(Runner* runner, bool with_source) {
  thread_local std::string text;
  text = runner->describe(with_source);
  return text.c_str();
}

EPIFUSE_EXPORT const char* epifuse_program_compile(Runner* runner, int capability, int* count) {
  return problem_of([&] { *count = runner->compile_for(capability); });
}
