// A file for each key. The cache is only ever a shortcut: what cannot be read is a miss, and a failed write is none.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace epifuse::nvrtc {

std::optional<std::string> read_cached(const std::filesystem::path& folder, const std::string& key);
void write_cached(const std::filesystem::path& folder, const std::string& key, const std::string& value);

}  // namespace epifuse::nvrtc
