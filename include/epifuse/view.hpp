// A tensor as the library sees it: memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "epifuse/export.hpp"

namespace epifuse {

// Operations compute in the first three. The rest are for timesteps and saved state.
enum class DType : std::uint8_t { float32, float16, bfloat16, float64, int32, int64, uint8 };

inline constexpr int kMaxRank = 8;

// Strides count elements and are not negative. A default View stands for an operand that is left out.
struct View {
  void* data = nullptr;
  DType dtype = DType::float32;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  explicit operator bool() const { return rank != 0; }
};

// A row-major view with no gaps.
EPIFUSE_API View dense(const void* data, DType dtype, std::initializer_list<std::int64_t> shape);

// `length` entries of `axis` from `start` on, such as one half of a packed operand.
// A range that lies outside the view gives one that every operation refuses.
EPIFUSE_API View slice(View view, int axis, std::int64_t start, std::int64_t length);

}  // namespace epifuse
