// What Python asks of the library outside any operator, through ctypes.
#include <algorithm>
#include <utility>

#include "core/cache.hpp"
#include "core/launches.hpp"
#include "torch/platform.hpp"
#include "torch/route.hpp"

using namespace epifuse;

namespace {

gemm::Loop loop_of(bool ampere) { return ampere ? gemm::Loop::ampere : gemm::Loop::hopper; }

}  // namespace

EPIFUSE_EXPORT int epifuse_activation(const char* name) { return static_cast<int>(activation(name)); }

EPIFUSE_EXPORT const char* epifuse_architectures() { return EPIFUSE_ARCHITECTURES; }

// A bit for each tiling of the loop that a GPU of this capability can run.
EPIFUSE_EXPORT unsigned epifuse_tilings(bool ampere, int capability) {
  unsigned mask = 0;
  for (const int index : tilings_of(loop_of(ampere), false, {capability})) mask |= 1U << index;
  return mask;
}

// Null past the last kernel.
EPIFUSE_EXPORT const char* epifuse_kernel_name(unsigned kernel) {
  return kernel < kKernelNames.size() ? kKernelNames[kernel] : nullptr;
}

EPIFUSE_EXPORT std::int64_t epifuse_launches(unsigned kernel) {
  return kernel < launch_counts.size() ? launch_counts[kernel].load() : 0;
}

// Returns what it was before.
EPIFUSE_EXPORT int epifuse_set_in_trial(bool is_in) { return std::exchange(is_in_trial, is_in) ? 1 : 0; }

EPIFUSE_EXPORT unsigned epifuse_take_recent_kernels() { return std::exchange(recent_kernels, 0); }

// Why no kernel can run on the current CUDA device, or null.
EPIFUSE_EXPORT const char* epifuse_device_problem(int device) {
  thread_local Status status;
  status = answer([&] { gpu_of({.device = device}); });
  return status.ok() ? nullptr : status.message();
}

// Why a GPU of this capability cannot take the loop's route, or null.
EPIFUSE_EXPORT const char* epifuse_gemm_obstacle(bool ampere, int capability) {
  return gemm::obstacle(loop_of(ampere), {capability}, DType::float16);
}

EPIFUSE_EXPORT void epifuse_set_conditions(const char* name, bool are_verified) {
  binding::set_conditions(name, are_verified);
}

// Whether our GEMM takes this shape with no trial, on the current device.
EPIFUSE_EXPORT bool epifuse_is_known_exact(int device, int m, int k, int n) {
  bool is_verified = false;
  static_cast<void>(answer([&] { is_verified = binding::is_verified(gpu_of({.device = device})); }));
  return is_verified && gemm::matches_cublas(m, k, n);
}

EPIFUSE_EXPORT void epifuse_pretend_capability(int capability) { binding::pretend_capability(capability); }

// Paths are in UTF-8.
EPIFUSE_EXPORT void epifuse_use_cache(const char8_t* folder) { use_cache(folder); }

// Null for a miss.
EPIFUSE_EXPORT const char* epifuse_read_cached(const char* key) {
  thread_local std::optional<std::string> value;
  value = read_cached(key);
  return value ? value->c_str() : nullptr;
}

EPIFUSE_EXPORT void epifuse_write_cached(const char* key, const char* value) { write_cached(key, value); }

// For python/epifuse/_capture/words.py. Each entry is an address, how many bytes lie there, and their value.
EPIFUSE_EXPORT bool epifuse_words_match(const std::uintptr_t (*entries)[3], int count) {
  return std::all_of(entries, entries + count, [](const auto& entry) {
    const auto& [address, bytes, value] = entry;
    const auto* word = reinterpret_cast<const void*>(address);  // NOLINT(performance-no-int-to-ptr)
    return value == (bytes == 4 ? *static_cast<const std::uint32_t*>(word) : *static_cast<const std::uintptr_t*>(word));
  });
}

EPIFUSE_EXPORT const char* epifuse_last_obstacle() { return binding::last_obstacle; }
