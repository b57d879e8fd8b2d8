#include "passes/span.hpp"

#include <algorithm>
#include <ranges>

namespace epifuse::program {
namespace {

// One of the span's calls, and what its derivative needs.
struct Derived {
  int call;
  std::size_t inputs;
  std::vector<int> places, roles;
  std::vector<std::int64_t> sizes;
};

class Splitter {
 public:
  Splitter(const Program& span, std::span<int> roles, const DeriveCall& derive)
      : span_(span), roles_(roles), derive_(derive), values_(roles.size(), kAbsent), layouts_(values_) {
    for (int id = 0; id < std::ssize(roles); ++id) {
      if (span.nodes[id].op == Op::call) calls_.push_back(id);
    }
  }

  Program forward() {
    note_what_carries();
    for (const Derived& each : going_back(kKept)) {
      for (std::size_t at = 0; at < each.places.size(); ++at) {
        if (each.places[at] != kAbsent) roles_[source_of(each.places[at])] |= each.roles[at] & (kRead | kMeasured);
      }
    }
    for (const int id : span_.inputs) values_[id] = add("input", id);
    for (const int call : calls_) repeat(call);
    std::vector<bool> is_result(roles_.size());
    for (const int id : ids_with(kKept | kRead)) is_result[source_of(id)] = true;
    std::vector<int> results, noted{values_[calls_.back() + 1]};
    for (const int id : ids_with(kMeasured)) noted.push_back(layouts_[id]);
    for (int id = 0; id < std::ssize(roles_); ++id) {
      if (is_result[id] && span_.nodes[id].op == Op::item) results.push_back(values_[id]);
    }
    results.push_back(add_call("note layouts", noted));
    program_.outputs = std::move(results);
    return std::move(program_);
  }

  Program backward() {
    std::vector<int> gradients(roles_.size(), kAbsent);
    for (const int id : ids_with(kSeeded)) gradients[id] = add("input", id);
    const int notes = program_.add({"input", Type::other});
    for (const Op op : {Op::item, Op::input}) {
      for (const int id : ids_with(kRead)) {
        if (span_.nodes[id].op == op) values_[id] = add("input", id);
      }
    }
    if (const std::vector<int> measured = ids_with(kMeasured); !measured.empty()) {
      program_.add({"call read layouts", Type::other, {notes}});
      for (const int id : measured) layouts_[id] = add("item", id);
    }
    for (const Derived& each : going_back(kSeeded)) go_back(each, gradients);
    for (const int id : span_.inputs) {
      if (gradients[id] == kAbsent) continue;
      program_.outputs.push_back(gradients[id]);
      roles_[id] |= kAnswered;
    }
    return std::move(program_);
  }

 private:
  [[nodiscard]] bool has(int id, int role) const { return id != kAbsent && (roles_[id] & role) != 0; }

  [[nodiscard]] std::vector<int> ids_with(int role) const {
    std::vector<int> ids;
    std::ranges::copy_if(std::views::iota(0, static_cast<int>(roles_.size())), std::back_inserter(ids),
                         [&](int id) { return has(id, role); });
    return ids;
  }

  [[nodiscard]] int source_of(int id) const {
    return id == kAbsent || span_.nodes[id].inputs.empty() ? id : source_of(span_.nodes[id].inputs[0]);
  }

  int add(const char* name, int like) { return program_.add({name, span_.nodes[like].type}); }

  int add_call(const std::string& name, std::vector<int> inputs) {
    program_.add({"call " + name, Type::other, std::move(inputs)});
    return program_.add({"item", Type::other});
  }

  [[nodiscard]] Derived places_of(int call) const {
    Derived made{call, span_.nodes[call].inputs.size(), span_.nodes[call].inputs};
    for (int id = call + 1; id < std::ssize(roles_) && span_.nodes[id].op == Op::item; ++id) made.places.push_back(id);
    for (std::size_t at = 0; at < made.places.size(); ++at)
      made.roles.push_back(at < made.inputs && has(made.places[at], kWanted | kCarries) ? kWanted : 0);
    return made;
  }

