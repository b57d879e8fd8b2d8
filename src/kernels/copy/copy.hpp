// Copies that PyTorch makes slowly, on a GPU. They serve the operators, and are not in the public API.
#pragma once

#include "epifuse/context.hpp"
#include "epifuse/view.hpp"

namespace epifuse::cuda {

inline constexpr int kCopyBlock = 256;

// Autocast's casts of several contiguous float32 tensors to a 16-bit dtype, in one launch. Pointers are aligned to 16
// bytes, and each count is a multiple of 4.
struct Casts {
  static constexpr int kMost = 16;
  struct Job {
    const float* from;
    void* to;
    std::int64_t count;
  };

  Job jobs[kMost]{};
  int size = 0;
};

void cast(const Casts& casts, DType dtype, const Context& context);

// Of plain bytes, in one launch. A job is quick if its two ends are equally far from a multiple of 16.
struct Copies {
  static constexpr int kMost = 16;
  struct Job {
    const char* from;
    char* to;
    std::int64_t bytes;
  };

  Job jobs[kMost]{};
  int size = 0;
};

void add_copy(Copies& copies, const Copies::Job& job, const Context& context);
void finish_copies(Copies& copies, const Context& context);

struct Transposition {
  static constexpr int kTile = 64;

  const std::uint16_t* from;
  std::uint16_t* to;
  std::int64_t rows, columns, batch_stride, column_stride;
  unsigned down, across;
};

// Copies a 16-bit [B, R, C], whose axis R has stride 1, to a dense one.
void untranspose(const View& from, void* to, const Context& context);

}  // namespace epifuse::cuda
