#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <span>
#include <string>

#include "io/metadata.h"

namespace qmill::io {

/// Parses a JSON object within the limits. Throws a `FileError` that names `source`.
nlohmann::json parse_json_object(std::span<const std::byte> text, const std::string& source);

Metadata to_metadata(const nlohmann::json& object, const std::string& source);

}  // namespace qmill::io
