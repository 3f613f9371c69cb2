#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "qmill/context.h"
#include "qmill/kv_cache.h"
#include "qmill/tensor.h"

namespace qmill {

/// Cuts positions into blocks. A query in block I of head h sees a key in block J if
///
///     I - J < local_blocks    or    (J + h * step + 1) % vertical_stride == 0
///
/// where step is max(1, vertical_stride / heads) with `per_head`, and 0 without.
struct BlockSparsity {
  int block_size = 0;  ///< 0 hides nothing.
  int local_blocks = 1;
  int vertical_stride = 1;
  bool per_head = false;
};

/// Which keys a query sees: those that every part allows. Key j has position j, and the last query
/// of a sequence has the position of its last key.
struct AttentionMask {
  int window = 0;          ///< If positive, only keys fewer than this many positions away.
  int sink_tokens = 0;     ///< The first keys, which the window never leaves behind.
  BlockSparsity blocks{};  ///< For causal attention alone.
  TensorView keep{};       ///< Optional u8 [batch or 1, heads or 1, queries or 1, keys]; 0 hides.
};

/// The score of the query at position p of head h for key j. In order:
///
///     z  = scale * (q . k)
///     z  = soft_cap * tanh(z / soft_cap)
///     z += alibi_slopes[h] * (j - p) + relative_bias[h, r + clamp(j - p, -r, r)] + bias[.., j]
///
/// Each tensor is optional.
struct AttentionScores {
  std::optional<float> scale{};  ///< Positive. The default is 1 / sqrt(head_dim).
  float soft_cap = 0;            ///< 0 leaves scores uncapped.
  TensorView alibi_slopes{};     ///< f32 [heads].
  TensorView relative_bias{};    ///< f32, f16 or bf16 [heads, 2 r + 1]. See `t5_buckets`.
  TensorView bias{};             ///< f32, f16 or bf16 [batch or 1, heads or 1, queries or 1, keys].
  TensorView sink_logits{};      ///< f32 [heads]: the score of one more key, whose value is zero.
};

/// Where the queries or the keys of each sequence lie. At most one tensor is given; both are i32.
struct SequenceBounds {
  /// [batch]: the leading tokens of each sequence that count. The others may hold anything.
  TensorView lengths{};
  /// [batch + 1], ascending, for tensors without a batch axis: sequence b has the tokens from
  /// `starts[b]` up to `starts[b + 1]`. The output of a token of no sequence is not written.
  TensorView starts{};
};

/// The GPU kernel for tiles of many queries. The CPU takes `kAuto` alone.
enum class AttentionPath : uint8_t {
  kAuto,
  kMma,    ///< Any GPU.
  kWgmma,  ///< Hopper, for 16-bit heads of up to 512 channels in whole, aligned 16-byte pieces.
};

/// out = softmax(scores) V over the visible keys, without ever storing the scores.
///
/// q, k and v share one type of f32, f16 and bf16. They have a contiguous last axis and any other
/// strides, so they may be views of one packed tensor. `kv_heads` divides `heads`, and query head h
/// reads KV head `h / (heads / kv_heads)`. `out` overlaps no input. A query that sees no key, and
/// one past its sequence's length, gets zeros. The same call gives the same bits.
struct AttentionArgs {
  TensorView q{};    ///< [batch, queries, heads, head_dim].
  TensorView k{};    ///< [batch, keys, kv_heads, head_dim].
  TensorView v{};    ///< [batch, keys, kv_heads, value_dim].
  TensorView out{};  ///< f32, f16 or bf16 [batch, queries, heads, value_dim].
  /// Optional output, f32 [batch, queries, heads]: the natural logarithm of the softmax's divisor.
  TensorView log_sum_exp{};
  bool causal = false;  ///< Hides the keys after a query's position.
  AttentionMask mask{};
  AttentionScores scores{};
  SequenceBounds queries{};  ///< Of `q`, `out` and `log_sum_exp`.
  SequenceBounds keys{};     ///< Of `k` and `v`.
  /// With `page_table`, i32 [batch, max_pages], this takes the place of `k` and `v`. Key j lies in
  /// row `j % kPageTokens` of page `page_table[b, j / kPageTokens]`, and `keys.lengths` counts
  /// them. On a GPU, `q` has the cache's type, or bf16 if that is quantized.
  KvCache cache{};
  TensorView page_table{};
  AttentionPath path = AttentionPath::kAuto;
};

/// The size of the workspace that `attention` needs. It depends on shapes, types and options such
/// as `causal`, and on no data pointer and no length.
size_t attention_workspace_bytes(const Context& ctx, const AttentionArgs& args);

/// The kernel and work split that `attention` would use, as a line for people to read.
std::string describe_attention(const Context& ctx, const AttentionArgs& args);

/// The CPU throws if a length or start is out of range. A GPU cannot: there such a sequence has an
/// unspecified result, but nothing outside the tensors is touched.
void attention(Context& ctx, const AttentionArgs& args, Workspace workspace);

/// T5's bucket for each distance j - p from `-max_distance` to `max_distance`. Taking these columns
/// of a [heads, buckets] table gives `AttentionScores::relative_bias`.
std::vector<int32_t> t5_buckets(int buckets, int max_distance, bool bidirectional);

}  // namespace qmill
