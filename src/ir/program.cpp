#include "ir/program.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <sstream>
#include <utility>

#include "core/errors.hpp"
#include "ir/pointwise.hpp"

namespace epifuse::program {
namespace {

constexpr std::array kTypeNames = {"float32", "float16", "bfloat16",      "float64",     "int32", "int64",
                                   "uint8",   "bool",    "float8_e4m3fn", "float8_e5m2", "other"};

// In the order of Op, as far as users of a program may name them.
constexpr std::array kOpNames = {
    "input",  "constant",     "arange",          "call",        "item",       "reshape",  "permute",    "slice",
    "select", "unsqueeze",    "expand",          "contiguous",  "copy",       "cat",      "pad",        "scatter",
    "gather", "pointwise",    "complex_product", "reduce",      "layer_norm", "rms_norm", "group_norm", "mean",
    "sum",    "softmax",      "log_softmax",     "batch_norm",  "detach",     "stored",   "given",      "composite",
    "folded", "averaged",     "summed",          "reshaped_as", "part",       "cropped",  "ordered_as", "restrided",
    "model",  "group_moments"};
static_assert(kOpNames.size() == static_cast<std::size_t>(Op::view));

std::string text_of(const Size& size) {
  return std::string(size.is_place ? "n" : "").append(std::to_string(size.value));
}

class Stager {
 public:
  explicit Stager(Program& program) : program_(program), is_held_(program.nodes.size()), readers_(is_held_.size()) {
    for (const int id : program.inputs) is_held_[id] = true;
    for (const int id : program.outputs) ++readers_[id];
    for (int id = static_cast<int>(readers_.size()) - 1; id >= 0; --id) {
      if (readers_[id] == 0 && program.nodes[id].op != Op::call) continue;
      for (const int input : program.nodes[id].inputs) {
        if (input != kAbsent) ++readers_[input];
      }
    }
  }

  // Appends a stage that makes these, unless they are all there.
  void provide(const std::vector<int>& wanted) {
    std::set<int> nodes, inputs;
    for (const int id : wanted) {
      if (id != kAbsent && !is_held_[id]) gather(id, nodes, inputs);
    }
    if (nodes.empty()) return;
    Stage stage{.nodes = {nodes.begin(), nodes.end()}, .inputs = {inputs.begin(), inputs.end()}};
    for (const int id : nodes) {
      const bool is_read_later = readers_[id] > 0 && program_.nodes[id].op != Op::constant;
      if (!is_read_later && std::ranges::find(wanted, id) == wanted.end()) continue;
      stage.outputs.push_back(id);
      is_held_[id] = true;
    }
    program_.stages.push_back(std::move(stage));
  }

  void call(int id) {
    const std::vector<int>& inputs = program_.nodes[id].inputs;
    provide(inputs);
    Stage stage{.nodes = {id}, .is_call = true};
    for (const int input : inputs) {
      if (input == kAbsent) continue;
      --readers_[input];
      stage.inputs.push_back(input);
    }
    for (int item = id + 1; item < std::ssize(is_held_) && program_.nodes[item].op == Op::item; ++item) {
      stage.outputs.push_back(item);
      is_held_[item] = true;
    }
    program_.stages.push_back(std::move(stage));
  }

 private:
  void gather(int id, std::set<int>& nodes, std::set<int>& inputs) {
    if (is_held_[id]) {
      inputs.insert(id);
    } else if (nodes.insert(id).second) {
      for (const int input : program_.nodes[id].inputs) {
        if (input == kAbsent) continue;
        --readers_[input];
        gather(input, nodes, inputs);
      }
    }
  }

  Program& program_;
  std::vector<bool> is_held_;
  std::vector<int> readers_;  // that have yet to run
};

}  // namespace

const char* name_of(Type type) { return kTypeNames[static_cast<int>(type)]; }

Type type_named(std::string_view name) {
  return static_cast<Type>(std::find(kTypeNames.begin(), kTypeNames.end() - 1, name) - kTypeNames.begin());
}

int size_of(Type type) {
  constexpr std::array kBytes = {4, 2, 2, 8, 4, 8, 1, 1, 1, 1, 0};
  return kBytes[static_cast<int>(type)];
}

int Program::add(Node node) {
  const auto id = static_cast<int>(nodes.size());
  for (const int input : node.inputs) require(input >= kAbsent && input < id, "a node reads one that is not there");
  if (const auto* named = std::ranges::find(kOpNames, node.name); named != kOpNames.end()) {
    node.op = static_cast<Op>(named - kOpNames.begin());
  } else if (!node.name.starts_with("call ")) {
    node.op = Op::pointwise;
    node.row = row_named(node.name);
    require(node.row != kAbsent && kRows[node.row].operands == std::ssize(node.inputs),
            "no operator %s takes %zu inputs", node.name.c_str(), node.inputs.size());
  }
  if (node.op == Op::input) inputs.push_back(id);
  nodes.push_back(std::move(node));
  return id;
}

void Program::finish(std::vector<int> results) {
  outputs = std::move(results);
  Stager stager(*this);
  for (int id = 0; id < std::ssize(nodes); ++id) {
    if (nodes[id].op == Op::call) stager.call(id);
  }
  stager.provide(outputs);

  std::set<int> is_read_later(outputs.begin(), outputs.end());
  for (auto stage = stages.rbegin(); stage != stages.rend(); ++stage) {
    for (const auto* ids : {&stage->inputs, &stage->outputs}) {
      std::ranges::copy_if(*ids, std::back_inserter(stage->spent),
                           [&](int id) { return is_read_later.insert(id).second; });
    }
  }
}

std::string describe(const Program& program, const Stage& stage) {
  std::ostringstream text;
  const auto operand = [&](int id) {
    if (id == kAbsent) {
      text << "none";
    } else if (program.nodes[id].op == Op::constant) {
      const Node& constant = program.nodes[id];
      constant.sizes.empty() ? text << constant.scalars[0] : text << text_of(constant.sizes[0]);
    } else {
      text << 'v' << id;
    }
  };
  for (const int id : stage.nodes) {
    const Node& node = program.nodes[id];
    if (node.op == Op::constant || node.op == Op::model) continue;
    text << (stage.is_call ? "" : "    ");
    for (const int result : stage.is_call ? stage.outputs : std::vector{id}) {
      text << 'v' << result << ':' << name_of(program.nodes[result].type) << ' ';
    }
    text << "= " << node.name << '(';
    const char* gap = "";
    for (const int input : node.inputs) {
      text << std::exchange(gap, ", ");
      operand(input);
    }
    for (const Size& size : stage.is_call ? std::vector<Size>{} : node.sizes) {
      text << std::exchange(gap, ", ") << text_of(size);
    }
    text << ")\n";
  }
  return text.str();
}

}  // namespace epifuse::program
