// Attention's inner loops, as a table for each instruction set.
#pragma once

#include <array>
#include <cfloat>
#include <cstddef>
#include <cstdint>

#include "qmill/kv_cache.h"

namespace qmill::cpu {

inline constexpr int kChunkKeys = kPageTokens;

/// The queries that share a pass over the keys, and their online softmax.
struct QueryRows {
  static constexpr int kRows = 4;

  const float* queries;  ///< [kRows, the width of the keys].
  float* out;            ///< [kRows, the width of the values], not divided by `sum`.
  std::array<float, kRows> max = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
  std::array<float, kRows> sum{};
  std::array<float, size_t{kChunkKeys} * kRows> scores{};  ///< Of the current chunk.

  float& score(int key, int row) { return scores[key * kRows + row]; }
};

/// Up to `kChunkKeys` neighbouring keys, or their values.
struct Chunk {
  const std::byte* data;
  int64_t stride_bytes;
  int width;  ///< A multiple of 8.
  int keys;
  DType type;
};

struct ChunkKernels {
  /// Sets the scores to the dot products times `factor`.
  void (*score)(const Chunk& keys, float factor, QueryRows& rows);
  /// Takes the scores for exponents of 2, and adds the values under their weights.
  void (*accumulate)(const Chunk& values, QueryRows& rows);
};

struct AttentionKernels {
  const char* name;
  ChunkKernels f32;
  ChunkKernels f16;
  ChunkKernels bf16;

  const ChunkKernels& of(DType type) const {
    if (type == DType::kF32) return f32;
    return type == DType::kF16 ? f16 : bf16;
  }
};

extern const AttentionKernels kPortableAttention;
extern const AttentionKernels kAvx2Attention;  ///< Defined on x86-64 alone.

}  // namespace qmill::cpu
