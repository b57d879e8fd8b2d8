// The passes over Dynamo's graph, in the order in which they run. Each takes the options that Python gives it.
#pragma once

#include "ir/graph.hpp"

namespace epifuse::graph {

// Whether the graph's result is an activation or a gate. It takes the activations' patterns.
Value ends_in_epilogue(Graph& graph, const List& options);

// Puts in what the prebuilt kernels compute. It takes those patterns, whether to be exact, and the backend.
Value match(Graph& graph, const List& options);

// Takes away the casts, and the regions of autocast, that change nothing. It takes whether autocast is on.
Value remove_idle_casts(Graph& graph, const List& options);

// Spells out autocast's casts. It takes whether the graph trains, and how many elements of weights to cast at once.
Value spell_out_casts(Graph& graph, const List& options);

// Puts a program in place of each run of nodes that gains by it, in a graph that needs no gradient.
Value cut_for_inference(Graph& graph, const List& options);

// Cuts chains, and joins them into spans. It takes how many elements keep a GPU busy, and whether to chain fewer too.
Value cut_for_training(Graph& graph, const List& options);

}  // namespace epifuse::graph
