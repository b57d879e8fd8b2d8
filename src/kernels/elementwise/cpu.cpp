// The CPU kernel. It works on a batch of each operand at a time, in fixed-size loops that the compiler vectorises.
#include <algorithm>
#include <functional>

#include "kernels/activations/epilogue.hpp"
#include "kernels/elementwise/batch.hpp"
#include "kernels/elementwise/kernels.hpp"
#include "kernels/elementwise/tables.hpp"

namespace epifuse::cpu {
namespace {

// A stretch of the innermost axis.
struct Run {
  std::int64_t offsets[kSlots];
  std::int64_t channel;  // of its first element
  int length;
};

// Accesses come in bursts, with arithmetic between, and the hardware does not fetch far enough ahead for that.
template <class T>
void prefetch_after(const T* batch) {
  constexpr std::size_t kBytes = kBatch * sizeof(T);
  constexpr std::size_t kAhead = 8192;
  for (std::size_t byte = 0; byte < kBytes; byte += 64) prefetch(batch, kAhead + byte);
}

// A whole batch: where it lies if it can be read there, and else in `spare`.
template <class T>
const T* fetch(const T* from, std::int64_t stride, int length, T (&spare)[kBatch]) {
  if (stride == 1 && length == kBatch) {
    prefetch_after(from);
    return from;
  }
  const T first = *from;
  for (T& each : spare) each = first;
  for (int i = 1; stride != 0 && i < length; ++i) spare[i] = from[i * stride];
  return spare;
}

template <class T>
class Batches {
 public:
  Batches(const Walk& walk, const Run& run)
      : walk_(walk), run_(run), strides_(walk.strides[walk.rank - 1]), along_(walk.channel_axis == walk.rank - 1) {}

  // The batch with its bias added. It may be put in `spare`.
  const T* read(Slot slot, const Scalars& bias, T (&spare)[kBatch]) const {
    const T* from = static_cast<const T*>(walk_.data[slot]) + run_.offsets[slot];
    if (bias.data == nullptr) return fetch(from, strides_[slot], run_.length, spare);
    T gathered[kBatch];
    T added[kBatch];
    combine(fetch(from, strides_[slot], run_.length, gathered),
            fetch(static_cast<const T*>(bias.data) + run_.channel * bias.stride, along_ ? bias.stride : 0, run_.length,
                  added),
            spare, std::plus{});
    return spare;
  }

  void read(Slot slot, const Scalars& bias, One<T> (&to)[kBatch]) const {
    T spare[kBatch];
    const T* stored = read(slot, bias, spare);
    for (int i = 0; i < kBatch; ++i) to[i].value = widen(stored[i]);
  }

  // Calls make(to), which fills a whole batch.
  template <class Make>
  void fill(Slot slot, const Make& make) const {
    T spare[kBatch];
    const bool in_place = strides_[slot] == 1 && run_.length == kBatch;
    T* to = static_cast<T*>(walk_.data[slot]) + run_.offsets[slot];
    if (in_place) prefetch_after(to);
    make(in_place ? to : spare);
    if (!in_place) write(slot, [&](int i) { return spare[i]; });
  }

  template <class Element>
  void write(Slot slot, const Element& element) const {
    if (walk_.data[slot] == nullptr) return;
    T* to = static_cast<T*>(walk_.data[slot]) + run_.offsets[slot];
    if (strides_[slot] == 1 && run_.length == kBatch) {
      for (int i = 0; i < kBatch; ++i) to[i] = element(i);
    } else {
      for (int i = 0; i < run_.length; ++i) to[i * strides_[slot]] = element(i);
    }
  }

  // Leaves `grad` spoilt.
  void add_to(double* sums, float (&grad)[kBatch]) const {
    sums += run_.channel;
    if (along_) {
      for (int i = 0; i < run_.length; ++i) sums[i] += grad[i];
      return;
    }
    std::fill(grad + run_.length, grad + kBatch, 0.F);
    for (int half = kBatch / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) grad[i] += grad[i + half];
    }
    *sums += grad[0];
  }

