#include "kernels/conv/plan.hpp"
#include "passes/match/match.hpp"

namespace epifuse::graph {
namespace {

// The input of a call that swaps the last two of three axes.
Node* transposed(const Value& value) {
  if (example_of(value) == nullptr || example_of(value)->rank() != 3) return nullptr;
  const Node& node = *value.node();
  if (const auto call = read(value, "transpose")) {
    const auto is_axis = [](const Value& dim, int axis) { return dim == axis || dim == axis - 3; };
    const Value &a = (*call)["dim0"], &b = (*call)["dim1"];
    return (is_axis(a, 1) && is_axis(b, 2)) || (is_axis(a, 2) && is_axis(b, 1)) ? (*call)["input"].node() : nullptr;
  }
  if (node.name != "permute" || !node.keywords.names.empty()) return nullptr;
  const Value order = node.args.size() == 2 ? node.args[1] : List(node.args.begin() + 1, node.args.end());
  return order == List{0, 2, 1} ? node.first().node() : nullptr;
}

Value single(const Value& option) { return option.as<List>() != nullptr ? option.at(0) : option; }

bool is_depthwise(const Arguments& call) {
  const Example* weight = example_of(call["weight"]);
  if (weight == nullptr || weight->size(0) != call["groups"] || weight->size(1) != 1) return false;
  const auto* taps = weight->size(2).as<std::int64_t>();
  if (taps == nullptr || *taps % 2 == 0 || *taps > conv::kMaxTaps) return false;
  const Value padding = single(call["padding"]);
  return (padding == *taps / 2 || padding == "same") && single(call["stride"]) == 1 && single(call["dilation"]) == 1;
}

// Over the last axis.
struct FoundNorm {
  Value input, weight, bias, kind, eps = 0.0;
};

std::optional<FoundNorm> match_norm(Node* node) {
  const auto layer = read(node, "layer_norm"), call = layer ? layer : read(node, "rms_norm");
  const List* shape = call ? (*call)["normalized_shape"].as<List>() : nullptr;
  if (shape == nullptr || shape->size() != 1) return std::nullopt;
  return FoundNorm{(*call)["input"], (*call)["weight"], layer ? (*call)["bias"] : Value(), layer ? "layer" : "rms",
                   (*call)["eps"]};
}

// A norm's backward gives the same layout whichever it gets.
bool is_normed(const Value& value) {
  if (is_named(value, {"layer_norm", "rms_norm"})) return true;
  return is_named(value, {"transpose", "permute", "to", "type_as"}) && is_normed(value.node()->first());
}

// Our convolutions give x's gradient with its channels last, and eager's with time last.
Node* with_eagers_gradient(Editor& editor, Node* x, Node* before, bool is_transposed = false) {
  if (!x->needs_gradient || is_normed(x) || editor.backend == Backend::inductor) return x;
  return editor.graph.insert(before, "with_planar_gradient", {x, is_transposed}, x);
}

// The norm may end a region without autocast, since ours works in float32 either way.
bool leads_only_to(const Graph& graph, Node* norm, Node* reader) {
  const Node* last = graph.after(norm)->name == "exit_autocast" ? graph.after(norm) : norm;
  return norm->users == Nodes{reader} && !barrier_between(graph, last, reader);
}

// One between two transposes, with the norm before it and the residual round it.
void rewrite_normed(Editor& editor, Node* node) {
  Graph& graph = editor.graph;
  Node* convolution = transposed(node);
  const auto call = read(convolution, "conv1d");
  Node* source = call ? transposed((*call)["input"]) : nullptr;
  if (source == nullptr || !is_depthwise(*call)) return;
  Nodes nodes{(*call)["input"].node(), convolution, node};
  // These give the same layout whether their input is transposed or not.
  if (!std::ranges::all_of(node->users, [](Node* user) { return is_named(user, {"linear", "layer_norm"}); }))
    return editor.miss({"norm_conv1d"}, nodes, {"its result would have other strides, and no linear layer follows"});
  const auto found = leads_only_to(graph, source, nodes[0]) ? match_norm(source) : std::nullopt;
  const FoundNorm norm = found.value_or(FoundNorm());
  const Rewrite rewrite{"norm_conv1d", (found ? norm.kind.text() : "no") + " norm", false};
  if (!editor.allows(rewrite, nodes)) return;
  if (found) nodes.push_back(source);
  Node* x = found ? norm.input.node() : with_eagers_gradient(editor, source, node, true);
  const Nodes sums = those_of(in_order(x->users), [&](Node* user) {
    return precedes(node, user) && read(user, "add") && !barrier_between(graph, node, user);
  });
  const bool passes_on = !sums.empty() && sums[0]->ends == node->ends &&
                         (editor.backend == Backend::none || editor.backend == Backend::training);
  const List saved{x, (*call)["weight"], (*call)["bias"], norm.weight, norm.bias};
  Node* made =
      editor.replace(rewrite, nodes, {"normed_convolution", saved + List{norm.kind, norm.eps, passes_on}, saved, true});
  if (passes_on) graph.redirect({sums[0]}, x, graph.insert(graph.after(made), "getitem", {made, 1}, x));
}

// With no gradient, only where the forward is ours too, which in float16 it is not.
void rewrite_depthwise(Editor& editor, Node* node) {
  const auto call = read(node, "conv1d");
  if (!call || !node->example || !node->example->is_cuda() || node->example->rank() != 3) return;
  if (!is_float(node->dtype) || !is_depthwise(*call) || (!node->needs_gradient && node->dtype == "float16")) return;
  Node *x = with_eagers_gradient(editor, (*call)["input"].node(), node), *weight = (*call)["weight"].node();
  const Rewrite rewrite{"depthwise", std::to_string(weight->example->size(2).integer()) + " taps"};
  const List saved{x->dtype == node->dtype ? x : nullptr, weight->dtype == node->dtype ? weight : nullptr};
  editor.replace(rewrite, {node}, {"depthwise", {x, weight, (*call)["bias"]}, saved});
}

// A convolution of one tap, transposed and added to something, is a linear layer.
void rewrite_pointwise(Editor& editor, Node* node) {
  const auto call = read(transposed(node), "conv1d");
  if (!call || example_of((*call)["weight"]) == nullptr || example_of((*call)["weight"])->size(2) != 1) return;
  if (single((*call)["stride"]) != 1 || single((*call)["padding"]) != 0 || (*call)["groups"] != 1) return;
  // A sum takes its first operand's layout.
  const auto adds_it = [&](Node* user) { return read(user, "add") && (*user->given)["input"] != node; };
  const Rewrite rewrite{"linear", "1-tap convolution", false};
  const Nodes nodes{transposed(node), node};
  if (!std::ranges::all_of(node->users, adds_it) || !editor.allows(rewrite, nodes)) return;
  Node* x = with_eagers_gradient(editor, (*call)["input"].node(), node);
  editor.replace(rewrite, nodes, {"pointwise", {x, (*call)["weight"], (*call)["bias"]}});
}

// Under autocast a layer norm gives float32, which a linear layer casts back: three passes where one will do.
void rewrite_norm(Editor& editor, Node* node) {
  const auto norm = node->name == "layer_norm" ? match_norm(node) : std::nullopt;
  const auto casts_it = [&](Node* user) {
    return read(user, "linear") && (*user->given)["input"] == node && user->dtype != node->dtype;
  };
  if (!norm || !node->example || !node->example->is_cuda() || node->users.empty() ||
      !std::ranges::all_of(node->users, casts_it))
    return;
  const Rewrite rewrite{"norm_conv1d", "layer norm alone", false};
  const List saved{norm->input, norm->weight, norm->bias};
  if (editor.allows(rewrite, {node}))
    editor.replace(rewrite, {node}, {"normed_for_linear", saved + List{norm->eps}, saved});
}

}  // namespace

void rewrite_convolutions(Editor& editor) {
  const auto for_each_node = [&](void (*rewrite)(Editor&, Node*)) {
    for (Node* node : editor.graph.nodes()) {
      if (!node->is_erased) rewrite(editor, node);
    }
  };
  for_each_node(rewrite_normed);
  if (editor.backend == Backend::inductor) return;
  for_each_node(rewrite_depthwise);
  for_each_node(rewrite_pointwise);
  if (editor.backend == Backend::none) for_each_node(rewrite_norm);
}

void save_no_convolutions(Editor& editor) {
  for (Node* node : editor.graph.nodes()) {
    const auto rewrite = editor.rewrite_at(node);
    const auto item = node->name == "run_mlp" && rewrite ? read(node->first(), "getitem") : std::nullopt;
    if (!item || (*item)["other"] != 0 || name_of((*item)["input"]) != "normed_convolution") continue;
    const Node *y = node->first().node(), *source = (*item)["input"].node();
    if (y->users.size() > 1 || !y->needs_gradient || barrier_between(editor.graph, source, node)) continue;
    editor.replace(*rewrite, {node}, {"mlp_after_convolution", List{Value(source->args)} + node->args});
  }
}

}  // namespace epifuse::graph
