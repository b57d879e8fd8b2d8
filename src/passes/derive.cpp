#include "passes/derive.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/errors.hpp"
#include "ir/pointwise.hpp"
#include "passes/deriver.hpp"
#include "passes/gradient_layouts.hpp"

namespace epifuse::program {
namespace {

constexpr Size kEndless{std::numeric_limits<std::int32_t>::max(), false};

bool reads_elements(const Node& node, int operand) {
  const bool takes_models = node.op == Op::copy || (node.op >= Op::averaged && node.op <= Op::restrided);
  return operand == 0 || !takes_models;
}

}  // namespace

Program Deriver::finish() {
  std::map<int, int> seeds;
  for (int id = 0; id < std::ssize(roles_); ++id) {
    if (has(id, kSeeded)) seeds[id] = add("input", forward_.nodes[id].type, {});
  }
  for (int id = 0; id < std::ssize(roles_); ++id) repeat(id);
  const auto count = static_cast<int>(program_.nodes.size());
  gradients_.assign(count, kAbsent);
  readers_.assign(count, 0);
  for (int id = 0; id < count; ++id) {
    if (node(id).op == Op::copy && !node(id).sizes.empty()) continue;  // a snapshot, which seldom has a gradient
    for (const int input : node(id).inputs) ++readers_[input];
  }
  for (const auto& [id, seed] : seeds) {
    ++readers_[copies_[id]];
    if (carries_[copies_[id]]) give(copies_[id], seed);
  }
  for (int id = count - 1; id >= 0; --id) {
    if (gradients_[id] != kAbsent) go_back(id);
  }
  const std::vector<int> models = add_gradient_layouts(program_, forward_, roles_, copies_, seeds);
  std::vector<int> answers;
  for (const int id : forward_.inputs) {
    if (gradients_[copies_[id]] == kAbsent) continue;
    answers.push_back(add("restrided", forward_.nodes[id].type, {gradients_[copies_[id]], models[id]}));
    roles_[id] |= kAnswered;
  }
  note_reads(answers);
  program_.finish(std::move(answers));
  // PyTorch, should it have to stand in, needs them all.
  if (!program_.stages.empty()) program_.stages[0].inputs = program_.inputs;
  program_.is_backward = true;
  return std::move(program_);
}

int Deriver::add(Node made) {
  const int id = program_.add(std::move(made));
  bool does = false;
  for (int at = 0; at < std::ssize(node(id).inputs) && gradients_.empty(); ++at) {
    does = does || (carries_[node(id).inputs[at]] && has_derivative(node(id), at));
  }
  carries_.push_back(does);
  return id;
}

void Deriver::repeat(int id) {
  Node own = forward_.nodes[id];
  require(own.op != Op::call, "%s has no derivative", own.name.c_str());
  for (int& input : own.inputs) input = input == kAbsent ? kAbsent : copies_[input];
  if (own.op == Op::composite) own.inputs.resize(1);
  int copy = kAbsent;
  if (own.op == Op::given) {
    copy = add("copy", own.type, {own.inputs[1], own.inputs[0]});
  } else if (own.op == Op::layer_norm || own.op == Op::rms_norm ||
             ((own.op == Op::mean || own.op == Op::sum) && own.sizes.empty())) {
    const int y = own.inputs.size() == 1 ? row_total(own.inputs[0], own.op == Op::mean) : row_norm(own);
    copy = add("copy", own.type, {y, y});
  } else if (own.op == Op::batch_norm || own.op == Op::group_norm) {
    copy = own.op == Op::batch_norm ? batch_norm(own) : group_norm(own);
  } else {
    copy = add(own);
  }
  if (has(id, kWanted)) carries_[copy] = true;
  if (has(id, kKept)) {
    const int kept = add("input", own.type, {});
    carries_[kept] = carries_[copy];
    stands_for_[kept] = std::exchange(copy, kept);
  }
  copies_[id] = copy;
  if (carries_[copy]) roles_[id] |= kCarries;
}

void Deriver::give(int id, int gradient) {
  gradients_[id] = gradients_[id] == kAbsent ? gradient : add("add", arithmetic(id), {gradients_[id], gradient});
}

// An input, or the only use of one. Its gradient is written in this shape, so that sums of this shape can join it.
bool Deriver::is_whole_input(int id) const {
  const Node& own = node(id);
  if (own.op == Op::input) return !stands_for_.contains(id);
  const bool is_view = own.op == Op::reshape || own.op == Op::permute || own.op == Op::unsqueeze;
  return is_view && readers_[own.inputs[0]] == 1 && is_whole_input(own.inputs[0]);
}

void Deriver::go_back(int id) {
  if (const auto computed = stands_for_.find(id); computed != stands_for_.end()) give(computed->second, gradients_[id]);
  if (const auto norm = norms_.find(id); norm != norms_.end()) return go_back_through(norm->second, gradients_[id]);
  const Node own = node(id);
  const bool is_ordered = own.op != Op::input && is_whole_input(id);
  const int gradient = is_ordered ? add("ordered_as", own.type, {gradients_[id], id}) : gradients_[id];
  for (int at = 0; at < std::ssize(own.inputs); ++at) {
    if (carries_[own.inputs[at]] && has_derivative(own, at)) give(own.inputs[at], gradient_of(id, at, gradient));
  }
}

int Deriver::gradient_of(int id, int at, int g) {
  const Node own = node(id);
  const Type type = arithmetic(id);
  const int x = own.inputs[at];
  const auto summed = [&](int whole) {
    return add("summed", node(x).type, {whole, x}, {own.op == Op::expand ? kOne : kZero});
  };
  switch (own.op) {
    case Op::reshape:
    case Op::unsqueeze:
      return add("reshaped_as", type, {g, x});
    case Op::permute:
      return add("permute", type, {g}, inverse_of(own.sizes));
    case Op::slice:
      return among_zeros(g, x, own.sizes[0].value, {own.sizes[1], own.sizes[2], own.sizes[3]});
    case Op::select:
      return among_zeros(add("unsqueeze", type, {g}, {own.sizes[0]}), x, own.sizes[0].value,
                         {own.sizes[1], kEndless, kEndless});
    case Op::cat: {
      std::vector<int> inputs = own.inputs;
      inputs.insert(inputs.begin(), g);
      return add("part", type, inputs, {own.sizes[0], {at, false}});
    }
    case Op::scatter:
      if (at == 0) return add("scatter", type, {g, constant(0)}, own.sizes);
      for (std::int64_t axis = 0; 3 * axis < std::ssize(own.sizes); ++axis) {
        const Size* bounds = &own.sizes[3 * axis];
        g = add("slice", type, {g}, {{axis, false}, bounds[0], bounds[1], bounds[2]});
      }
      return summed(g);
    case Op::pad:
      return add("cropped", type, {g}, own.sizes);
    case Op::gather:
      require(own.inputs.size() == 3, "only a gather that can be undone has a derivative");
      return add("gather", type, {g, own.inputs[2], own.inputs[1]}, own.sizes);
    case Op::composite:
      return own.sizes[1].value == 0 ? g : add("stored", own.type, {add("ordered_as", own.type, {g, id})});
    case Op::pointwise:
      return summed(through_row(id, at, g, type));
    case Op::complex_product:
      return summed(add("complex_product", type, {g, own.inputs[1 - at]}, {kOne}));
    case Op::softmax:
    case Op::log_softmax:
      return through_softmax(id, g);
    case Op::reduce:
    case Op::mean:
    case Op::sum: {
      const bool averages =
          own.op == Op::mean || (own.op == Op::reduce && own.sizes[0].value == size_for(Combiner::mean).value);
      return wide("copy", {averages ? wide("averaged", {g, x}) : g, x});
    }
    default:
      return summed(g);
  }
}

// The kept value may be a plain copy, as after an edit in place.
int Deriver::kept_or_own(int id) const {
  const auto is_it = [&](int other) {
    const Node& copy = node(other);
    if (copy.op != Op::copy || copy.inputs[0] != id || copy.type != node(id).type) return other == id;
    return copy.inputs[1] == id || copy.inputs[1] == node(id).inputs[0];
  };
  const auto found = std::ranges::find_if(stands_for_, is_it, [](const auto& each) { return each.second; });
  return found == stands_for_.end() ? id : found->first;
}

int Deriver::through_row(int id, int at, int g, Type type) {
  Node own = node(id);
  // These have the same slope at their result, which the next layer mostly saves anyway.
  const bool goes_by_result = own.name.starts_with("relu") || own.name == "hardtanh";
  if (goes_by_result && kept_or_own(id) != id) own.inputs[0] = kept_or_own(id);
  const Row& row = gradient_row(own.row, at);
  if (row.formula == "g") return g;
  std::vector<int> operands;
  for (const std::string_view name : {"a", "b", "c"}) {
    int operand = row.mentions(name) ? own.inputs[operands.size()] : constant(0);
    // As the forward saw it, since a formula may compare it.
    if (node(operand).op != Op::constant && own.type != type && node(operand).type != own.type &&
        node(operand).type != Type::boolean)
      operand = add("copy", own.type, {operand, operand});
    operands.push_back(operand);
  }
  operands.push_back(g);
  return add(row.name, type, operands);
}

int Deriver::among_zeros(int g, int model, std::int64_t axis, const std::vector<Size>& bounds) {
  std::vector<Size> sizes;
  for (std::int64_t before = 0; before < axis; ++before) sizes.insert(sizes.end(), {kZero, kEndless, kOne});
  sizes.insert(sizes.end(), bounds.begin(), bounds.end());
  return add("scatter", arithmetic(model), {add("copy", arithmetic(model), {constant(0), model}), g}, sizes);
}

void Deriver::note_reads(const std::vector<int>& answers) {
  std::vector<bool> is_read(program_.nodes.size());
  for (const int id : answers) is_read[id] = true;
  for (int id = static_cast<int>(is_read.size()) - 1; id >= 0; --id) {
    // PyTorch, should it have to stand in, gathers again. Any other index could be out of range.
    if (node(id).op == Op::gather) is_read[node(id).inputs[1]] = true;
    for (int at = 0; is_read[id] && at < std::ssize(node(id).inputs); ++at) {
      if (reads_elements(node(id), at)) is_read[node(id).inputs[at]] = true;
    }
  }
  for (int id = 0; id < std::ssize(roles_); ++id) {
    if (node(copies_[id]).op == Op::input && is_read[copies_[id]]) roles_[id] |= kRead;
  }
}

bool has_derivative(const Node& node, int operand) {
  if (node.type > Type::float64 || node.op == Op::detach) return false;
  if (node.op == Op::pointwise) return gradient_row(node.row, operand).formula != "0";
  if (node.op == Op::given) return operand == 1;
  return operand == 0 || node.op != Op::copy;
}

std::vector<Size> inverse_of(const std::vector<Size>& axes) {
  std::vector<Size> inverse = axes;
  for (std::int64_t axis = 0; axis < std::ssize(axes); ++axis) inverse[axes[axis].value].value = axis;
  return inverse;
}

Program derive(const Program& forward, std::span<int> roles) { return Deriver(forward, roles).finish(); }

}  // namespace epifuse::program
