// Philox4x32-10 (Salmon et al., 2011), the same on host and device. cuRAND's is for the device only.
#pragma once

#include <cstdint>

#include "kernels/activations/compiler.hpp"

namespace epifuse {

struct RandomWords {
  std::uint32_t words[4];

  [[nodiscard]] EPIFUSE_INLINE std::uint32_t half(int index) const {
    return words[index / 2] >> index % 2 * 16 & 0xffffU;
  }
};

EPIFUSE_INLINE RandomWords philox(std::uint64_t key, std::uint64_t counter, std::uint32_t sequence = 0) {
  auto key_low = static_cast<std::uint32_t>(key);
  auto key_high = static_cast<std::uint32_t>(key >> 32);
  auto a = static_cast<std::uint32_t>(counter);
  auto b = static_cast<std::uint32_t>(counter >> 32);
  std::uint32_t c = sequence;
  std::uint32_t d = 0;
  EPIFUSE_UNROLL
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * a;
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * c;
    a = static_cast<std::uint32_t>(second >> 32) ^ b ^ key_low;
    c = static_cast<std::uint32_t>(first >> 32) ^ d ^ key_high;
    b = static_cast<std::uint32_t>(second);
    d = static_cast<std::uint32_t>(first);
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return {{a, b, c, d}};
}

}  // namespace epifuse
