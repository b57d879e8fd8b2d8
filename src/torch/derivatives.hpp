// The calls that a span may hold, each with its derivative. src/passes/span.hpp says how their arguments lie, and
// python/epifuse/_program/span_calls.py lays out the rest.
#pragma once

#include "torch/calls.hpp"

namespace epifuse::binding {

// Finds a row of a span's forward or backward program.
const CallRow* span_row(std::string_view name);

// Adds the roles of a product's or a cast's places. A chain's come from `derive`.
void add_roles(const program::Node& call, std::span<int> roles);

}  // namespace epifuse::binding
