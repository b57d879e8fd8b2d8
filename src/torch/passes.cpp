// How Python runs a pass over one of Dynamo's graphs, through ctypes.
#include "passes/passes.hpp"

#include "torch/call.hpp"

using namespace epifuse::graph;

// Python is asked for the pass's name and options, and told its result. Returns why it failed, or null.
EPIFUSE_EXPORT const char* epifuse_run_pass(Python python) {
  return epifuse::binding::problem_of([&] {
    const std::map<std::string, Value (*)(Graph&, const List&)> passes{
        {"ends_in_epilogue", ends_in_epilogue},   {"match", match},
        {"remove_idle_casts", remove_idle_casts}, {"spell_out_casts", spell_out_casts},
        {"cut_for_inference", cut_for_inference}, {"cut_for_training", cut_for_training}};
    Graph graph(python);
    const Value task = graph.ask("task");
    graph.ask("finish", {passes.at(task.at(0).text())(graph, task.at(1).list())});
  });
}
