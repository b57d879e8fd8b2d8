// The CPU kernel. It works on a batch of each operand at a time, in fixed-size loops that the compiler vectorises.
#include <algorithm>

#include "activations/epilogue.hpp"
#include "elementwise/kernels.hpp"
#include "elementwise/tables.hpp"

namespace epifuse::cpu {
namespace {

constexpr int kBatch = 128;

// A stretch of the innermost axis.
struct Run {
  std::int64_t offsets[kSlots];
  std::int64_t channel;  // of its first element
  int length;
};

template <class T>
void load(const T* from, std::int64_t stride, int length, T (&to)[kBatch]) {
  if (stride == 1 && length == kBatch) {
    for (int i = 0; i < kBatch; ++i) to[i] = from[i];
    // Loads come in bursts, with arithmetic between, and the hardware does not fetch far enough ahead for that.
    constexpr std::size_t kBytes = kBatch * sizeof(T);
    for (std::size_t byte = 0; byte < kBytes; byte += 64) prefetch(from, 4 * kBytes + byte);
  } else {
    const T first = *from;
    for (T& each : to) each = first;
    for (int i = 1; stride != 0 && i < length; ++i) to[i] = from[i * stride];
  }
}

template <class T>
class Batches {
 public:
  Batches(const Walk& walk, const Run& run)
      : walk_(walk), run_(run), strides_(walk.strides[walk.rank - 1]), along_(walk.channel_axis == walk.rank - 1) {}

  void read(Slot slot, const Scalars& bias, T (&to)[kBatch]) const {
    load(static_cast<const T*>(walk_.data[slot]) + run_.offsets[slot], strides_[slot], run_.length, to);
    if (bias.data == nullptr) return;
    T added[kBatch];
    load(static_cast<const T*>(bias.data) + run_.channel * bias.stride, along_ ? bias.stride : 0, run_.length, added);
    for (int i = 0; i < kBatch; ++i) to[i] = narrow<T>(widen(to[i]) + widen(added[i]));
  }

  void read(Slot slot, const Scalars& bias, One<T> (&to)[kBatch]) const {
    T stored[kBatch];
    read(slot, bias, stored);
    for (int i = 0; i < kBatch; ++i) to[i].value = widen(stored[i]);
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
EPIFUSE_VECTORISED void forward(const Walk& walk, const Run& run, Tables<T> tables) {
  const Batches<T> batches(walk, run);
  const auto look_up = [&](Slot slot, const Scalars& bias, Activation id, const T* table, T(&to)[kBatch]) {
    batches.read(slot, bias, to);
    if (id == kActivation<activations::Relu>) {  // it only selects, which is faster than a lookup
      for (T& each : to) each = activations::Relu::forward(One<float>{widen(each)}).value == 0 ? T{} : each;
    } else if (id != Activation{}) {
      for (T& each : to) each = table[static_cast<std::uint16_t>(each)];
    }
  };
  T x[kBatch];
  look_up(kX, walk.bias, walk.epilogue.activation, tables.x, x);
  if (walk.gated()) {
    T value[kBatch];
    look_up(kValue, walk.value_bias, walk.epilogue.value_activation, tables.value, value);
    const float limit = walk.epilogue.clamp;
    for (int i = 0; i < kBatch; ++i) x[i] = narrow<T>(bounded(widen(value[i]) * widen(x[i]), limit));
  }
  batches.write(kOut, [&](int i) { return x[i]; });
}

EPIFUSE_VECTORISED void forward(const Walk& walk, const Run& run, Tables<float> /*none*/) {
  const Batches<float> batches(walk, run);
  One<float> x[kBatch];
  One<float> value[kBatch];
  batches.read(kX, walk.bias, x);
  if (walk.gated()) {
    batches.read(kValue, walk.value_bias, value);
    epilogue_forward<true, activations::All>(walk.epilogue, x, value);
  } else {
    epilogue_forward<false>(walk.epilogue, x, value);
  }
  batches.write(kOut, [&](int i) { return x[i].value; });
}

template <class T>
EPIFUSE_VECTORISED void backward(const Walk& walk, const Run& run, double* sums, double* value_sums) {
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
      walk.data[kGradOut] == nullptr ? forward(walk, run, tables) : backward<T>(walk, run, sums, value_sums);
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
