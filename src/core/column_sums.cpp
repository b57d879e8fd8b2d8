#include "core/column_sums.hpp"

#include <algorithm>

#include "core/device.hpp"

namespace epifuse {

void add_up(const ColumnSums& sums, const Context& context) {
  const auto wanted = [](const ColumnSums::Destination& to) { return to.sums.data != nullptr; };
  if (sums.columns == 0 || std::none_of(sums.destinations, sums.destinations + sums.jobs, wanted)) return;
  if constexpr (kHasCuda) {
    if (context.device != kCpu) return cuda::add_up(sums, context);
  }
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
