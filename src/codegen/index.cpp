#include "codegen/index.hpp"

#include <algorithm>
#include <numeric>

namespace epifuse::program {

Index Index::just(int atom) {
  Index index;
  index.terms.push_back({atom, 1});
  return index;
}

Int Index::grain() const {
  Int common = 0;
  for (const Term& term : terms) common = gcd(common, term.factor);
  return common;
}

Int Index::at(const Ints& atoms) const {
  Int sum = constant;
  for (const Term& term : terms) sum += term.factor * atoms[term.atom];
  return sum;
}

Index operator+(const Index& a, const Index& b) {
  Index sum(a.constant + b.constant);
  sum.terms.reserve(a.terms.size() + b.terms.size());
  auto other = b.terms.begin();
  for (Term term : a.terms) {
    while (other != b.terms.end() && other->atom < term.atom) sum.terms.push_back(*other++);
    if (other != b.terms.end() && other->atom == term.atom) term.factor += other++->factor;
    if (term.factor != 0) sum.terms.push_back(term);
  }
  sum.terms.insert(sum.terms.end(), other, b.terms.end());
  return sum;
}

Index operator*(Index a, Int factor) {
  if (factor == 0) return {};
  for (Term& term : a.terms) term.factor *= factor;
  a.constant *= factor;
  return a;
}

Index place_in(const Layout& layout, const Coordinates& at) {
  Index place(layout.offset);
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape[axis] > 1) place = place + at[axis] * layout.strides[axis];
  }
  return place;
}

Division factored(Index x, Int grain) {
  const Int fine = (x.constant % grain + grain) % grain;
  for (Term& term : x.terms) term.factor /= grain;
  x.constant = (x.constant - fine) / grain;
  return {std::move(x), fine};
}

Index Indices::given(Int count, bool varies) {
  atoms.push_back({Atom::Kind::given, {}, count, count - 1, varies});
  return count == 1 && atoms.size() <= kBlock ? Index{} : Index::just(static_cast<int>(atoms.size()) - 1);
}

Index Indices::picked(Int count) {
  atoms.push_back({Atom::Kind::picked, {}, count, count - 1, true});
  return Index::just(static_cast<int>(atoms.size()) - 1);
}

Index Indices::atom(Atom::Kind kind, const Index& of, Int number) {
  const auto [entry, is_new] = known_.try_emplace({kind, number, of}, static_cast<int>(atoms.size()));
  if (is_new)
    atoms.push_back({kind, of, number, kind == Atom::Kind::quotient ? most(of) / number : number - 1, varies(of)});
  return Index::just(entry->second);
}

Division Indices::divide(const Index& x, Int divisor) {
  Division result{x.constant / divisor, x.constant % divisor};
  for (const Term& term : x.terms) {
    if (term.factor % divisor == 0) {
      result.quotient.terms.push_back({term.atom, term.factor / divisor});
    } else {
      result.remainder.terms.push_back(term);
    }
  }
  if (most(result.remainder) < divisor) return result;
  const Int grain = gcd(result.remainder.grain(), divisor);
  const auto [coarse, fine] = factored(result.remainder, grain);
  return {result.quotient + atom(Atom::Kind::quotient, coarse, divisor / grain),
          atom(Atom::Kind::remainder, coarse, divisor / grain) * grain + fine};
}

Index Indices::bounded(const Index& x, Int count) { return atom(Atom::Kind::clamped, x, count); }

Index Indices::within(const Index& x, Int count) {
  if (x.terms.empty()) return std::clamp<Int>(x.constant, 0, count - 1);
  if (x.constant >= 0 && most(x) < count) return x;
  const Int grain = x.grain();
  const auto [coarse, fine] = factored(x, grain);
  if (fine.constant >= count) return {};
  const Int steps = ceil_div(count - fine.constant, grain);
  return steps == 1 ? fine : bounded(coarse, steps) * grain + fine;
}

Coordinates Indices::locate(Index place, const Ints& shape, const Order& order) {
  Coordinates at(shape.size());
  auto left = std::ranges::count_if(shape, [](Int size) { return size > 1; });
  for (const int axis : order) {
    if (shape[axis] == 1) continue;
    if (--left == 0) {
      at[axis] = std::move(place);
      break;
    }
    Division parts = divide(place, shape[axis]);
    place = std::move(parts.quotient);
    at[axis] = std::move(parts.remainder);
  }
  return at;
}

Index Indices::address(const Layout& layout, const Coordinates& at) {
  Index place = place_in(layout, at);
  const auto is_remainder = [&](const Term& term) { return atoms[term.atom].kind == Atom::Kind::remainder; };
  for (;;) {
    const auto found = std::ranges::find_if(place.terms, is_remainder);
    if (found == place.terms.end()) return place;
    const Int factor = found->factor;
    const Atom remainder = atoms[found->atom];
    place.terms.erase(found);
    place = place +
            (remainder.of + atom(Atom::Kind::quotient, remainder.of, remainder.number) * -remainder.number) * factor;
  }
}

Int Indices::most(const Index& x) const {
  Int sum = x.constant;
  for (const Term& term : x.terms) sum += term.factor * atoms[term.atom].most;
  return sum;
}

bool Indices::varies(const Index& x) const {
  return std::ranges::any_of(x.terms, [&](const Term& term) { return atoms[term.atom].varies; });
}

void Indices::evaluate(Ints& values) const {
  values.resize(atoms.size());
  for (std::size_t id = 0; id < atoms.size(); ++id) {
    const Atom& each = atoms[id];
    const Int x = each.of.at(values);
    if (each.kind == Atom::Kind::quotient) values[id] = x / each.number;
    if (each.kind == Atom::Kind::remainder) values[id] = x % each.number;
    if (each.kind == Atom::Kind::clamped) values[id] = std::clamp<Int>(x, 0, each.number - 1);
  }
}

}  // namespace epifuse::program
