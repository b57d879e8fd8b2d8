// Each norm and softmax, in `reduce` and pointwise operators. The steps are those of eager's kernels, in float32.
#include <limits>

#include "core/errors.hpp"
#include "ir/pointwise.hpp"
#include "ir/region.hpp"

namespace epifuse::program {

int Region::step(std::string_view row, int like, std::vector<int> operands) {
  const Layout& model = values[like].layout;
  const Layout layout = dense_layout(Type::float32, model.shape, row_major(model.rank()));
  return add({.op = Op::pointwise, .layout = layout, .inputs = std::move(operands), .row = row_named(row)});
}

int Region::inverse_deviation(int variance, double eps) {
  return step("rsqrt", variance, {step("add", variance, {variance, constant(eps)})});
}

int Region::along_channels(int vector, int rank, double otherwise) {
  if (vector == kAbsent) return constant(otherwise);
  Ints shape(rank - 1, 1);
  shape[0] = values[vector].layout.count();
  return reshape(vector, shape);
}

int Region::end_norm(int first_part, int last_part, Layout layout) {
  const int result = add({Op::copy, std::move(layout), {last_part}});
  for (int id = first_part; id < result; ++id) values[id].norm = result;
  return result;
}

int Region::norm(Value value) {
  const Layout x = values[value.inputs[0]].layout;
  classify(value.inputs[0], value.op == Op::group_norm ? x.count() / (x.shape[0] * value.sizes[0]) : x.width());
  const bool is_softmax = value.op == Op::softmax || value.op == Op::log_softmax;
  for (int& input : value.inputs) {
    if (input == kAbsent) continue;
    input = packed(input, row_major(values[input].layout.rank()));
    if (value.op != Op::group_norm && !is_softmax) require_aligned(input, 4);
  }
  if (value.op == Op::group_norm) value.inputs.push_back(group_moments(value.inputs[0], value.sizes[0]));
  const auto first_part = static_cast<int>(values.size());
  const int y = is_softmax ? softmax(value) : value.op == Op::group_norm ? group_norm(value) : row_norm(value);
  return end_norm(first_part, y, dense_layout(value.layout.type, x.shape, row_major(x.rank())));
}

int Region::row_norm(const Value& value) {
  const int x = value.inputs[0], weight = value.inputs[1];
  const bool centres = value.op == Op::layer_norm;
  const int variance = reduce(x, centres ? Combiner::variance : Combiner::mean_square, Summing::as_norm);
  const int centred = centres ? step("sub", x, {x, reduce(x, Combiner::mean, Summing::as_norm)}) : x;
  const int y = step("mul", x, {inverse_deviation(variance, value.scalar), centred});
  if (weight == kAbsent) return y;
  return centres && value.inputs[2] != kAbsent ? step("addcmul", x, {value.inputs[2], y, weight})
                                               : step("mul", x, {y, weight});
}

int Region::softmax(const Value& value) {
  const int x = value.inputs[0], most = reduce(x, Combiner::maximum, Summing::quickest);
  const int shifted = step("sub", x, {x, most}), term = step("exp", x, {shifted});
  const int total = reduce(term, Combiner::sum, is_backward ? Summing::quickest : Summing::as_softmax);
  if (value.op == Op::log_softmax) return step("sub", x, {shifted, step("log", total, {total})});
  const int share = step("div", x, {term, total});
  if (value.sizes[0] == 0) return share;
  const int is_masked = step("eq", most, {most, constant(-std::numeric_limits<double>::infinity())});
  return step("where", x, {is_masked, constant(0), share});
}

int Region::group_moments(int id, Int groups) {
  const Layout x = values[id].layout;
  const int rows = reshape(packed(id, row_major(x.rank())), {x.shape[0], groups, x.count() / (x.shape[0] * groups)});
  return reduce(rows, Combiner::moments, Summing::as_group_norm);
}

int Region::group_norm(const Value& value) {
  const int x = value.inputs[0], weight = value.inputs[1], bias = value.inputs[2];
  const Layout image = values[x].layout;
  require(image.count() > image.shape[0] * image.shape.at(1), "a group norm has one element for each channel");
  Ints channels(image.rank(), 1);
  channels[0] = image.shape[0], channels[1] = image.shape[1];
  const auto moment = [&](Int which) {
    const Layout column = sliced(values[value.inputs[3]].layout, 2, {which, 1, 1});
    const Ints groups{image.shape[0], value.sizes[0], image.shape[1] / value.sizes[0]};
    return reshape(view(value.inputs[3], broadcast(column, groups)), channels);
  };
  const Layout statistic =
      dense_layout(value.sizes[1] != 0 ? value.layout.type : Type::float32, channels, row_major(image.rank()));
  const int mean = add({Op::copy, statistic, {moment(0)}});
  int scale = add({Op::copy, statistic, {inverse_deviation(moment(1), value.scalar)}});
  if (weight == kAbsent && bias == kAbsent) return step("mul", x, {step("sub", x, {x, mean}), scale});
  if (weight != kAbsent) scale = step("mul", scale, {scale, along_channels(weight, image.rank(), 1)});
  const int shift = step("sub", scale, {along_channels(bias, image.rank(), 0), step("mul", scale, {scale, mean})});
  return step("addcmul", x, {shift, scale, x});
}

int Region::batch_norm(const Value& value) {
  const int x = value.inputs[0];
  const Layout image = values[x].layout;
  const bool is_cudnns = value.sizes[0] != 0, is_channels_last = looks_channels_last(image);
  const Order order = is_channels_last ? channels_last(image.rank()) : row_major(image.rank());
  require(is_dense(image, order), "a batch norm's input is neither contiguous nor channels-last");
  for (const int each : std::span(value.inputs).subspan(1))
    require(each == kAbsent || is_dense(values[each].layout, row_major(1)), "a batch norm's parameter is strided");
  classify(x, image.count() / image.shape[0]);

  const auto first_part = static_cast<int>(values.size());
  const auto given = [&](int place, double otherwise) {
    return along_channels(value.inputs[place], image.rank(), otherwise);
  };
  const int mean = given(1, 0), variance = given(2, 1), weight = given(3, 1), bias = given(4, 0);
  const int scale = inverse_deviation(variance, value.scalar);
  int y = kAbsent;
  if (is_cudnns && is_channels_last) {
    const int shift = step("addcmul", mean, {bias, step("mul", mean, {step("neg", mean, {mean}), weight}), scale});
    y = step("addcmul", x, {shift, x, step("mul", mean, {weight, scale})});
  } else {
    y = step("addcmul", x, {bias, step("mul", x, {weight, step("sub", x, {x, mean})}), scale});
    if (is_cudnns) y = step("add", x, {y, constant(0)});  // which gives no -0.0
  }
  return end_norm(first_part, y,
                  is_cudnns ? dense_layout(image.type, image.shape, order) : layout_like(image.type, image));
}

}  // namespace epifuse::program
