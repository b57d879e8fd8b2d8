// The one matcher. Its steps, in the order in which they run.
#pragma once

#include "passes/match/editor.hpp"

namespace epifuse::graph {

// A sinusoidal timestep embedding.
void rewrite_embeddings(Editor& editor);

// What sequence models do between their linear layers. Only the rewrite of a convolution alone is exact.
void rewrite_convolutions(Editor& editor);

// Each epilogue together with what comes before it, and layers that follow one another as MLPs.
void rewrite_layers(Editor& editor, const List& patterns);

// Linear layers on one input.
void merge_linears(Editor& editor);

// An MLP that trains on a normed convolution's result makes it again in backward.
void save_no_convolutions(Editor& editor);

// A cross-entropy of logits that were widened for it alone.
void rewrite_cross_entropies(Editor& editor);

// One with a matrix and a vector, which is not all that F.linear takes.
struct Linear {
  Node *node, *input, *weight, *bias;
};

std::optional<Linear> match_linear(Node* node);

// We would keep the input itself, unless its weight is frozen or autocast copies it.
bool would_save_too_much(Editor& editor, const Linear& linear, Node* last);

inline constexpr Reason kSavesACopy{"eager saves a copy of its input, which may be edited later"};

}  // namespace epifuse::graph
