// All that comes between the QKV projection and attention, for callers that attend on their own.
#pragma once

#include "qmill/context.h"
#include "qmill/self_attention.h"
#include "qmill/tensor.h"
#include "qmill/unfused.h"

namespace qmill {

/// For each token, in one launch:
///
///     q, k, v = its heads of `qkv` + bias
///     q, k, v = rope(norm(q)), rope(norm(k)), norm(v)  at the token's position
///     cache   gets k and v at that position, unless it lacks the page
///     out     = (q, k, v) * out_scale, or q * out_scale alone
///
/// Each result is computed in f32 and rounded once. Rows of padding, and rows that no sequence
/// brings, get zeros. `batch`, `norm` and `rope` are as for `self_attention`.
struct PrepareQkvArgs {
  /// f32, f16 or bf16 [tokens, heads + 2 * kv_heads, head_dim], with any outer strides.
  TensorView qkv{};
  /// Of that shape, or [tokens, heads, head_dim]. It may be those very heads of `qkv`. It has a
  /// float type, or is u8 and saturates as in `convert`.
  TensorView out{};
  int kv_heads = 0;
  SequenceBatch batch{};  ///< It has a page table if there is a cache.
  TensorView bias{};      ///< Optional f32 [heads + 2 * kv_heads, head_dim].
  HeadNorm norm{};
  Rope rope{};
  /// Optional f32 [1 or sequences, pairs]: radians a position, in place of `rope.frequencies`.
  TensorView frequencies{};
  /// Optional f32 [1 or sequences, positions, pairs, 2], contiguous in its last two axes: cosines
  /// and sines that include the amplitude. A position that it lacks turns by the frequencies.
  TensorView rope_table{};
  KvCache cache{};                ///< Optional.
  bool caches_unrotated = false;  ///< Whether the cache gets the keys from before `rope`.
  TensorView out_scale{};         ///< Optional f32 [1].
  ByteType out_bytes = ByteType::kFp8;
};

void prepare_qkv(Context& ctx, const PrepareQkvArgs& args);

}  // namespace qmill
