// Integer expressions of a thread's place in its grid. They are kept as sums, so that views cancel out and the
// elements of one thread are seen to lie side by side.
#pragma once

#include <compare>
#include <map>

#include "ir/layout.hpp"

namespace epifuse::program {

struct Term {
  int atom;
  Int factor;

  auto operator<=>(const Term&) const = default;
};

struct Index {
  Index() = default;
  Index(Whole auto number) : constant(number) {}

  static Index just(int atom);

  // The greatest common divisor of the factors, or 0 with none.
  [[nodiscard]] Int grain() const;
  [[nodiscard]] Int at(const Ints& atoms) const;

  auto operator<=>(const Index&) const = default;

  std::vector<Term> terms;  // by atom
  Int constant;
};

Index operator+(const Index& a, const Index& b);
Index operator*(Index a, Int factor);

using Coordinates = std::vector<Index>;

// What no sum can express. It takes values from 0 to `most`.
struct Atom {
  enum class Kind : std::uint8_t { given, picked, quotient, remainder, clamped };

  Kind kind;
  Index of;
  Int number;  // the divisor, or the count of values that it is clamped to
  Int most;
  bool varies;  // among the threads that share a row
};

// The first atoms of every kernel: threadIdx.x, threadIdx.y, blockIdx.x and the turn.
inline constexpr int kLane = 0, kTeam = 1, kBlock = 2, kTurn = 3;

struct Division {
  Index quotient, remainder;
};

// Coordinates have no negative factors, which is what lets their ranges be known.
class Indices {
 public:
  Index given(Int count, bool varies = false);
  // One that the kernel reads from memory.
  Index picked(Int count);
  Division divide(const Index& x, Int divisor);

  // x, clamped to [0, count) by a step that is there at every length, so that the source does not change with it.
  Index bounded(const Index& x, Int count);

  // x wherever that is in [0, count), and some value in that range elsewhere.
  Index within(const Index& x, Int count);

  // Where an element of a dense layout lies, from its place in memory.
  Coordinates locate(Index place, const Ints& shape, const Order& order);

  // Rewrites remainders by their quotients, which cancel wherever memory is contiguous. Factors may turn negative.
  Index address(const Layout& layout, const Coordinates& at);

  [[nodiscard]] Int most(const Index& x) const;
  [[nodiscard]] bool varies(const Index& x) const;

  // Fills in the atoms that follow from the given and picked ones.
  void evaluate(Ints& values) const;

  std::vector<Atom> atoms;

 private:
  Index atom(Atom::Kind kind, const Index& of, Int number);

  std::map<std::tuple<Atom::Kind, Int, Index>, int> known_;
};

Index place_in(const Layout& layout, const Coordinates& at);

// x = grain * coarse + fine, with fine in [0, grain). `grain` divides every factor.
Division factored(Index x, Int grain);

}  // namespace epifuse::program
