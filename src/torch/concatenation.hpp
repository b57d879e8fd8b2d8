// A result that is to be concatenated along its last axis, and so is written straight into its place.
#pragma once

#include "torch/call.hpp"

namespace epifuse::binding {

struct Neighbours {
  std::span<const Tensor> before, after;
};

class Concatenation {
 public:
  // The result has the dtype and leading sizes of `x`, and this width.
  Concatenation(const Call& call, const Neighbours& neighbours, const View& x, std::int64_t width);

  [[nodiscard]] const View& place() const { return place_; }

  // Copies the neighbours in, and gives the whole.
  [[nodiscard]] Tensor finish() const;

 private:
  const Call& call_;
  Tensor whole_;
  View place_;
  std::vector<Elementwise> copies_;
};

}  // namespace epifuse::binding
