// The paged cache of keys and values, and the sequences that a step brings to it.
#pragma once

#include <cstdint>

#include "base/integer.h"
#include "qmill/kv_cache.h"
#include "qmill/tensor.h"

namespace qmill {

inline constexpr int kPageTokens = 64;

constexpr bool is_quantized(KvType type) { return type != KvType::kF16 && type != KvType::kBF16; }

/// The type of the tensors that hold a cache.
constexpr DType cache_dtype(KvType type) {
  if (is_quantized(type)) return DType::kU8;
  return type == KvType::kF16 ? DType::kF16 : DType::kBF16;
}

/// The channels that a cache keeps of a head, the last of them zeros: whole 16-byte pieces, which
/// GPUs copy fastest.
constexpr int cache_channels(KvType type, int head_dim) {
  return round_up(head_dim, is_quantized(type) ? 16 : 8);
}

/// The elements that a cache has for one head of one token.
constexpr int cache_row_width(KvType type, int head_dim) {
  const int channels = cache_channels(type, head_dim);
  if (!is_quantized(type)) return channels;
  return (type == KvType::kNvfp4 ? channels / 2 + channels / 16 : channels) + int{sizeof(float)};
}

/// One layer's keys or values. Slots that hold no token may hold anything, NaN included, so pages
/// need no clearing.
struct KvPages {
  /// `cache_dtype(type)` [pages, kv_heads, kPageTokens, cache_row_width(type, head_dim)],
  /// contiguous and aligned to 16 bytes. `kv::Group` gives the order of a quantized page's bytes.
  TensorView data{};
  KvType type = KvType::kF16;
  /// If positive, the scale that new tokens are quantized with. Otherwise each head of each token
  /// takes the one that just covers its largest value.
  float fixed_scale = 0;
};

/// Both have the same 16-bit type, or each has any quantized one.
struct KvCache {
  KvPages keys{};
  KvPages values{};
};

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
};

}  // namespace qmill
