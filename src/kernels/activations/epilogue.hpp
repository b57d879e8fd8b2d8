// An epilogue and its gradient on a batch of lanes. Every kernel, on the GPU and the CPU, calls these.
// The activation is chosen at run time, once per batch.
#pragma once

#include "epifuse/epilogue.hpp"
#include "kernels/activations/activations.hpp"

namespace epifuse {

template <class A, class... Members>
constexpr Activation place_of(activations::List<Members...> /*all*/) {
  int place = 0;
  static_cast<void>(((std::is_same_v<A, Members> || (++place, false)) || ...));
  return Activation{place};
}

template <class A>
inline constexpr Activation kActivation = place_of<A>(activations::All{});

// Calls visitor(A{}) for the member A that `id` names, and says whether there was one.
template <class... Members, class Visitor>
EPIFUSE_INLINE bool visit(activations::List<Members...> /*candidates*/, Activation id, Visitor visitor) {
  return ((id == kActivation<Members> && (visitor(Members{}), true)) || ...);
}

// A caller that has already chosen pays for no second choice.
template <class A>
struct Chosen {};

template <class A, class Visitor>
EPIFUSE_INLINE void visit(Chosen<A> /*chosen*/, Activation /*id*/, Visitor visitor) {
  visitor(A{});
}

inline bool has_fast_value(const Epilogue& epilogue) {
  return visit(activations::FastValues{}, epilogue.value_activation, [](auto) {});
}

template <class Candidates, class V, int N>
EPIFUSE_INLINE void activate(Activation id, V (&z)[N]) {
  visit(Candidates{}, id, [&](auto activation) {
    EPIFUSE_UNROLL
    for (int i = 0; i < N; ++i) z[i] = activation.forward(z[i]);
  });
}

template <class Candidates, class V, int N>
EPIFUSE_INLINE void pull_back(Activation id, const V (&z)[N], float (&grad)[N * V::kLanes]) {
  using M = GradientMath<typename V::Element>;
  visit(Candidates{}, id, [&](auto activation) {
    EPIFUSE_UNROLL
    for (int i = 0; i < N * V::kLanes; ++i) {
      grad[i] = decltype(activation)::template backward<M>(z[i / V::kLanes][i % V::kLanes], grad[i]);
    }
  });
}

EPIFUSE_INLINE bool clamps(const Epilogue& epilogue) { return epilogue.clamp < INFINITY; }

// A comparison, not min and max, so that NaN comes through.
EPIFUSE_INLINE float bounded(float x, float limit) { return fabsf(x) > limit ? copysignf(limit, x) : x; }

template <class V, int N>
EPIFUSE_INLINE void clamp(float limit, V (&y)[N]) {
  EPIFUSE_UNROLL
  for (int i = 0; i < N; ++i) {
    y[i] = each([=](float x) { return bounded(x, limit); }, y[i]);
  }
}

// Leaves the result in x. `value` is used only if kGated, and is overwritten.
template <bool kGated, class Values = activations::FastValues, class V, int N>
EPIFUSE_INLINE void epilogue_forward(const Epilogue& epilogue, V (&x)[N], V (&value)[N]) {
  activate<activations::All>(epilogue.activation, x);
  if constexpr (kGated) {
    activate<Values>(epilogue.value_activation, value);
    EPIFUSE_UNROLL
    for (int i = 0; i < N; ++i) x[i] = value[i] * x[i];
    if (clamps(epilogue)) clamp(epilogue.clamp, x);
  }
}

// grad_x comes in as the result's gradient. `out` gets the result, always if kGated and else on request.
template <bool kGated, class Values = activations::FastValues, class Gates = activations::All, class V, int N>
EPIFUSE_INLINE void epilogue_backward(const Epilogue& epilogue, const V (&x)[N], const V (&value)[N], bool wants_out,
                                      V (&out)[N], float (&grad_x)[N * V::kLanes], float (&grad_value)[N * V::kLanes]) {
  constexpr int kLanes = V::kLanes;
  V gate[N], carried[N];
  EPIFUSE_UNROLL
  for (int i = 0; i < N; ++i) gate[i] = x[i];
  if (kGated || wants_out) activate<Gates>(epilogue.activation, gate);
  EPIFUSE_UNROLL
  for (int i = 0; i < N; ++i) out[i] = gate[i];
  if constexpr (kGated) {
    EPIFUSE_UNROLL
    for (int i = 0; i < N; ++i) carried[i] = value[i];
    activate<Values>(epilogue.value_activation, carried);
    EPIFUSE_UNROLL
    for (int i = 0; i < N; ++i) out[i] = carried[i] * gate[i];
    if (clamps(epilogue)) {
      const float limit = round_to<typename V::Element>(epilogue.clamp);
      EPIFUSE_UNROLL
      for (int i = 0; i < N * kLanes; ++i) grad_x[i] = fabsf(out[i / kLanes][i % kLanes]) <= limit ? grad_x[i] : 0.F;
      clamp(limit, out);
    }
    EPIFUSE_UNROLL
    for (int i = 0; i < N * kLanes; ++i) {
      grad_value[i] = grad_x[i] * gate[i / kLanes][i % kLanes];
      grad_x[i] *= carried[i / kLanes][i % kLanes];
    }
    pull_back<Values>(epilogue.value_activation, value, grad_value);
  }
  pull_back<Gates>(epilogue.activation, x, grad_x);
}

}  // namespace epifuse
