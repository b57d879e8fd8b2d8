// The last step of every parameter's gradient: adding up partial sums in a fixed order, so that runs repeat.
#pragma once

#include "core/views.hpp"
#include "epifuse/context.hpp"

namespace epifuse {

// Sums [jobs, outer, columns, inner] to [columns] for each job. Partial sums are float on a GPU, and double on the CPU,
// where each has many more terms.
struct ColumnSums {
  static constexpr int kMaxJobs = 34;
  static constexpr int kColumnsPerBlock = 8;  // on a GPU: one 32-byte sector
  static constexpr int kMaxThreads = 512, kBatch = 16;
  struct Destination {
    Scalars sums;  // a job with none is skipped
    std::int64_t offset = 0;
  };

  const void* partial = nullptr;
  std::int64_t outer = 0, columns = 0, inner = 1;
  int jobs = 0;
  Destination destinations[kMaxJobs]{};

  void add_job(const View& sums, std::int64_t offset = 0) { destinations[jobs++] = {Scalars(sums), offset}; }
  [[nodiscard]] std::size_t partial_bytes(const Context& context) const {
    return jobs * outer * columns * inner * (context.device == kCpu ? sizeof(double) : sizeof(float));
  }
};

// With `outer` of 0 it writes zeros.
void add_up(const ColumnSums& sums, const Context& context);

}  // namespace epifuse
