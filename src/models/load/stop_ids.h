// The tokens that end an answer.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "io/checkpoint.h"

namespace qmill::models {

/// The ids that the files give as end tokens, and those that the vocabulary's own text shows to be
/// such. They are sorted, and there may be none. A folder's may lie past the model's vocabulary.
/// Throws `FileError` for a damaged file.
std::vector<int32_t> stop_ids(const io::Checkpoint& checkpoint);

/// The same for a GGUF file or a folder that is not open. The folder needs no weights.
std::vector<int32_t> read_stop_ids(const std::filesystem::path& path);

/// The tokens that the checkpoint's makers say must never be generated. They may be out of range.
std::vector<int64_t> suppressed_ids(const io::Checkpoint& checkpoint);

}  // namespace qmill::models
