// A file holds the whole key, the value, and the value's hash. So neither a collision nor damage can pass for a hit.
#include "core/cache.hpp"

#include <fstream>
#include <mutex>
#include <random>
#include <sstream>

namespace epifuse {
namespace {

constexpr std::size_t kDigits = 20;

std::string hash_of(const std::string& bytes) {
  const std::string digits = std::to_string(std::hash<std::string>()(bytes));
  return std::string(kDigits - digits.size(), '0') + digits;
}

std::mutex choosing;
std::filesystem::path chosen_folder;

std::filesystem::path cache_folder() {
  const std::scoped_lock lock(choosing);
  return chosen_folder;
}

}  // namespace

void use_cache(const std::filesystem::path& folder) {
  const std::scoped_lock lock(choosing);
  chosen_folder = folder;
}

std::optional<std::string> read_cached(const std::string& key) {
  std::ostringstream contents;
  contents << std::ifstream(cache_folder() / hash_of(key), std::ios::binary).rdbuf();
  const std::string file = contents.str();
  if (file.size() < key.size() + kDigits || !file.starts_with(key)) return {};
  std::string value = file.substr(key.size(), file.size() - key.size() - kDigits);
  return file.ends_with(hash_of(value)) ? std::optional(std::move(value)) : std::nullopt;
}

void write_cached(const std::string& key, const std::string& value) {
  const std::filesystem::path folder = cache_folder();
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  // Renamed into place, so that another process sees all of it or none.
  const std::filesystem::path draft = folder / (hash_of(key) + "." + std::to_string(std::random_device()()));
  std::ofstream(draft, std::ios::binary) << key << value << hash_of(value);
  std::filesystem::rename(draft, folder / hash_of(key), ignored);
  std::filesystem::remove(draft, ignored);
}

}  // namespace epifuse
