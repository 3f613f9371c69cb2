// The paged cache of keys and values, in memory that the caller owns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "qmill/context.h"
#include "qmill/rope.h"
#include "qmill/tensor.h"

namespace qmill {

inline constexpr int kPageTokens = 64;

/// How a cache stores its keys or values. The last three keep an f32 scale beside each head of each
/// token.
enum class KvType : uint8_t {
  kF16,
  kBF16,
  kInt8,
  kFp8,    ///< E4M3.
  kNvfp4,  ///< E2M1, with an E4M3 scale for each 16 channels.
};

constexpr bool is_quantized(KvType type) { return type != KvType::kF16 && type != KvType::kBF16; }

/// The type of the tensors that hold a cache.
constexpr DType cache_dtype(KvType type) {
  if (is_quantized(type)) return DType::kU8;
  return type == KvType::kF16 ? DType::kF16 : DType::kBF16;
}

/// The channels that a cache keeps of a head, the last of them zeros: whole 16-byte pieces, which
/// GPUs copy fastest.
constexpr int cache_channels(KvType type, int head_dim) {
  const int piece = is_quantized(type) ? 16 : 8;
  return (head_dim + piece - 1) / piece * piece;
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
  /// contiguous and aligned to 16 bytes. The order of the bytes within a page's head is private.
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
  int head_dim = 0;  ///< Up to `kMaxHeadDim`.
};

/// Tokens and their slots in a cache. Slot s is row `s % kPageTokens` of page `s / kPageTokens`. A
/// slot that the cache lacks, such as -1, is not written, and is read as zeros.
struct CacheTokensArgs {
  KvCache cache{};
  TensorView slots{};   ///< i32 [tokens].
  TensorView keys{};    ///< f32, f16 or bf16 [tokens, kv_heads, head_dim], with any outer strides.
  TensorView values{};  ///< Likewise.
};

/// Rounds or quantizes the tokens into their slots, which all differ.
void write_cache(Context& ctx, const CacheTokensArgs& args);
void read_cache(Context& ctx, const CacheTokensArgs& args);

/// Slot `to[i]` takes what slot `from[i]` held before the call, bit for bit. With `rope`, its keys
/// are instead turned on by `shifts[i]` positions, and stored anew.
struct MoveCacheArgs {
  KvCache cache{};
  TensorView from{};    ///< i32 [tokens, 1], or [tokens, kv_heads] if heads keep different tokens.
  TensorView to{};      ///< i32 [tokens], all different.
  Rope rope{};          ///< The one that turned the keys, which keep their amplitude.
  TensorView shifts{};  ///< i32 [tokens], with `rope`.
};

size_t move_cache_workspace_bytes(const Context& ctx, const MoveCacheArgs& args);
void move_cache(Context& ctx, const MoveCacheArgs& args, Workspace workspace);

}  // namespace qmill
