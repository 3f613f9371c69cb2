// The steps of attention that an engine needs when it multiplies the matrices itself.
#pragma once

#include <cstdint>

#include "qmill/attention.h"
#include "qmill/context.h"
#include "qmill/tensor.h"

namespace qmill {

/// y = the weights that `attention` would give for the dot products `x`, with a default scale of 1.
/// A hidden key gets exactly 0, and so does all of a row that sees none.
struct SoftmaxArgs {
  TensorView x{};  ///< f32, f16 or bf16 [batch, heads, queries, keys], with any outer strides.
  TensorView y{};  ///< Likewise. It may be `x` itself.
  bool causal = false;
  AttentionMask mask{};
  AttentionScores scores{};
  TensorView query_lengths{};  ///< Optional i32 [batch].
  TensorView key_lengths{};    ///< Likewise.
};

void softmax(Context& ctx, const SoftmaxArgs& args);

/// What the bytes of a u8 tensor stand for.
enum class ByteType : uint8_t { kInt8, kFp8 };

/// y = (x * scale + bias) * gain, computed in f32 and rounded to nearest, ties to even. INT8 and
/// FP8 (E4M3) saturate, and a NaN stays one in FP8 and is 0 in INT8.
///
/// x and y are f32, f16, bf16 or u8, and do not overlap. They have the same shape of up to four
/// axes, with a contiguous last axis and any other strides, so views split, transpose and repeat
/// heads.
struct ConvertArgs {
  TensorView x{};
  TensorView y{};
  ByteType x_bytes = ByteType::kInt8;
  ByteType y_bytes = ByteType::kInt8;
  TensorView scale{};  ///< Optional f32 [1].
  TensorView bias{};   ///< Optional, f32, f16 or bf16. Its outer axes are broadcast.
  TensorView gain{};   ///< Likewise.
  /// Optional i32 [batch, tokens]. Then one of x and y is padded, [batch, tokens, heads, dim], and
  /// the other is [rows, heads, dim], and this gives each token's row. One that is out of range,
  /// such as -1, marks padding, which in y becomes zeros. The padded shape is the one broadcast to.
  TensorView rows{};
};

void convert(Context& ctx, const ConvertArgs& args);

}  // namespace qmill
