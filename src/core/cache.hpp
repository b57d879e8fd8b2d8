// A file for each key. The cache is only ever a shortcut: what cannot be read is a miss, and a failed write is none.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace epifuse {

// Before any other call.
void use_cache(const std::filesystem::path& folder);

std::optional<std::string> read_cached(const std::string& key);
void write_cached(const std::string& key, const std::string& value);

}  // namespace epifuse
