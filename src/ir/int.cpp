#include "ir/int.hpp"

#include <cmath>
#include <numeric>

namespace epifuse::program {
namespace {

thread_local Tracer* tracer = nullptr;

bool is_test(Arithmetic how) { return how >= Arithmetic::less; }

}  // namespace

std::int64_t Int::rarer_result_of(Arithmetic how, std::int64_t a, std::int64_t b) {
  switch (how) {
    case Arithmetic::divide:
      return a / b;
    case Arithmetic::remainder:
      return a % b;
    case Arithmetic::shift_left:
      return a << b;
    case Arithmetic::shift_right:
      return a >> b;
    case Arithmetic::both_bits:
      return a & b;
    case Arithmetic::gcd:
      return std::gcd(a, b);
    case Arithmetic::bit_width:
      return static_cast<std::int64_t>(std::bit_width(static_cast<std::uint64_t>(a)));
    case Arithmetic::square_root:
      return static_cast<std::int64_t>(std::sqrt(a));
    case Arithmetic::float_quotient:
      return std::bit_cast<std::uint32_t>(static_cast<float>(a) / static_cast<float>(b));
    default:
      return a < b ? -1 : a > b ? 1 : 0;
  }
}

Int Int::traced(Arithmetic how, Int a, Int b, std::int64_t value) {
  return tracer == nullptr ? Int(value) : tracer->note(how, a, b, value);
}

std::optional<Sizes> Formula::results_for(std::span<const std::int64_t> inputs) const {
  Sizes values(steps_.size()), results(results_.size());
  for (std::size_t at = 0; at < steps_.size(); ++at) {
    const auto& [how, a, b, number] = steps_[at];
    if (how <= Arithmetic::input) {
      values[at] = how == Arithmetic::input ? inputs[number] : number;
    } else {
      // Steps are in the order in which they were taken, so the tests before a division still protect it.
      values[at] = Int::result_of(how, values[a], values[b]);
      if (is_test(how) && values[at] != number) return {};
    }
  }
  for (std::size_t at = 0; at < results.size(); ++at) results[at] = values[results_[at]];
  return results;
}

Tracer::Tracer() { tracer = this; }

Tracer::~Tracer() { tracer = nullptr; }

Int Tracer::input(std::size_t place, std::int64_t value) {
  Int x = value;
  x.step_ = add({.how = Arithmetic::input, .number = static_cast<std::int64_t>(place)});
  return x;
}

Formula Tracer::finish(std::span<const Int> results) {
  for (const Int& each : results) formula_.results_.push_back(step_of(each));
  return formula_;
}

int Tracer::step_of(Int x) {
  return x.step_ != Int::kPlain ? x.step_ : add({.how = Arithmetic::constant, .number = x.value_});
}

int Tracer::add(const Formula::Step& step) {
  const auto [entry, is_new] = known_.try_emplace({step.how, step.a, step.b, step.number}, formula_.steps_.size());
  if (is_new) formula_.steps_.push_back(step);
  return entry->second;
}

Int Tracer::note(Arithmetic how, Int a, Int b, std::int64_t value) {
  const auto is = [](Int x, std::int64_t number) { return x.step_ == Int::kPlain && x.value_ == number; };
  if (how == Arithmetic::add || how == Arithmetic::multiply) {
    const std::int64_t idle = how == Arithmetic::multiply ? 1 : 0;
    if (is(a, idle) || is(b, idle)) return is(a, idle) ? b : a;
    if (how == Arithmetic::multiply && (is(a, 0) || is(b, 0))) return 0;
  }
  Int result = value;
  if (is_test(how) && a.step_ == b.step_) return result;
  const int step = add({how, step_of(a), step_of(b), is_test(how) ? value : 0});
  if (!is_test(how)) result.step_ = step;
  return result;
}

}  // namespace epifuse::program
