// What follows a sum: an activation, and perhaps a gate.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

#include "epifuse/export.hpp"

namespace epifuse {

// Get one from `activation`. The default is the identity.
enum class Activation : std::int32_t {};

// Takes the names that Python does, such as "silu". An unknown name gives a value that every operation refuses.
EPIFUSE_API Activation activation(std::string_view name);

// activation(x) for one operand; clamp(value_activation(value) * activation(x)) for two.
struct Epilogue {
  Activation activation{};
  Activation value_activation{};
  float clamp = std::numeric_limits<float>::infinity();
};

}  // namespace epifuse
