// The sines and cosines of t times exp(rate * i / span), side by side.
#include <ranges>

#include "passes/match/match.hpp"

namespace epifuse::graph {
namespace {

Value slice(const Value& start = {}, const Value& stop = {}) { return Slice{{start, stop, {}}}; }

struct Waves {
  Value angles;
  bool cosines_come_first;
};

// Steps back through a graph, and keeps the nodes that it passed.
class Walk {
 public:
  // The arguments of `embedded`.
  std::optional<List> match(Node* node) {
    const auto found = waves(node);
    if (!found) return std::nullopt;
    const auto [product, scale] = factor(found->angles, "mul");
    const List factors = through(product, "mul");
    if (factors.empty()) return std::nullopt;
    const List widened = through(factors[0], "float");
    const Value column = widened.empty() ? factors[0] : widened[0], t = without_new_axis(column, true);
    const List exponents = through(without_new_axis(factors[1], false), "exp");
    if (t == column || exponents.empty()) return std::nullopt;
    const auto [scaled, span] = factor(exponents[0], "div");
    const auto [steps, rate] = factor(scaled, "mul");
    const Example *counted = example_of(steps), *times = example_of(t);
    if (name_of(steps) != "arange" || counted == nullptr || times == nullptr || times->rank() != 1) return std::nullopt;
    List bounds = steps.node()->args;
    for (const char* name : {"start", "end", "step"}) {
      if (steps.node()->keywords.has(name)) bounds.push_back(steps.node()->keywords[name]);
    }
    const Value& half = counted->size(0);
    const bool is_plain = half.as<std::int64_t>() != nullptr && (bounds == List{half} || bounds == List{0, half}) &&
                          (counted->dtype == "float32" || counted->dtype == "int64");
    constexpr double kLeastRate = -700;  // whose period a double can hold
    const bool is_in_range = *rate.number() > kLeastRate && *rate.number() < 0 && span != 0;
    if (!is_plain || !is_in_range || counted->device != times->device) return std::nullopt;
    nodes.push_back(steps.node());
    return List{t, half, found->cosines_come_first, rate, span, scale};
  }

  Nodes nodes;

 private:
  // The arguments, if it is that operator with a float32 result.
  List through(const Value& value, const char* name) {
    const auto call = read(value, name);
    if (!call || example_of(value) == nullptr || value.node()->dtype != "float32") return {};
    nodes.push_back(value.node());
    return call->values;
  }

  // What is multiplied, or divided, by a number, and that number.
  std::pair<Value, Value> factor(const Value& value, const char* name) {
    const auto call = read(value, name);
    for (int place = 1; call && place >= (name_of(value) == "mul" ? 0 : 1); --place) {
      if (call->values[place].number() && !through(value, name).empty())
        return {call->values[1 - place], call->values[place]};
    }
    return {value, 1};
  }

  // The vector that this is with an axis added, after its own or before.
  Value without_new_axis(const Value& value, bool is_last) {
    const List indices = is_last ? List{List{slice(), {}}, List{Ellipsis(), {}}} : List{Value(), List{{}, slice()}};
    const List dims = is_last ? List{1, -1} : List{0};
    const auto item = read(value, "getitem"), call = item ? item : read(value, "unsqueeze");
    if (!call || std::ranges::count(item ? indices : dims, call->values[1]) == 0) return value;
    nodes.push_back(value.node());
    return call->values[0];
  }

  std::optional<Waves> waves(const Value& value) {
    const List call = through(value, "cat");
    const List* parts = call.empty() ? nullptr : call[0].as<List>();
    if (parts == nullptr || parts->size() != 2 || (call[1] != 1 && call[1] != -1)) return std::nullopt;
    for (const bool flips : {false, true}) {
      const List sines = through(parts->at(flips), "sin"), cosines = through(parts->at(!flips), "cos");
      if (!sines.empty() && sines == cosines) return Waves{sines[0], flips};
    }
    const List high = through(parts->at(0), "getitem"), low = through(parts->at(1), "getitem");
    const auto* width = example_of(value)->size(-1).as<std::int64_t>();
    if (high.empty() || low.empty() || high[0] != low[0] || width == nullptr) return std::nullopt;
    const bool swaps = high[1] == List{slice(), slice(*width / 2)} && low[1] == List{slice(), slice({}, *width / 2)};
    auto inner = swaps ? waves(high[0]) : std::nullopt;
    if (inner) inner->cosines_come_first = !inner->cosines_come_first;
    return inner;
  }
};

}  // namespace

void rewrite_embeddings(Editor& editor) {
  const Nodes nodes = editor.graph.nodes();
  for (Node* node : nodes | std::views::reverse) {
    Walk walk;
    const auto arguments = node->is_erased ? std::nullopt : walk.match(node);
    if (!arguments) continue;
    const Rewrite rewrite{"timestep_embedding", "dim " + std::to_string(2 * arguments->at(1).integer())};
    if (editor.allows(rewrite, walk.nodes)) editor.replace(rewrite, walk.nodes, {"embedded", *arguments});
  }
}

}  // namespace epifuse::graph
