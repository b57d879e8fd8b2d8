// The public headers as a user has them. This file pins their names: extend it, but do not edit it to fit a change.
#include <gtest/gtest.h>

#include <cmath>
#include <epifuse/epifuse.hpp>
#include <string>
#include <vector>

namespace {

using namespace epifuse;

View floats(const std::vector<float>& values, std::initializer_list<std::int64_t> shape) {
  return dense(values.data(), DType::float32, shape);
}

void expect_refusal(const Status& status, Code code, const std::string& words) {
  EXPECT_EQ(status.code, code);
  EXPECT_NE(std::string(status.message()).find(words), std::string::npos) << status.message();
}

TEST(Elementwise, GatesTheHalvesOfAPackedOperandBetweenGuards) {
  const std::vector<float> x = {1, 2, -3, 4, 5, 6, 7, -8};
  const std::vector<float> bias = {1, 1};
  std::vector<float> out(8, 99);
  const View packed = floats(x, {2, 4});
  const Elementwise call{.x = slice(packed, 1, 2, 2),
                         .value = slice(packed, 1, 0, 2),
                         .bias = floats(bias, {2}),
                         .value_bias = {},
                         .out = slice(floats(out, {2, 4}), 1, 1, 2),
                         .axis = 1,
                         .epilogue = {.activation = activation("relu"), .value_activation = {}, .clamp = 20}};
  ASSERT_TRUE(query(call, {}).status.ok());
  ASSERT_TRUE(run(call, {}).ok());
  EXPECT_EQ(out, (std::vector<float>{99, 0, 10, 99, 99, 20, 0, 99}));
}

TEST(Elementwise, BackwardSumsTheBiasInTheCallersWorkspaceAndThreads) {
  constexpr std::int64_t kRows = 30001;
  const std::vector<float> x(3 * kRows, 1);
  std::vector<float> grad_x(x.size());
  std::vector<float> grad_bias(3);
  const ElementwiseBackward call{
      .forward = {.x = floats(x, {kRows, 3}), .axis = 1, .epilogue = {activation("softsign")}},
      .grad_out = floats(x, {kRows, 3}),
      .grads = {.x = floats(grad_x, {kRows, 3}), .value = {}, .bias = floats(grad_bias, {3}), .value_bias = {}}};
  const ParallelFor backwards = [](std::int64_t count, const auto& body) {
    for (std::int64_t i = count; i > 0; --i) body(i - 1, i);
  };
  const Support support = query(call, {});
  expect_refusal(run(call, {}), Code::invalid_argument, "workspace has 0 bytes");
  std::vector<std::byte> workspace(support.workspace_bytes);
  const Context context{.device = kCpu,
                        .stream = nullptr,
                        .parallel_for = backwards,
                        .workspace = workspace.data(),
                        .workspace_bytes = workspace.size()};
  ASSERT_TRUE(run(call, context).ok());
  EXPECT_EQ(grad_x, std::vector<float>(x.size(), 0.25F));
  EXPECT_EQ(grad_bias, std::vector<float>(3, 0.25F * kRows));
}

TEST(Elementwise, TakesSixteenBitsAtEveryLength) {
  for (std::int64_t length = 0; length < 300; ++length) {
    const std::vector<std::uint16_t> ones(length, 0x3f80);
    std::vector<std::uint16_t> out(length);
    const View x = dense(ones.data(), DType::bfloat16, {length});
    ASSERT_TRUE(
        run(
            Elementwise{
                .x = x, .value = x, .out = dense(out.data(), x.dtype, {length}), .epilogue = {activation("softsign")}},
            {})
            .ok());
    EXPECT_EQ(out, std::vector<std::uint16_t>(length, 0x3f00));
  }
}

TEST(Elementwise, RefusesBadCallsAndWritesNothing) {
  const std::vector<float> x(8, 1);
  std::vector<float> out(8, 99);
  const auto refuses = [&](const std::string& words, auto spoil) {
    Elementwise call{.x = floats(x, {2, 4}), .out = floats(out, {2, 4})};
    spoil(call);
    expect_refusal(run(call, {}), Code::invalid_argument, words);
  };
  refuses("activation is unknown", [](Elementwise& call) { call.epilogue.activation = activation("swish"); });
  refuses("out is missing", [](Elementwise& call) { call.out = {}; });
  refuses("axis is 2", [](Elementwise& call) { call.axis = 2; });
  refuses("null", [](Elementwise& call) { call.x.data = nullptr; });
  refuses("negative", [](Elementwise& call) { call.x.strides[0] = -4; });
  refuses("too large", [](Elementwise& call) { call.x.strides[0] = INT64_MAX; });
  refuses("rank", [](Elementwise& call) { call.x = slice(call.x, 1, 3, 2); });
  refuses("rank 9", [](Elementwise& call) { call.x.rank = kMaxRank + 1; });
  refuses("int32", [](Elementwise& call) { call.x.dtype = DType::int32; });
  refuses("out overlaps x", [](Elementwise& call) { call.x = call.out; });
  refuses("out overlaps itself", [](Elementwise& call) { call.out.strides[0] = 2; });
  EXPECT_EQ(out, std::vector<float>(8, 99));
}

TEST(TimestepEmbedding, WritesCosinesSinesAndAZero) {
  const std::vector<std::int64_t> t = {2};
  std::vector<float> out(5, 99);
  const TimestepEmbedding call{.t = dense(t.data(), DType::int64, {1}),
                               .out = floats(out, {1, 5}),
                               .flip_sin_to_cos = true,
                               .downscale_freq_shift = 1,
                               .scale = 0.5,
                               .max_period = 100};
  ASSERT_TRUE(run(call, {}).ok());
  const std::vector<float> expected = {std::cos(1.F), std::cos(0.01F), std::sin(1.F), std::sin(0.01F), 0};
  for (std::size_t i = 0; i < out.size(); ++i) EXPECT_NEAR(out[i], expected[i], 1e-6);
}

TEST(GpuOperations, CheckTheirArgumentsAndSayThatTheCpuIsUnsupported) {
  const std::vector<std::uint16_t> memory(512);
  const auto matrix = [&](std::size_t index) { return dense(memory.data() + 64 * index, DType::float16, {8, 8}); };
  const Projection layers[] = {{.weight = matrix(1), .bias = {}, .out = matrix(2)}};
  Linear linear{.x = matrix(0), .layer = layers[0], .value = {}, .out = matrix(3), .epilogue = {}, .late_bias = false};
  expect_refusal(query(linear, {}).status, Code::unsupported, "capability 9.0");
  linear.out = matrix(2);
  expect_refusal(run(linear, {}), Code::invalid_argument, "overlaps");
  expect_refusal(run(MultiLinear{.x = matrix(0), .layers = layers, .late_bias = false}, {}), Code::unsupported,
                 "capability 9.0");
  const LinearBackward backward{.forward = {.x = matrix(0), .axis = 1},
                                .grad_next = matrix(1),
                                .next_weight = matrix(2),
                                .grads = {.x = matrix(3)}};
  expect_refusal(run(backward, {}), Code::unsupported, "capability 9.0");

  const View x = dense(memory.data(), DType::float16, {1, 8, 8});
  const View y = dense(memory.data() + 64, DType::float16, {1, 8, 8});
  NormConv1d conv{.x = x,
                  .parameters = {.weight = slice(matrix(2), 1, 0, 3), .bias = {}, .norm_weight = {}, .norm_bias = {}},
                  .out = y,
                  .statistics = {},
                  .norm = Norm::none,
                  .eps = 1e-5F};
  expect_refusal(run(conv, {}), Code::unsupported, "no CPU kernel");
  conv.norm = Norm::rms;
  expect_refusal(
      run(NormConv1dBackward{.forward = conv, .grad_out = y, .grad_residual = {}, .grad_x = {}, .grads = {}}, {}),
      Code::invalid_argument, "statistics is missing");
}

}  // namespace
