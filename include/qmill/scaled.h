// Weights from FP8, int8 and NVFP4 checkpoints. Once packed, they are `Weight`s like any other.
#pragma once

#include <cstdint>

#include "qmill/context.h"
#include "qmill/tensor.h"
#include "qmill/weight.h"

namespace qmill {

/// A linear layer's tensors as its checkpoint stores them: on the host, and contiguous.
///
///     FP8:    W[n, k] = scale of the block that holds (n, k) * E4M3 code
///     int8:   W[n, k] = scale of row n * code
///     NVFP4:  W[n, k] = scale of row n * group_scales[n, k / 16] * E2M1 code
struct ScaledTensors {
  Format format = Format::kF8_E4M3;  ///< Or `kI8` or `kNVFP4`.
  /// u8. For FP8 and int8, [rows, cols] with no NaN. For NVFP4, [rows, cols / 2] with the even
  /// column in the low nibble, or without `group_scales` the rows of GGUF blocks. Its `cols` is a
  /// multiple of 64.
  TensorView codes{};
  TensorView group_scales{};  ///< Only NVFP4: u8 [rows, cols / 16], E4M3 from 0 to 448.
  /// f32 of two axes, each less than 2^64 in magnitude. An axis has one entry for the whole of the
  /// weight's axis, or one for each block. The first may also have one for each row.
  TensorView scales{};
  /// The last blocks may be short. Only FP8 may have several in a row, of a multiple of 128
  /// columns.
  int64_t block_rows = 128;
  int64_t block_cols = 128;
};

/// The descriptor of `tensors` on `device`. Point its `data` at `packed_bytes` bytes, and pack it.
/// Its format is `kF8_E4M3_128` if a row has several scales.
Weight describe_weight(const ScaledTensors& tensors, Device device);

/// `weight` is what `describe_weight` gave. This allocates and waits for the device.
void pack_weight(Context& ctx, const ScaledTensors& tensors, const Weight& weight);

/// `weight` is what `describe_weight` gave for both `gate` and `up`, with twice the rows.
void pack_gated_weight(Context& ctx, const ScaledTensors& gate, const ScaledTensors& up,
                       const Weight& weight);

/// The exact inverse of `pack_weight`. It writes the tensors, which have the shapes that they had.
void unpack_weight(Context& ctx, const Weight& weight, const ScaledTensors& tensors);

}  // namespace qmill
