#include <ranges>

#include "passes/match/epilogues.hpp"
#include "passes/match/match.hpp"

namespace epifuse::graph {
namespace {

using Forms = std::vector<Form>;

// Such as a layer's result and its adapter's. A generated kernel takes that and the epilogue together.
bool is_sum(const Value& value) {
  return name_of(value) == "add" || (name_of(value) == "to" && is_sum(value.node()->first()));
}

Rewrite rewrite_for(const FoundEpilogue& found, const std::string& prefix = "") {
  return {found.form.gated ? "glu" : "activate", prefix + found.form.describe(), found.is_exact};
}

class Layers {
 public:
  explicit Layers(Editor& editor) : editor_(editor), graph_(editor.graph) {}

  // Last first, so that a gate is found before the activation inside it.
  void rewrite_epilogues(const List& patterns) {
    const Nodes nodes = graph_.nodes();
    for (Node* node : nodes | std::views::reverse) {
      if (node->is_erased || !node->example || !is_float(node->dtype)) continue;
      auto found = match_epilogue(patterns, node);
      if (!found) continue;
      const Value form = found->form.in_python(graph_);
      // If not, a generated kernel may take it, which has PyTorch's own math library.
      found->is_exact &= graph_.ask("has_eagers_bits", {form, node}).is_true();
      const bool is_done = with_linear(*found) || editor_.backend == Backend::inference || with_bias(*found, form);
      if (!is_done && !(editor_.backend == Backend::training && is_sum(found->first))) alone(*found, form);
      if (node->is_erased) graph_.ask("note_epilogue", {form, node});
    }
  }

  void join(Node* node) {
    const auto linear = match_linear(node);
    if (!linear && !forms_.contains(node)) return;
    Node* earlier = linear ? linear->input : node->first().node();
    const List parameters = linear ? List{linear->weight, {}, linear->bias, {}} : parameters_of(node);
    if (!ends_in_epilogue(earlier) || has(Value(parameters).nodes(), earlier)) return;
    const Forms forms = forms_[earlier] + (linear ? Forms(1) : forms_[node]);
    Rewrite rewrite{"mlp"};
    for (const Form& form : forms) rewrite.detail += (rewrite.detail.empty() ? "" : ", ") + form.describe();
    if (editor_.allows(rewrite, {earlier, node}))
      put_mlp(rewrite, {earlier, node}, earlier->first(), forms, parameters_of(earlier) + parameters);
  }

  // A compiler folds an activation into a concatenation's copy, so we gain only by leaving out that copy. That is in
  // inference, and only where linear layers read the whole, since a compiler must then make it in memory.
  void write_into_concatenation(Node* node) {
    const auto call = read(node, "cat");
    if (!call || !node->example || node->needs_gradient || (*call)["tensors"].as<List>() == nullptr) return;
    const Example& whole = *node->example;
    const List& parts = (*call)["tensors"].list();
    const auto is_alike = [&](const Value& part) {
      return example_of(part) != nullptr && example_of(part)->dtype == whole.dtype &&
             example_of(part)->rank() == whole.rank();
    };
    if (((*call)["dim"] != -1 && (*call)["dim"] != whole.rank() - 1) || !std::ranges::all_of(parts, is_alike)) return;
    if (!std::ranges::all_of(node->users, [](Node* user) { return is_named(user, {"linear", "run_mlp"}); })) return;
    const auto made = std::ranges::find_if(parts, [&](const Value& part) {
      const auto width = example_of(part)->size(-1).number(), all = whole.size(-1).number();
      const bool is_most = width && all && 2 * *width >= *all;
      return is_most && ends_in_epilogue(part.node()) && std::ranges::count(parts, part) == 1;
    });
    if (made == parts.end()) return;
    const Nodes nodes{made->node(), node};
    const Rewrite earlier = editor_.rewrite_at(nodes[0]).value(), rewrite{earlier.kind, earlier.detail};
    const List others{List(parts.begin(), made), List(made + 1, parts.end())};
    if (editor_.allows(rewrite, nodes)) editor_.replace(rewrite, nodes, {"run_mlp_between", others + nodes[0]->args});
  }

 private:
  static List parameters_of(const Node* mlp) { return {mlp->args.begin() + 2, mlp->args.end()}; }

  // After a plain layer there is no derivative for the next product to take on.
  bool ends_in_epilogue(const Node* node) { return forms_.contains(node) && !forms_[node].back().is_identity(); }

