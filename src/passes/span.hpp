// A span is a run of calls that autograd sees as one node. This splits it into a forward and a backward program.
//
// An item that has an input stands for that value, which its call passes on. Such items come last.
#pragma once

#include <functional>

#include "passes/derive.hpp"

namespace epifuse::program {

// `roles` are of a call's places: its inputs, and then its items. Given kWanted and kSeeded, it adds the others, and
// returns the sizes that the backward call takes after the forward's.
using DeriveCall = std::function<std::vector<std::int64_t>(int call, std::span<int> roles)>;

// `roles` come with kWanted on inputs, and kKept on the span's results. They leave with kCarries, kRead on what must be
// saved, and kMeasured on what backward needs the layout of.
//
// The program gives the items that are results or saved, in order, and then one tensor that notes those layouts. Each
// call's sizes start with a list of flags: which inputs are wanted.
Program forward_of(const Program& span, std::span<int> roles, const DeriveCall& derive);

// `roles` are as `forward_of` left them, with kSeeded on some results. They leave with kAnswered.
//
// The program takes the seeds, the notes, the saved items and the saved inputs, and gives the answers: each list in
// order. A backward call takes a seed for each item, and then the value or layout at each place, if it needs them. Its
// sizes start with a list of flags: which inputs it answers.
Program backward_of(const Program& span, std::span<int> roles, const DeriveCall& derive);

}  // namespace epifuse::program
