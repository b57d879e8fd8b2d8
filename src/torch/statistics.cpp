// A batch norm's statistics in a span. The inputs are x and the running mean and variance, which are left as they are.
// The items are x's mean and variance, and the new running ones. The size says whether our kernel has eager's bits.
#include "core/launches.hpp"
#include "driver/prebuilt.hpp"
#include "kernels/statistics/channels.hpp"
#include "torch/derivatives.hpp"
#include "torch/eager.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

using cuda::ChannelStatistics;

constexpr Int kMostRows = Int{1} << 24, kMostElements = Int{1} << 30;  // a float counts the rows

bool suits_our_kernel(const Tensors& given) {
  const Tensor& x = given[0];
  const Int channels = x.size(1), rows = x.numel() / channels;
  const auto is_plain = [&](const Tensor& running) {
    return running.scalar_type() == ScalarType::Float && running.is_contiguous() && running.numel() == channels;
  };
  const bool is_channels_last = x.dim() == 4 && x.stride(1) == 1 && x.stride(3) == channels &&
                                x.stride(2) == x.size(3) * channels && x.stride(0) == x.size(2) * x.stride(2);
  return x.is_cuda() && x.scalar_type() == ScalarType::BFloat16 && is_channels_last && !x.is_contiguous() &&
         aligned(start_of(x), 16) && channels % ChannelStatistics::kVector == 0 &&
         channels >= ChannelStatistics::kLeastChannels && rows >= ChannelStatistics::kLeastRows && rows <= kMostRows &&
         x.numel() <= kMostElements && is_plain(given[1]) && is_plain(given[2]);
}

Tensors in_our_kernel(const Tensors& given, double momentum) {
  static cuda::Prebuilt moments("statistics/channels", "channel_moments");
  static cuda::Prebuilt statistics("statistics/channels", "channel_statistics");
  const Call call(given[0]);
  const Int channels = given[0].size(1), rows = given[0].numel() / channels;
  ChannelStatistics p{.x = start_of(given[0]),
                      .rows = static_cast<int>(rows),
                      .channels = static_cast<int>(channels),
                      .parts = ChannelStatistics::parts_for(static_cast<int>(rows)),
                      .momentum = static_cast<float>(momentum),
                      .unbiasing = static_cast<float>(static_cast<double>(rows) / static_cast<double>(rows - 1))};
  const Tensor partial = call.empty(DType::uint8, std::array{channels * p.parts * Int{sizeof(*p.partial)}});
  p.partial = static_cast<ChannelStatistics::Moments*>(partial.data_ptr());
  for (const int at : {0, 1}) p.running[at] = static_cast<float*>(call.view("a statistic", given[1 + at]).data);
  Tensors results;
  for (float*& each : p.results)
    each = static_cast<float*>(results.emplace_back(call.empty(DType::float32, std::array{channels})).data_ptr());
  const cuda::Extent tiles{cuda::blocks_for(channels, ChannelStatistics::kTile), static_cast<unsigned>(p.parts)};
  moments.launch(DType::bfloat16, 0, {tiles, {ChannelStatistics::kBlock}}, p, call.context());
  const cuda::Geometry last{{cuda::blocks_for(channels, ChannelStatistics::kVector)},
                            {ChannelStatistics::kTurns * ChannelStatistics::kVector}};
  statistics.launch(DType::bfloat16, 0, last, p, call.context());
  count_launch(Kernel::batch_statistics);
  return results;
}

Tensors statistics_forward(Arguments& arguments) {
  arguments.next<program::Sizes>();
  const Tensors given = arguments.next_few<Tensor>(3);
  const auto momentum = arguments.next<double>();
  if (arguments.next<bool>() && suits_our_kernel(given)) return in_our_kernel(given, momentum);
  const Tensor means = torch::stable::clone(given[1]), variances = torch::stable::clone(given[2]);
  const auto [mean, variance] = eager::dispatch<std::tuple<Tensor, Tensor>>(
      "aten::batch_norm_update_stats", "", given[0], MaybeTensor(means), MaybeTensor(variances), momentum);
  return {mean, variance, means, variances};
}

// Where eager's kernel cannot be parted from its statistics. The weight and bias come after those inputs, one over the
// deviation in place of the variance, and the result last. The stable ABI cannot call the operator that picks a kernel.
Tensors batch_norm_forward(Arguments& arguments) {
  arguments.next<program::Sizes>();
  const auto results = eager::call_python<Tensors>("epifuse_program::batch_norm", arguments.next_few<Tensor>(5),
                                                   arguments.scalars().at(0), arguments.scalars().at(1));
  require(!results.empty(), "a batch norm failed");
  return results;
}

}  // namespace

const Differentiable kBatchNorm{"batch norm", batch_norm_forward, [](Places) {}, nullptr};
const Differentiable kStatistics{"batch statistics", statistics_forward, [](Places) {}, nullptr};

}  // namespace epifuse::binding
