// JSON within the limits. Each fault is a `FileError` that names `source`.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <span>
#include <string>

#include "io/metadata.h"

namespace qmill::io {

struct JsonSize {
  size_t values = 0;  ///< An empty list or object counts twice.
  size_t objects = 0;
};

/// Measures a text without parsing it, so that one past the limits costs no memory.
JsonSize measure_json(std::span<const std::byte> text, const std::string& source);

nlohmann::json parse_json_object(std::span<const std::byte> text, const std::string& source);

nlohmann::json read_json(const std::filesystem::path& path, size_t max_bytes);

[[noreturn]] void fail_to_parse(const std::string& source, const nlohmann::json::exception& error);

/// Parses an object of many small members, and holds one at a time. `text` has been measured.
void for_each_member(std::span<const std::byte> text, const std::string& source,
                     const std::function<void(const std::string&, const nlohmann::json&)>& visit);

Metadata to_metadata(const nlohmann::json& object, const std::string& source);

}  // namespace qmill::io
