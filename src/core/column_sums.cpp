#include "core/column_sums.hpp"

#include <algorithm>

#include "driver/prebuilt.hpp"

namespace epifuse {
namespace {

void add_up_on_gpu(const ColumnSums& sums, const Context& context) {
  constexpr int kColumns = ColumnSums::kColumnsPerBlock;
  static cuda::Prebuilt kernel("core/column_sums", "column_sums");
  unsigned threads = 32;
  while (threads < ColumnSums::kMaxThreads &&
         std::int64_t{threads} / kColumns * ColumnSums::kBatch < sums.outer * sums.inner)
    threads *= 2;
  kernel.launch(DType::float32, 0,
                {{cuda::blocks_for(sums.columns, kColumns), static_cast<unsigned>(sums.jobs)}, {threads}}, sums,
                context);
}

}  // namespace

void add_up(const ColumnSums& sums, const Context& context) {
  const auto wanted = [](const ColumnSums::Destination& to) { return to.sums.data != nullptr; };
  if (sums.columns == 0 || std::none_of(sums.destinations, sums.destinations + sums.jobs, wanted)) return;
  if (context.device != kCpu) return add_up_on_gpu(sums, context);
  const auto* partial = static_cast<const double*>(sums.partial);
  for (int job = 0; job < sums.jobs; ++job) {
    const ColumnSums::Destination& to = sums.destinations[job];
    if (!wanted(to)) continue;
    for (std::int64_t column = 0; column < sums.columns; ++column) {
      double total = 0;
      for (std::int64_t row = job * sums.outer; row < (job + 1) * sums.outer; ++row) {
        for (std::int64_t i = 0; i < sums.inner; ++i) total += partial[(row * sums.columns + column) * sums.inner + i];
      }
      to.sums.set(column, to.offset, static_cast<float>(total));
    }
  }
}

}  // namespace epifuse
