#include "kernels/activations/epilogue.hpp"

namespace epifuse {
namespace {

template <class... Members>
Activation find(activations::List<Members...> /*all*/, std::string_view name) {
  Activation found{-1};
  static_cast<void>(((name == Members::kName && (found = kActivation<Members>, true)) || ...));
  return found;
}

}  // namespace

Activation activation(std::string_view name) { return find(activations::All{}, name); }

}  // namespace epifuse
