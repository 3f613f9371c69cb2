#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "args/kv_cache.h"
#include "args/rope.h"
#include "qmill/tensor.h"

namespace qmill {

inline constexpr int kMaxHeadDim = 256;

/// RMS norm over each head: x * weight / sqrt(mean(x^2) + eps).
struct HeadNorm {
  TensorView query_weight{};  ///< Optional f32 [head_dim].
  TensorView key_weight{};    ///< Optional f32 [head_dim].
  float eps = 1e-6F;
};

/// The GPU kernel for sequences that bring several tokens. The CPU takes `kAuto` alone.
enum class PrefillPath : uint8_t {
  kAuto,
  kMma,    ///< Any GPU.
  kWgmma,  ///< Hopper, for heads of up to 128 channels.
};

/// All that a decoder layer does between its projections. For each token, in order:
///
///     q, k, v = the token's row: `heads` query heads, then the key heads, then the value heads
///     q, k    = rope(norm(q)), rope(norm(k))           at the token's position
///     cache   gets k and v at that position, rounded to its type
///     out     = softmax(scale * q K^T) V               over the positions up to its own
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
  std::optional<float> scale{};  ///< Positive. The default is 1 / sqrt(head_dim).
  PrefillPath path = PrefillPath::kAuto;

  int64_t tokens() const { return qkv.shape[0]; }
  int64_t sequences() const { return batch.lengths.shape[0]; }
  int kv_heads() const { return static_cast<int>(cache.keys.shape[1]); }
  float score_scale() const { return scale.value_or(1 / std::sqrt(static_cast<float>(head_dim))); }
};

}  // namespace qmill
