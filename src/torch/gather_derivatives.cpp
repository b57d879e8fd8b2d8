// The gathers of a span whose source wants a gradient. That is PyTorch's own scatter, so it repeats wherever eager's
// does. The inputs are the indices and the source. The size is the axis, or an embedding's row that gets no gradient.
#include "torch/derivatives.hpp"
#include "torch/eager.hpp"

namespace epifuse::binding {
namespace {

using namespace program;
using eager::dispatch;

Tensor zeros_for(const Tensor& grad, const Tensor& source) { return torch::stable::new_zeros(grad, source.sizes()); }

MaybeTensors along(Int axis, const Tensor& indices) {
  MaybeTensors entries(axis);
  entries.emplace_back(indices);
  return entries;
}

struct Embedding {
  static Tensor forward(const Tensor& table, Int /*skipped*/, const Tensor& indices) {
    return dispatch("aten::embedding", "", table, indices, Int{-1}, false, false);
  }
  static Tensor backward(const Tensor& grad, const Tensor& table, Int skipped, const Tensor& indices) {
    return dispatch("aten::embedding_dense_backward", "", grad, indices, table.size(0), skipped, false);
  }
};

struct IndexSelect {
  static Tensor forward(const Tensor& source, Int axis, const Tensor& indices) {
    return dispatch("aten::index_select", "", source, axis, indices);
  }
  static Tensor backward(const Tensor& grad, const Tensor& source, Int axis, const Tensor& indices) {
    return dispatch("aten::index_select_backward", "", grad, source.sizes(), axis, indices);
  }
};

struct Gather {
  static Tensor forward(const Tensor& source, Int axis, const Tensor& indices) {
    return dispatch("aten::gather", "", source, axis, indices, false);
  }
  static Tensor backward(const Tensor& grad, const Tensor& source, Int axis, const Tensor& indices) {
    return dispatch("aten::scatter_add_", "", zeros_for(grad, source), axis, indices, grad);
  }
};

struct Index {
  static Tensor forward(const Tensor& source, Int axis, const Tensor& indices) {
    return dispatch("aten::index", "Tensor", source, along(axis, indices));
  }
  // It adds, and need not check the indices again.
  static Tensor backward(const Tensor& grad, const Tensor& source, Int axis, const Tensor& indices) {
    return dispatch("aten::_index_put_impl_", "", zeros_for(grad, source), along(axis, indices), grad, true, true);
  }
};

template <class Form>
Tensors forward(Arguments& arguments) {
  arguments.next<Sizes>();
  const Tensors given = arguments.next_few<Tensor>(2);
  return {eager::alias(Form::forward(given[1], arguments.next<Int>(), given[0]))};
}

void roles(Places places) {
  if (!has(places.inputs[1], kWanted)) return;
  places.items[0] |= kCarries;
  if (!has(places.items[0], kSeeded)) return;
  places.inputs[0] |= kRead;
  places.inputs[1] |= kMeasured | kAnswered;
}

template <class Form>
Tensors backward(Arguments& arguments) {
  const Given given(arguments);
  return {
      Form::backward(given.seeds[0].value(), given.inputs[1].value(), arguments.next<Int>(), given.inputs[0].value())};
}

template <class Form>
constexpr Differentiable row(std::string_view name) noexcept {
  return {name, forward<Form>, roles, backward<Form>};
}

}  // namespace

const Differentiable kEmbedding = row<Embedding>("embedding"), kIndexSelect = row<IndexSelect>("index_select"),
                     kGather = row<Gather>("gather"), kIndex = row<Index>("index");

}  // namespace epifuse::binding
