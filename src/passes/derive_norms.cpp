#include <algorithm>

#include "passes/deriver.hpp"

namespace epifuse::program {

int Deriver::row_norm(const Node& own) {
  int x = add("contiguous", node(own.inputs[0]).type, {own.inputs[0]}, {kZero, kZero});
  if (own.op == Op::layer_norm) x = wide("sub", {x, row_total(x, true)});
  const int variance = row_total(wide("square", {x}), true);
  int y = wide("mul", {x, wide("rsqrt", {wide("add", {variance, constant(own.scalars[0])})})});
  if (own.inputs[1] != kAbsent) y = wide("mul", {y, own.inputs[1]});
  return own.op == Op::layer_norm && own.inputs[2] != kAbsent ? wide("add", {y, own.inputs[2]}) : y;
}

int Deriver::batch_norm(const Node& own) {
  const auto along_channels = [&](int place) {
    int vector = own.inputs[place];
    for (auto rank = own.sizes[1].value; vector != kAbsent && rank > 2; --rank)
      vector = add("unsqueeze", node(vector).type, {vector}, {kOne});
    return vector;
  };
  const int x = own.inputs[0], mean = along_channels(1), variance = along_channels(2);
  const int gain = along_channels(3), shift = along_channels(4);
  return channel_norm(own, {x, own.inputs[3], own.inputs[4], gain, shift, mean, own.sizes[2].value != 0, x}, mean,
                      variance);
}

// In four axes: the batch, the groups, their channels and the pixels.
int Deriver::group_norm(const Node& own) {
  const Size groups = own.sizes[0], batch = own.sizes[2], width = own.sizes[3], pixels = own.sizes[4];
  const auto shaped = [&](int place, const std::vector<Size>& shape) {
    const int given = own.inputs[place];
    return given == kAbsent ? kAbsent : add("reshape", node(given).type, {given}, shape);
  };
  const int x = shaped(0, {batch, groups, width, pixels}), moments = wide("group_moments", {x}, {groups});
  const auto moment = [&](std::int64_t which) {
    const int column = wide("slice", {moments}, {{2, false}, {which, false}, {which + 1, false}, kOne});
    return wide("unsqueeze", {column}, {{3, false}});
  };
  const int channels = add("slice", node(x).type, {x}, {{3, false}, kZero, kOne, kOne});
  const int mean = moment(0), variance = moment(1);
  const int gain = shaped(1, {groups, width, kOne}), shift = shaped(2, {groups, width, kOne});
  const std::vector<int>& given = own.inputs;
  return channel_norm(own, {given[0], given[1], given[2], gain, shift, channels, true, x}, mean, variance);
}

// `norm.centred` is as yet x.
int Deriver::channel_norm(const Node& own, ChannelNorm norm, int mean, int variance) {
  norm.scale = wide("rsqrt", {wide("add", {variance, constant(own.scalars[0])})});
  norm.centred = wide("sub", {norm.centred, mean});
  int y = wide("mul", {norm.centred, norm.scale});
  norm.channels = wide("copy", {norm.channels, norm.channels});  // so that the sums stay in float32
  if (norm.gain != kAbsent) y = wide("mul", {y, norm.gain});
  if (norm.shift != kAbsent) y = wide("add", {y, norm.shift});
  y = wide("reshaped_as", {y, norm.x});
  y = add("copy", own.type, {y, y});
  carries_[y] = carries(norm.x) || carries(norm.weight) || carries(norm.bias);
  norms_[y] = norm;
  return y;
}

// Two sums over the pixels serve the parameters and both statistics.
void Deriver::go_back_through(const ChannelNorm& norm, int g) {
  g = wide("reshaped_as", {g, norm.centred});
  const int plain = wide("summed", {g, norm.channels}, {kZero});
  const int unscaled = wide("summed", {wide("mul", {g, norm.centred}), norm.channels}, {kZero});
  const int weighted = wide("mul", {unscaled, norm.scale});
  for (const auto& [parameter, sums] : {std::pair(norm.weight, weighted), std::pair(norm.bias, plain)}) {
    if (!carries(parameter)) continue;
    const int shaped = wide("summed", {sums, norm.gain != kAbsent ? norm.gain : norm.shift}, {kZero});
    give(parameter, wide("reshaped_as", {shaped, parameter}));
  }
  if (!carries(norm.x)) return;
  const auto times_gain = [&](int x) { return norm.gain == kAbsent ? x : wide("mul", {x, norm.gain}); };
  const auto mean_of = [&](int sums) {
    return wide("averaged", {wide("summed", {times_gain(sums), norm.scale}, {kZero}), norm.centred});
  };
  g = times_gain(g);
  if (norm.follows_x) {
    const int shift = mean_of(plain), slope = wide("mul", {mean_of(weighted), norm.scale});
    g = wide("sub", {g, wide("addcmul", {shift, norm.centred, slope})});
  }
  give(norm.x, wide("reshaped_as", {wide("mul", {g, norm.scale}), norm.x}));
}

// From its result, which is read if it was kept.
int Deriver::through_softmax(int id, int g) {
  const int y = kept_or_own(id);
  if (node(id).op == Op::softmax) return wide("mul", {wide("sub", {g, row_total(wide("mul", {g, y}), false)}), y});
  const int total = row_total(g, false);
  return wide("sub", {g, wide("mul", {wide("exp", {y}), total})});
}

}  // namespace epifuse::program
