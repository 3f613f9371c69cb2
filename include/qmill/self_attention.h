#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "qmill/attention.h"
#include "qmill/kv_cache.h"
#include "qmill/rope.h"
#include "qmill/tensor.h"

namespace qmill {

/// The sequences of one step, the same for every layer. All tensors are i32 on the op's device.
///
/// A sequence that brings n tokens has them at the positions from `length - n` to `length - 1`.
/// Position t lies in slot `t % kPageTokens` of page `page_table[sequence, t / kPageTokens]`.
/// A sequence with no new token, or with length 0, is padding.
struct SequenceBatch {
  TensorView lengths{};     ///< [sequences], counting the new tokens.
  TensorView page_table{};  ///< [sequences, max_pages]. Entries past a length may hold anything.
  /// Optional [sequences + 1], ascending from 0: sequence s brings the rows from `row_starts[s]` up
  /// to `row_starts[s + 1]`. Without it, it brings row s alone, which is the fastest way to decode.
  TensorView row_starts{};
  /// Optional [tokens, 1 or 3]: the positions that RoPE takes in place of the tokens' own, as for a
  /// tree of drafts or an image. They change neither slots nor masks.
  TensorView rope_positions{};
  /// Promises that no kernel which may still be running writes these tensors or the cache, as in a
  /// CUDA graph that takes one step. A GPU then fetches keys and values while the kernel before it
  /// is still making `qkv`.
  bool settled = false;
  /// With `row_starts`, promises that no sequence brings more tokens than this. 0 promises nothing.
  /// With up to 16, or 8 for heads of over 256 channels, a GPU leaves out the kernels for prefill.
  int max_new_tokens = 0;
  /// Optional, and only without `row_starts`: a copy of what `find_shared_prefixes` wrote for this
  /// batch. A GPU then reads a shared prefix once for up to 16 sequences. Results differ only by
  /// rounding. It has no effect with a window, block sparsity, ALiBi, a mask or a bias, or with
  /// heads of over 256 channels.
  TensorView shared_prefixes{};
};

inline constexpr int kSharedPrefixRows = 4;

/// Finds the sequences whose rows of `page_table` start with the same pages, and describes them in
/// `out`, [kSharedPrefixRows, sequences]. All three tensors are i32 on the host, and the first two
/// are those of a `SequenceBatch` in which each sequence brings one token. The description stays
/// true while the sequences grow.
///
/// Returns how many keys fewer `self_attention` then reads. It takes a second launch for that, so
/// leave `shared_prefixes` out if those keys and their values have under `least_shared_bytes`.
int64_t find_shared_prefixes(const TensorView& page_table, const TensorView& lengths,
                             const TensorView& out);

/// Where `shared_prefixes` breaks even on an H200. Sequences that read the same pages at the same
/// time find them in L2 even without it.
constexpr int64_t least_shared_bytes(int64_t sequences) { return (80 + 3 * sequences) << 20; }

/// RMS norm over each head: x * weight / sqrt(mean(x^2) + eps).
struct HeadNorm {
  TensorView query_weight{};  ///< Optional f32 [head_dim].
  TensorView key_weight{};    ///< Optional f32 [head_dim].
  float eps = 1e-6F;          ///< Positive.
  TensorView value_weight{};  ///< Optional f32 [head_dim]. Ones give a norm without weights.
};

/// The heads in a row of `qkv`.
enum class RowHeads : uint8_t {
  kQkv,  ///< The queries, the keys and the values.
  kQk,   ///< The queries and the keys. A value starts as its key does, before norm and RoPE.
  kQ,    ///< The queries alone. Another layer has already appended the tokens to the cache.
};

/// How many heads follow the queries for each KV head.
constexpr int kv_members(RowHeads heads) {
  if (heads == RowHeads::kQ) return 0;
  return heads == RowHeads::kQk ? 1 : 2;
}

/// All that a decoder layer does between its projections. For each token, in order:
///
///     q, k, v = the token's row: `heads` query heads, then the key heads, then the value heads
///     q, k, v = rope(norm(q)), rope(norm(k)), norm(v)  at the token's position
///     cache   gets k and v at that position, rounded to its type
///     out     = softmax(scores) V                      over the visible positions up to its own
///
/// The cache gives `head_dim` and `kv_heads`, which divides `heads`; query head h reads KV head
/// `h / (heads / kv_heads)`. `qkv` and `out` are f32, f16 or bf16, with a contiguous last axis and
/// any row stride and alignment. `qkv` is not modified, and `out` overlaps no input. Rows of
/// padding, and rows that no sequence brings, get zeros. The same call gives the same bits.
///
/// A GPU also rounds the queries to the cache's type, or to bf16 if that is quantized.
///
/// `norm` and `rope` count as weights, which a graph's ops read while the ops before them still
/// run. Within one graph, your own kernels and copies may write them, but qmill's ops may not.
struct SelfAttentionArgs {
  TensorView qkv{};  ///< [tokens, (heads + kv_members(row_heads) * kv_heads) * head_dim].
  TensorView out{};  ///< [tokens, heads * head_dim].
  int heads = 0;
  KvCache cache{};
  SequenceBatch batch{};
  Rope rope{};
  HeadNorm norm{};
  AttentionMask mask{};  ///< A sequence's queries are the tokens that it brings.
  AttentionScores scores{};
  AttentionPath path = AttentionPath::kAuto;  ///< A forced one takes all but single tokens.
  RowHeads row_heads = RowHeads::kQkv;

  int64_t tokens() const { return qkv.shape[0]; }
  int64_t sequences() const { return batch.lengths.shape[0]; }
  int kv_heads() const { return static_cast<int>(cache.keys.data.shape[1]); }
};

/// The size of the workspace that `self_attention` needs. It also serves the same call with fewer
/// tokens or sequences, or without `row_starts`, and depends on no data pointer and no length.
size_t self_attention_workspace_bytes(const Context& ctx, const SelfAttentionArgs& args);

/// The kernels and work split that `self_attention` would use, as a line for people to read.
std::string describe_self_attention(const Context& ctx, const SelfAttentionArgs& args);

/// What it launches depends on shapes alone, so one CUDA graph serves every length.
///
/// The CPU throws if `batch` is inconsistent or names a page that the cache lacks. A GPU cannot:
/// there such a sequence has an unspecified result, but nothing outside the tensors is touched.
void self_attention(Context& ctx, const SelfAttentionArgs& args, Workspace workspace);

}  // namespace qmill