 private:
  const Walk& walk_;
  const Run& run_;
  const std::int64_t* strides_;
  bool along_;
};

template <class T>
struct Tables {
  const T* x = nullptr;
  const T* value = nullptr;
};

template <class T>
void apply(Activation id, const T* table, const T* __restrict from, T* __restrict to) {
  if (id == Activation{}) {
    for (int i = 0; i < kBatch; ++i) to[i] = from[i];
  } else if (id == kActivation<activations::Relu>) {  // it only selects, which is faster than a lookup
    for (int i = 0; i < kBatch; ++i) to[i] = is_at_most_zero(from[i]) ? T{} : from[i];
  } else {
    for (int i = 0; i < kBatch; ++i) to[i] = table[static_cast<std::uint16_t>(from[i])];
  }
}

void apply(Activation id, const float* /*no table*/, const float* __restrict from, float* __restrict to) {
  visit(activations::All{}, id, [&](auto activation) {
    for (int i = 0; i < kBatch; ++i) to[i] = activation.forward(One<float>{from[i]}).value;
  });
}

template <class T>
void forward(const Walk& walk, const Run& run, Tables<T> tables) {
  const Batches<T> batches(walk, run);
  const Epilogue& epilogue = walk.epilogue;
  T spare[kBatch];
  const T* x = batches.read(kX, walk.bias, spare);
  if (!walk.gated()) return batches.fill(kOut, [&](T* to) { apply(epilogue.activation, tables.x, x, to); });

  T gate[kBatch];
  T carried[kBatch];
  apply(epilogue.activation, tables.x, x, gate);
  const T* value = batches.read(kValue, walk.value_bias, spare);
  if (epilogue.value_activation != Activation{}) {
    apply(epilogue.value_activation, tables.value, value, carried);
    value = carried;
  }
  const float limit = epilogue.clamp;
  batches.fill(kOut, [&](T* to) {
    if (!clamps(epilogue)) return combine(value, gate, to, std::multiplies{});
    combine(value, gate, to, [=](float a, float b) { return bounded(a * b, limit); });
  });
}

template <class T>
void backward(const Walk& walk, const Run& run, double* sums, double* value_sums) {
  const Batches<T> batches(walk, run);
  One<T> x[kBatch];
  One<T> value[kBatch];
  One<T> out[kBatch];
  float grad_x[kBatch];
  float grad_value[kBatch];
  batches.read(kGradOut, {}, x);
  for (int i = 0; i < kBatch; ++i) grad_x[i] = x[i].value;
  batches.read(kX, walk.bias, x);
  if (walk.gated()) {
    batches.read(kValue, walk.value_bias, value);
    epilogue_backward<true, activations::All>(walk.epilogue, x, value, true, out, grad_x, grad_value);
    batches.write(kGradValue, [&](int i) { return narrow<T>(grad_value[i]); });
    if (walk.sums) batches.add_to(value_sums, grad_value);
  } else {
    epilogue_backward<false>(walk.epilogue, x, value, walk.data[kOut] != nullptr, out, grad_x, grad_value);
  }
  batches.write(kOut, [&](int i) { return narrow<T>(out[i].value); });
  batches.write(kGradX, [&](int i) { return narrow<T>(grad_x[i]); });
  if (walk.sums) batches.add_to(sums, grad_x);
}

// Calls body(run) for each batch of one block.
template <class Body>
void for_each_run(const Walk& walk, const TaskPlan& plan, std::int64_t block, const Body& body) {
  const int last = walk.rank - 1;
  const std::int64_t start = block % plan.blocks_per_row * TaskPlan::kBlock;
  Run run{};
  const auto advance = [&](int axis, std::int64_t steps) {
    for (int slot = 0; slot < kSlots; ++slot) run.offsets[slot] += steps * walk.strides[axis][slot];
    if (axis == walk.channel_axis) run.channel += steps;
  };
  std::int64_t row = block / plan.blocks_per_row;
  for (int axis = last - 1; axis >= 0; row /= walk.shape[axis--]) advance(axis, row % walk.shape[axis]);
  advance(last, start);
  for (auto left = std::min<std::int64_t>(walk.shape[last] - start, TaskPlan::kBlock); left > 0; left -= kBatch) {
    run.length = static_cast<int>(std::min<std::int64_t>(left, kBatch));
    body(run);
    advance(last, kBatch);
  }
}

template <class T>
void run_task(const Walk& walk, const TaskPlan& plan, std::int64_t task, double* partial) {
  double* sums = nullptr;
  double* value_sums = nullptr;
  if (walk.sums) {
    const std::int64_t channels = walk.shape[walk.channel_axis];
    sums = partial + task * channels;
    std::fill_n(sums, channels, 0.);
    if (walk.gated()) {
      value_sums = sums + plan.tasks * channels;
      std::fill_n(value_sums, channels, 0.);
    }
  }
  Tables<T> tables;
  if constexpr (sizeof(T) == 2) {
    const auto table = [&](Activation id) {
      return id == Activation{} || walk.data[kGradOut] != nullptr ? nullptr : table_of<T>(id).data();
    };
    tables = {table(walk.epilogue.activation), table(walk.epilogue.value_activation)};
  }
  const std::int64_t share = ceil_div(plan.blocks, plan.tasks);
  for (std::int64_t block = task * share; block < std::min(plan.blocks, (task + 1) * share); ++block) {
    for_each_run(walk, plan, block, [&](const Run& run) {
      if (walk.data[kGradOut] == nullptr) return vectorised([&] { forward(walk, run, tables); });
      vectorised([&] { backward<T>(walk, run, sums, value_sums); });
    });
  }
}

}  // namespace

void elementwise(const Walk& walk, const TaskPlan& plan, const Context& context) {
  auto* partial = static_cast<double*>(context.workspace);
  parallel_for(context, plan.tasks, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t task = begin; task < end; ++task) {
      with_element(walk.dtype, [&]<class T>(T) { run_task<T>(walk, plan, task, partial); });
    }
  });
}

}  // namespace epifuse::cpu
