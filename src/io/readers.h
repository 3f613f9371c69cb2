// The reader of each container, and what they share.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "io/checkpoint.h"

namespace qmill::io {

Checkpoint read_gguf(const std::filesystem::path& path);
Checkpoint read_safetensors_folder(const std::filesystem::path& folder);
Checkpoint read_adapter_folder(const std::filesystem::path& folder);

/// A tensor of `file` that has no data yet. Throws if its name or shape is past the limits.
StoredTensor declare_tensor(const MappedFile& file, std::string name, std::string type,
                            std::span<const uint64_t> shape);

}  // namespace qmill::io
