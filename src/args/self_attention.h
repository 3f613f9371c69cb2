#pragma once

#include <cstdint>

#include "args/kv_cache.h"
#include "args/rope.h"
#include "qmill/attention.h"
#include "qmill/tensor.h"

namespace qmill {

inline constexpr int kMaxHeadDim = 256;

/// RMS norm over each head: x * weight / sqrt(mean(x^2) + eps).
struct HeadNorm {
  TensorView query_weight{};  ///< Optional f32 [head_dim].
  TensorView key_weight{};    ///< Optional f32 [head_dim].
  float eps = 1e-6F;
};

/// All that a decoder layer does between its projections. For each token, in order:
///
///     q, k, v = the token's row: `heads` query heads, then the key heads, then the value heads
///     q, k    = rope(norm(q)), rope(norm(k))           at the token's position
///     cache   gets k and v at that position, rounded to its type
///     out     = softmax(scores) V                      over the visible positions up to its own
///
/// The cache gives `kv_heads`, which divides `heads`; query head h reads KV head
/// `h / (heads / kv_heads)`. `qkv` and `out` are f32, f16 or bf16, with a contiguous last axis and
/// any row stride and alignment. `qkv` is not modified, and `out` overlaps no input. Rows of
/// padding, and rows that no sequence brings, get zeros. The same call gives the same bits.
///
/// A GPU kernel reads `norm` and `rope` while the kernel before it on the stream still runs, so
/// that kernel must not be the one that writes them.
struct SelfAttentionArgs {
  TensorView qkv{};  ///< [tokens, (heads + 2 * kv_heads) * head_dim].
  TensorView out{};  ///< [tokens, heads * head_dim].
  int heads = 0;
  int head_dim = 0;  ///< Up to `kMaxHeadDim`.
  KvCache cache{};
  SequenceBatch batch{};
  Rope rope{};
  HeadNorm norm{};
  AttentionMask mask{};  ///< A sequence's queries are the tokens that it brings.
  AttentionScores scores{};
  AttentionPath path = AttentionPath::kAuto;  ///< For sequences that bring several tokens.

  int64_t tokens() const { return qkv.shape[0]; }
  int64_t sequences() const { return batch.lengths.shape[0]; }
  int kv_heads() const { return static_cast<int>(cache.keys.data.shape[1]); }
};

}  // namespace qmill
