#include "kernels/copy/copy.hpp"

#include <algorithm>

#include "core/views.hpp"
#include "driver/prebuilt.hpp"

namespace epifuse::cuda {

constexpr unsigned kMostBlocks = 4096;

void cast(const Casts& casts, DType dtype, const Context& context) {
  static Prebuilt kernel("copy/copy", "cast_many");
  if (casts.size == 0) return;
  const std::int64_t largest = std::ranges::max_element(casts.jobs, {}, &Casts::Job::count)->count;
  const Extent blocks{std::clamp(blocks_for(largest, 16 * kCopyBlock), 1U, kMostBlocks),
                      static_cast<unsigned>(casts.size)};
  kernel.launch(dtype, 0, {blocks, {kCopyBlock}}, casts, context);
}

void add_copy(Copies& copies, const Copies::Job& job, const Context& context) {
  if (copies.size == Copies::kMost) finish_copies(copies, context);
  if (job.bytes > 0) copies.jobs[copies.size++] = job;
}

void finish_copies(Copies& copies, const Context& context) {
  static Prebuilt kernel("copy/copy", "copy_many");
  if (copies.size == 0) return;
  const std::int64_t largest = std::ranges::max_element(copies.jobs, {}, &Copies::Job::bytes)->bytes;
  const Extent blocks{std::clamp(blocks_for(largest, 32 * kCopyBlock), 1U, kMostBlocks),
                      static_cast<unsigned>(copies.size)};
  kernel.launch(DType::float16, 0, {blocks, {kCopyBlock}}, copies, context);
  copies = {};
}

void untranspose(const View& from, void* to, const Context& context) {
  static Prebuilt kernel("copy/copy", "transpose_tiles");
  const Transposition p{static_cast<const std::uint16_t*>(from.data),
                        static_cast<std::uint16_t*>(to),
                        from.shape[1],
                        from.shape[2],
                        from.strides[0],
                        from.strides[2],
                        blocks_for(from.shape[1], Transposition::kTile),
                        blocks_for(from.shape[2], Transposition::kTile)};
  kernel.launch(from.dtype, 0, {{blocks_for(from.shape[0] * p.down * p.across, 1)}, {kCopyBlock}}, p, context);
}

}  // namespace epifuse::cuda
