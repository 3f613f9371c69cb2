// What the `quantization_config` of a folder says. A layer's own tensors show the rest, because
// checkpoints mix formats by layer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "io/checkpoint.h"
#include "qmill/weight.h"

namespace qmill::models {

/// For layers of integers.
struct GroupedScheme {
  Format format;
  int64_t group_size;
  bool act_order = false;   ///< Whether a layer cannot do without its `g_idx`,
  bool asymmetric = false;  ///< or with compressed-tensors, without its zero points.
};

struct Quantization {
  std::string name{};  ///< Empty if the checkpoint states none.
  std::optional<GroupedScheme> grouped{};
  /// The block that shares a scale, for FP8 layers that have such blocks.
  int64_t block_rows = 128;
  int64_t block_cols = 128;
  bool scales_cache = false;  ///< Whether it was calibrated for a quantized KV cache.
  /// Whether its FP8 and int8 layers are meant to take activations of their own type.
  bool native_activations = false;
};

/// Throws `FileError`, with its name, for a scheme that qmill lacks.
Quantization read_quantization(const io::Checkpoint& checkpoint);

}  // namespace qmill::models
