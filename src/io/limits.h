// Bounds on what a file may declare, well above what real files need. They keep a damaged file
// from costing much time or memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qmill::io {

inline constexpr size_t kMaxTensors = 1 << 20;
inline constexpr size_t kMaxRank = 8;
inline constexpr int64_t kMaxElements = int64_t{1} << 40;  ///< Of one tensor.
inline constexpr size_t kMaxKeys = 1 << 16;
inline constexpr size_t kMaxArrayValues = 1 << 22;  ///< Over all arrays of a GGUF file.
inline constexpr size_t kMaxNameBytes = 1 << 10;    ///< Of a key or a tensor.
inline constexpr size_t kMaxHeaderBytes = 1 << 27;  ///< Of a GGUF header, or of any JSON text.
inline constexpr int kMaxJsonDepth = 32;
inline constexpr int64_t kMaxParts = 9999;  ///< Of a split GGUF file.

}  // namespace qmill::io