  void put_mlp(const Rewrite& rewrite, const Nodes& nodes, const Value& x, const Forms& forms, const List& parameters) {
    List in_python;
    for (const Form& form : forms) in_python.push_back(form.in_python(graph_));
    forms_[editor_.replace(rewrite, nodes, {"run_mlp", List{x, in_python} + parameters})] = forms;
  }

  bool with_linear(const FoundEpilogue& found) {
    const auto first = match_linear(found.first), second = match_linear(found.second);
    if (!first || (found.dim != -1 && found.dim != found.first->example->rank() - 1)) return false;
    if (editor_.backend == Backend::inference && graph_.holds("is_transposed_matrix", first->input)) return false;
    Nodes nodes = found.nodes + Nodes{found.first};
    if (found.second != nullptr) {
      if (!second || second->input != first->input || found.second == found.first) return false;
      if (first->weight->example->shape != second->weight->example->shape) return false;
      nodes.push_back(found.second);
    }
    const Rewrite rewrite{found.form.gated ? "linear_glu" : "linear", found.form.describe(), found.is_exact};
    if (would_save_too_much(editor_, *first, last_of(nodes)) ||
        (second && would_save_too_much(editor_, *second, last_of(nodes)))) {
      editor_.miss(rewrite, nodes, kSavesACopy);
      return false;
    }
    if (!editor_.allows(rewrite, nodes)) return false;
    const Linear gate = second.value_or(Linear{});
    put_mlp(rewrite, nodes, first->input, {found.form}, {first->weight, gate.weight, first->bias, gate.bias});
    return true;
  }

  // A convolution's bias, or one that is added.
  bool with_bias(const FoundEpilogue& found, const Value& form) {
    const Nodes nodes = found.nodes + Nodes{found.first};
    auto call = found.first->given;
    if (!call || found.second != nullptr || editor_.obstacle(nodes) || (editor_.is_exact && !found.is_exact))
      return false;
    if (is_named(found.first, {"conv1d", "conv2d", "conv3d"})) {
      if ((*call)["bias"].is_none() || editor_.backend == Backend::inductor) return false;
      if (editor_.backend == Backend::training && !found.form.gated && graph_.holds("is_planar_depthwise", found.first))
        return false;
      Rewrite rewrite = rewrite_for(found, "convolution's bias + ");
      rewrite.is_exact &= editor_.is_exact;
      const List arguments = List{found.dim, form, editor_.is_exact} + call->values;
      editor_.replace(rewrite, nodes, {"convolved", arguments, {(*call)["bias"]}});
      return true;
    }
    if (found.first->name != "add" || !std::ranges::all_of(call->values, &Value::node)) return false;
    for (int order = 0; order < 2; ++order, std::ranges::reverse(call->values)) {
      const List arguments = call->values + List{found.dim, form};
      if (!graph_.ask("is_bias", arguments).is_true()) continue;
      editor_.replace(rewrite_for(found, "bias + "), nodes, {"biased", arguments, call->values});
      return true;
    }
    return false;
  }

  void alone(const FoundEpilogue& found, const Value& form) {
    // Eager runs one kernel too.
    if (!found.form.gated && found.nodes.size() == 1 && found.form.activation != "softsign") return;
    const Rewrite rewrite = rewrite_for(found);
    const List operands{found.first, found.second};
    if (found.second != nullptr && !graph_.ask("are_alike", operands).is_true())
      return editor_.miss(rewrite, found.nodes, {"the value and the gate differ in shape, layout or dtype"});
    if (!editor_.allows(rewrite, found.nodes)) return;
    editor_.replace(rewrite, found.nodes,
                    found.second != nullptr ? Replacement{"paired", operands + List{form}, operands}
                                            : Replacement{"biased", operands + List{found.dim, form}, operands});
  }

  Editor& editor_;
  Graph& graph_;
  std::map<const Node*, Forms> forms_;  // of the MLPs that have been put in
};

}  // namespace

void rewrite_layers(Editor& editor, const List& patterns) {
  Layers layers(editor);
  layers.rewrite_epilogues(patterns);
  for (Node* node : editor.graph.nodes()) layers.join(node);
  for (Node* node : editor.graph.nodes()) layers.write_into_concatenation(node);
}

}  // namespace epifuse::graph
