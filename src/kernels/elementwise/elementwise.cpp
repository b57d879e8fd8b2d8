// The API of the elementwise operations: checks, then a plan and a kernel.
#include "core/checks.hpp"
#include "core/column_sums.hpp"
#include "core/launches.hpp"
#include "kernels/elementwise/kernels.hpp"

namespace epifuse {
namespace {

class Job {
 public:
  Job(const ElementwiseBackward& call, const Context& context) : empty_(count(call.forward.x) == 0) {
    const Gpu gpu = gpu_of(context);
    sums_.columns = call.forward.x.shape[call.forward.axis];
    sums_.add_job(call.grads.bias);
    if (call.forward.value) sums_.add_job(call.grads.value_bias);
    if (empty_) return;
    walk_ = plan_walk(call);
    if (context.device == kCpu) {
      tasks_ = plan_tasks(walk_);
      sums_.outer = tasks_.tasks;
    } else {
      threads_ = plan_threads(walk_, gpu);
      require(threads_.threads <= INT32_MAX, "x is too large: all axes but its longest hold over 2^31 elements");
      sums_.outer = threads_.outer;
      sums_.inner = threads_.inner;
    }
  }

  [[nodiscard]] std::size_t workspace_bytes(const Context& context) const {
    return walk_.sums ? sums_.partial_bytes(context) : 0;
  }

  void run(Kernel kernel, const Context& context) {
    require_workspace(context, workspace_bytes(context));
    if (!empty_) {
      if (context.device == kCpu) {
        cpu::elementwise(walk_, tasks_, context);
      } else {
        cuda::elementwise(walk_, threads_, context);
      }
      count_launch(kernel);
    }
    sums_.partial = context.workspace;
    add_up(sums_, context);
  }

 private:
  bool empty_;
  Walk walk_;
  ThreadPlan threads_;
  TaskPlan tasks_;
  ColumnSums sums_;
};

Job checked(const Elementwise& call, const Context& context) {
  require_elementwise(call);
  require(static_cast<bool>(call.out), "out is missing");
  return {{.forward = call}, context};
}

Job checked(const ElementwiseBackward& call, const Context& context) {
  require_elementwise(call.forward);
  require_like({"grad_out", call.grad_out}, call.forward.x);
  require_gradients(call.forward, call.grads, call.grad_out);
  return {call, context};
}

}  // namespace

void require_elementwise(const Elementwise& call) {
  const View& x = call.x;
  require_floats({"x", x});
  require(call.axis >= 0 && call.axis < x.rank, "axis is %d, but x has rank %d", call.axis, x.rank);
  require_epilogue(call.epilogue, static_cast<bool>(call.value));
  require(call.value || !call.value_bias, "value_bias needs a value");
  if (call.value) require_like({"value", call.value}, x);
  if (call.out) require_like({"out", call.out}, x);
  if (call.bias) require_shape({"bias", call.bias}, x.dtype, {x.shape[call.axis]});
  if (call.value_bias) require_shape({"value_bias", call.value_bias}, x.dtype, {x.shape[call.axis]});
  require_apart({{"out", call.out}}, {{"x", x}, {"x", call.value}, {"bias", call.bias}, {"bias", call.value_bias}});
}

void require_gradients(const Elementwise& forward, const EpilogueGradients& grads, const View& upstream,
                       const View& weight) {
  require(forward.value || !(grads.value || grads.value_bias), "the value's gradients need a value");
  if (grads.x) require_like({"grads.x", grads.x}, forward.x);
  if (grads.value) require_like({"grads.value", grads.value}, forward.x);
  allow_floats({"grads.bias", grads.bias}, {forward.x.shape[forward.axis]});
  allow_floats({"grads.value_bias", grads.value_bias}, {forward.x.shape[forward.axis]});
  // Each element is read before its own gradient is written.
  const auto unless_overwritten = [](const View& operand, const View& gradient) {
    return gradient && gradient.data == operand.data && gradient.strides == operand.strides ? View{} : operand;
  };
  require_apart({{"out", forward.out},
                 {"grads.x", grads.x},
                 {"grads.value", grads.value},
                 {"grads.bias", grads.bias},
                 {"grads.value_bias", grads.value_bias}},
                {{"x", unless_overwritten(forward.x, grads.x)},
                 {"value", unless_overwritten(forward.value, grads.value)},
                 {"bias", forward.bias},
                 {"value_bias", forward.value_bias},
                 {"the incoming gradient", upstream},
                 {"next_weight", weight}});
}

Support query(const Elementwise& call, const Context& context) {
  return answer_query([&] { return checked(call, context).workspace_bytes(context); });
}

Status run(const Elementwise& call, const Context& context) {
  return answer([&] { checked(call, context).run(Kernel::elementwise, context); });
}

Support query(const ElementwiseBackward& call, const Context& context) {
  return answer_query([&] { return checked(call, context).workspace_bytes(context); });
}

Status run(const ElementwiseBackward& call, const Context& context) {
  return answer([&] { checked(call, context).run(Kernel::elementwise_backward, context); });
}

}  // namespace epifuse
