// Bounds on what a model's files may declare, above what real files need. They keep a damaged file
// from costing much time or memory. docs/models.md lists them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qmill::io {

/// Of a GGUF header, of an index, and of a folder's safetensors headers together.
inline constexpr size_t kMaxHeaderBytes = 28 << 20;
inline constexpr size_t kMaxConfigBytes = 8 << 20;
inline constexpr size_t kMaxTokenizerBytes = 128 << 20;  ///< Of tokenizer.json.
inline constexpr size_t kMaxKeys = 1 << 16;
inline constexpr size_t kMaxNameBytes = 1 << 9;  ///< Of a key, a tensor or a shard.
inline constexpr size_t kMaxRank = 8;
inline constexpr int64_t kMaxElements = int64_t{1} << 40;  ///< Of one tensor.
inline constexpr int64_t kMaxFiles = 9999;                 ///< A model's parts or shards.

inline constexpr size_t kMaxGgufTensors = 1 << 16;
inline constexpr size_t kMaxArrayValues = 1 << 22;  ///< Over all arrays of a GGUF file.

/// A folder has up to four tensors for each matrix of each expert.
inline constexpr size_t kMaxFolderTensors = 200'000;
inline constexpr size_t kMaxJsonValues = 201'000;      ///< Of a JSON file.
inline constexpr size_t kMaxMemberValues = 1 << 10;    ///< Of one entry of a safetensors header.
inline constexpr size_t kMaxJsonValueBytes = 1 << 20;  ///< With its key, and the space around it.
inline constexpr int kMaxJsonDepth = 32;

}  // namespace qmill::io
