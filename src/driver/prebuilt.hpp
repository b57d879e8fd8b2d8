// The kernels that nvcc compiled, which the library holds as fatbins. See core/kernel.cuh for their side.
#pragma once

#include <atomic>
#include <span>

#include "driver/driver.hpp"
#include "epifuse/view.hpp"

namespace epifuse::cuda {

// One .cu file, compiled for one element type. cmake/Cuda.cmake writes `images`.
struct Image {
  const char* file;
  DType dtype;
  const void* bytes;
};

std::span<const Image> images();

// The variants of one kernel in one file. Each is loaded when it is first launched.
class Prebuilt {
 public:
  static constexpr int kMostVariants = 16;

  constexpr Prebuilt(const char* file, const char* name) noexcept : file_(file), name_(name) {}

  template <class Parameters>
  void launch(DType dtype, int variant, const Geometry& geometry, const Parameters& parameters,
              const Context& context) {
    void* arguments[] = {const_cast<Parameters*>(&parameters)};
    cuda::launch(ready(dtype, variant, geometry.shared_bytes, context), geometry, arguments, context);
  }

  // Refuses if there is no code for the device.
  void* ready(DType dtype, int variant, int shared_bytes, const Context& context);

 private:
  struct Entry {
    std::atomic<void*> kernel = nullptr;
    std::atomic<std::uint64_t> devices = 0;  // a bit for each on which it is ready
  };

  const char *file_, *name_;
  Entry entries_[3][kMostVariants];
};

// One block for every `per_block` items.
inline unsigned blocks_for(std::int64_t items, int per_block) {
  const std::int64_t blocks = (items + per_block - 1) / per_block;
  require(blocks <= INT32_MAX, "the call is too large: it needs more than 2^31 blocks");
  return static_cast<unsigned>(blocks);
}

}  // namespace epifuse::cuda
