#include "passes/gradient_layouts.hpp"

#include <algorithm>

#include "ir/pointwise.hpp"
#include "passes/derive.hpp"

namespace epifuse::program {
namespace {

// An operator's first operand has the most say in its result's layout. Eager's formulas start with the gradient, but
// for these.
constexpr std::array<std::string_view, 11> kGradientComesLast = {
    "erf",       "relu",      "relu_keeping_zeros", "leaky_relu",  "maximum", "minimum",
    "clamp_min", "clamp_max", "clamp_above",        "clamp_below", "where"};

class Follower {
 public:
  Follower(Program& backward, std::span<const int> copies) : backward_(backward), copies_(copies) {}

  int model(Model rule, std::vector<int> inputs) { return add("model", std::move(inputs), {size_for(rule)}); }

  // Of operand `at` of the forward's node `id`, before autograd sums and casts it.
  int gradient_of(const Node& own, int id, int at, int g) {
    const int x = copies_[own.inputs[at]];
    switch (own.op) {
      case Op::reshape:
      case Op::unsqueeze:
        return add("reshaped_as", {g, x});
      case Op::permute:
        return add("permute", {g}, inverse_of(own.sizes));
      case Op::cat: {
        std::vector<int> inputs{g};
        for (const int part : own.inputs) inputs.push_back(copies_[part]);
        return add("part", inputs, {own.sizes[0], {at, false}});
      }
      case Op::scatter:
        return at == 0 ? model(Model::preserved, {copies_[id]}) : model(Model::contiguous, {x});
      case Op::pointwise:
        return through_row(own, at, g);
      case Op::sum:
      case Op::mean:
        return by_formula(own.op == Op::sum ? Derivation::sum : Derivation::mean, g, x);
      case Op::composite:
        return by_formula(static_cast<Derivation>(own.sizes[0].value), g, x);
      case Op::pad:
        return model(Model::preserved, {add("cropped", {g}, own.sizes)});
      case Op::batch_norm:
        return model(at == 0 && own.sizes[2].value != 0 ? Model::preserved : Model::contiguous, {x});
      case Op::expand:
      case Op::contiguous:
      case Op::copy:
      case Op::given:
        return g;
      default:
        return model(Model::contiguous, {x});
    }
  }

 private:
  int add(const char* name, std::vector<int> inputs, std::vector<Size> sizes = {}) {
    return backward_.add({name, Type::float32, std::move(inputs), std::move(sizes)});
  }

  int by_formula(Derivation formula, int g, int x) {
    switch (formula) {
      case Derivation::pooling:
        return model(Model::suggested, {x});
      case Derivation::upsampling:
        return model(Model::suggested, {g, x});
      case Derivation::sum:
        return model(Model::expanded, {g, x});
      case Derivation::mean:
        return model(Model::pointwise, {model(Model::expanded, {g, x})});
      default:
        return model(Model::contiguous, {x});
    }
  }

  int through_row(const Node& own, int at, int g) {
    const Row& row = gradient_row(own.row, at);
    if (row.formula == "g") return g;
    if (own.name == "masked_fill") return model(Model::contiguous, {g});
    if (own.name == "dropped") return model(Model::suggested, {g});
    std::vector<int> operands;
    for (int place = 0; place < kRows[own.row].shaping; ++place) {
      if (row.mentions(std::string_view("abc").substr(place, 1))) operands.push_back(copies_[own.inputs[place]]);
    }
    const bool comes_last = std::ranges::find(kGradientComesLast, own.name) != kGradientComesLast.end();
    operands.insert(comes_last ? operands.end() : operands.begin(), g);
    return model(Model::pointwise, operands);
  }

  Program& backward_;
  std::span<const int> copies_;
};

}  // namespace

std::vector<int> add_gradient_layouts(Program& backward, const Program& forward, std::span<const int> roles,
                                      std::span<const int> copies, const std::map<int, int>& seeds) {
  Follower follower(backward, copies);
  std::vector<int> models(forward.nodes.size(), kAbsent);
  for (const auto& [id, seed] : seeds) models[id] = seed;
  for (int id = static_cast<int>(models.size()) - 1; id >= 0; --id) {
    const Node& own = forward.nodes[id];
    // Eager has none of the steps inside a composite.
    for (int at = own.op == Op::composite ? 1 : 0; models[id] != kAbsent && at < std::ssize(own.inputs); ++at) {
      const int x = own.inputs[at];
      if (x == kAbsent || (roles[x] & kCarries) == 0 || !has_derivative(own, at)) continue;
      int g = follower.model(Model::summed, {follower.gradient_of(own, id, at, models[id]), copies[x]});
      if (forward.nodes[x].type != own.type) g = follower.model(Model::preserved, {g});
      models[x] = models[x] == kAbsent ? g : follower.model(Model::pointwise, {models[x], g});
    }
  }
  return models;
}

}  // namespace epifuse::program
