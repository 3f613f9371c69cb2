// Weights of integers from GPTQ, AWQ and compressed-tensors checkpoints. Once packed, they are
// `Weight`s like any other.
#pragma once

#include <cstdint>

#include "qmill/context.h"
#include "qmill/tensor.h"
#include "qmill/weight.h"

namespace qmill {

/// A linear layer's tensors as its checkpoint stores them: on the host, with contiguous last axes.
/// An i32 packs p = 32 / bits codes or zero points. With g the group of column k,
///
///     W[n, k] = scales[g, n] * (code[k, n] - zero[g, n])
///
/// With `kCompressedInt`, each tensor but `g_idx` is the transpose of GPTQ's, and `qzeros` may be
/// absent, for zero points of 2^(bits - 1). In place of i32 words, `qzeros`, and with 8 bits
/// `qweight`, may be u8: a signed byte for each number, less 2^(bits - 1).
struct GroupedTensors {
  /// `kGptq`, `kGptqV2`, `kAwq` or `kCompressedInt`, as the checkpoint's settings say.
  Format format = Format::kGptq;
  int bits = 4;              ///< 4, or except with AWQ also 8.
  int64_t group_size = 128;  ///< -1 makes one group. The last group may be short.
  TensorView qweight{};      ///< i32 [cols / p, rows], or with AWQ [cols, rows / p].
  TensorView qzeros{};       ///< i32 [groups, rows / p].
  TensorView scales{};       ///< f16, bf16 or f32 [groups, rows].
  TensorView g_idx{};        ///< Optional, except with AWQ: i32 [cols], each column's group.
  /// Scales are packed as f16, which holds each bf16 number from 2^-17 to 65280 exactly. Packing
  /// refuses a layer whose largest scale lies outside that range. This flag lets smaller ones pass,
  /// for a layer whose output is then negligible, such as an expert that training left unused.
  bool allow_underflow = false;
};

/// The descriptor of `tensors` on `device`. Point its `data` at `packed_bytes` bytes, and pack it.
Weight describe_weight(const GroupedTensors& tensors, Device device);

/// `weight` is what `describe_weight` gave. Nothing is lost but the rounding of scales to f16. This
/// allocates and waits for the device.
void pack_weight(Context& ctx, const GroupedTensors& tensors, const Weight& weight);

/// Whether two layers can be one gated weight: they agree in all but their values, `g_idx` too.
bool can_pack_gated(const GroupedTensors& gate, const GroupedTensors& up);

/// `weight` is what `describe_weight` gave for `gate`, with twice the rows.
void pack_gated_weight(Context& ctx, const GroupedTensors& gate, const GroupedTensors& up,
                       const Weight& weight);

/// The exact inverse of `pack_weight`. It writes the tensors, `g_idx` if that is present. Their
/// format, bits and group size must be the weight's.
void unpack_weight(Context& ctx, const Weight& weight, const GroupedTensors& tensors);

}  // namespace qmill