  void note_what_carries() {
    for (const int call : calls_) {
      Derived each = places_of(call);
      std::ranges::fill(std::span(each.roles).subspan(each.inputs), kSeeded);
      derive_(call, each.roles);
      for (std::size_t at = each.inputs; at < each.places.size(); ++at)
        roles_[each.places[at]] |= each.roles[at] & kCarries;
    }
  }

  // The calls that a gradient reaches, last first, from the values with this role.
  [[nodiscard]] std::vector<Derived> going_back(Role start) const {
    std::vector<bool> is_reached(roles_.size());
    for (const int id : ids_with(start)) is_reached[id] = has(id, kCarries);
    std::vector<Derived> reached;
    for (const int call : calls_ | std::views::reverse) {
      Derived each = places_of(call);
      bool is_seeded = false;
      for (std::size_t at = each.inputs; at < each.places.size(); ++at) {
        if (!is_reached[each.places[at]]) continue;
        each.roles[at] |= kSeeded;
        is_seeded = true;
      }
      if (!is_seeded) continue;
      each.sizes = derive_(call, each.roles);
      for (std::size_t at = 0; at < each.inputs; ++at) {
        if ((each.roles[at] & kAnswered) != 0) is_reached[each.places[at]] = true;
      }
      reached.push_back(std::move(each));
    }
    return reached;
  }

  // The call's node, with a flag for each input that has this role in front of its sizes.
  [[nodiscard]] Node with_flags(const Derived& each, Role role) const {
    Node node = span_.nodes[each.call];
    std::vector<Size> flags{{static_cast<std::int64_t>(each.inputs), false}};
    for (const int roles : std::span(each.roles).first(each.inputs)) flags.push_back({(roles & role) != 0, false});
    node.sizes.insert(node.sizes.begin(), flags.begin(), flags.end());
    return node;
  }

  void repeat(int call) {
    const Derived each = places_of(call);
    Node node = with_flags(each, kWanted);
    node.name += " forward";
    for (int& input : node.inputs) input = input == kAbsent ? kAbsent : values_[input];
    program_.add(std::move(node));
    for (const int id : std::span(each.places).subspan(each.inputs))
      values_[id] = source_of(id) == id ? add("item", id) : values_[source_of(id)];
    for (const int id : each.places) {
      if (has(id, kMeasured) && layouts_[id] == kAbsent) layouts_[id] = add_call("layout", {values_[id]});
    }
  }

  void go_back(const Derived& each, std::vector<int>& gradients) {
    Node node = with_flags(each, kAnswered);
    node.name += " backward";
    for (const std::int64_t size : each.sizes) node.sizes.push_back({size, false});
    node.inputs.clear();
    for (const int id : std::span(each.places).subspan(each.inputs)) node.inputs.push_back(gradients[id]);
    for (std::size_t at = 0; at < each.places.size(); ++at) {
      const int id = source_of(each.places[at]), needs = id == kAbsent ? 0 : each.roles[at] & (kRead | kMeasured);
      node.inputs.push_back(needs == 0                                 ? kAbsent
                            : needs == kMeasured && has(id, kMeasured) ? layouts_[id]
                                                                       : values_[id]);
    }
    program_.add(std::move(node));
    std::vector<std::pair<int, int>> answers;
    for (std::size_t at = 0; at < each.inputs; ++at) {
      if ((each.roles[at] & kAnswered) != 0) answers.emplace_back(each.places[at], add("item", each.places[at]));
    }
    // As in autograd, the first to arrive gives the sum its strides.
    for (const auto& [id, answer] : answers)
      gradients[id] = gradients[id] == kAbsent ? answer : add_call("accumulate", {gradients[id], answer});
  }

  const Program& span_;
  std::span<int> roles_;
  const DeriveCall& derive_;
  Program program_;
  std::vector<int> calls_;
  std::vector<int> values_, layouts_;  // from the span's nodes to the new program's
};

}  // namespace

Program forward_of(const Program& span, std::span<int> roles, const DeriveCall& derive) {
  return Splitter(span, roles, derive).forward();
}

Program backward_of(const Program& span, std::span<int> roles, const DeriveCall& derive) {
  return Splitter(span, roles, derive).backward();
}

}  // namespace epifuse::program
