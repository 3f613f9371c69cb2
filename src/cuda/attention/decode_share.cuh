// What a decode block works on, and its shared memory.
#pragma once

#include <type_traits>

#include "cuda/attention/decode_warp.cuh"
#include "plan/attention/decode.h"

namespace qmill::attn {

/// What a decode kernel is built for.
template <class T, int Dim, bool Quantized, bool Wide, bool Small, bool Turing = false>
struct DecodeConfig {
  using Element = T;
  /// The configuration for Turing or for later GPUs. A kernel must have the same template arguments
  /// on every architecture, so it selects its own configuration through this alias.
  template <bool OnTuring>
  using For = DecodeConfig<T, Dim, Quantized, Wide, Small, OnTuring>;

  static constexpr DecodeShape kShape{
      .dim = Dim, .wide = Wide, .quantized = Quantized, .turing = Turing, .small = Small};
  static constexpr int kDim = Dim;
  static constexpr bool kQuantized = Quantized;
  static constexpr bool kWide = Wide;
  static constexpr bool kTeams = kShape.has_teams();
  static constexpr int kWarps = kShape.warps();
  static constexpr int kTileKeys = kShape.tile_keys();
  static constexpr int kTokens = kShape.tokens();
  static constexpr int kWarpRows = kShape.warp_rows();
  static constexpr int kRows = kShape.rows();
  /// Tiles of codes that are half as large as 16-bit ones have a second stage.
  static constexpr int kStages =
      Quantized && !kShape.large() && kTileKeys == DecodeShape{Dim, Wide}.tile_keys() ? 2 : 1;
  /// The buffers of a stage: one for keys and one for values, or a single one that they take in
  /// turn.
  static constexpr int kBuffers = kShape.large() && !Quantized ? 1 : 2;
  /// A warp looks up the pages of this many steps at once, one in each lane. Those steps are a
  /// *run*. For any size of team, a run ends with the last pipeline stage.
  static constexpr int kRunSteps = 24;

  /// The rows of queries. With a 16-bit cache, the new tokens' keys and values follow them.
  using RowTile =
      cuda::SwizzledTile<round_up(kRows + (Quantized ? 0 : kFirstQueryMember * kTokens), 8), Dim>;
  using Attention =
      std::conditional_t<Quantized, QuantizedWarpAttention<RowTile, kWarpRows, kTileKeys, Dim>,
                         WarpAttention<T, RowTile, kWarpRows, kTileKeys, Dim>>;

  static_assert(sizeof(Partial<Dim>) == kShape.partial_bytes());
  static_assert(kRunSteps % (kRows / kWarpRows * kStages) == 0 && kRunSteps + kStages <= 32);
  static_assert(kRunSteps % (2 * kStages) == 0, "Each run starts with the same barrier parity");
  static_assert(kPageTokens % kTileKeys == 0);
  static_assert(kTokens <= kTileKeys && kTokens <= kv::Group::kTokens);
  static_assert(kBuffers == 2 || (kStages == 1 && !kTeams));
};

/// With shared prefixes, the wide kernel first attends to the prefixes (the *prefix pass*), and the
/// narrow kernel follows it with the remaining keys.
template <class C>
__device__ bool is_prefix_pass(const Problem& p) {
  return C::kTeams && p.batch.prefixes.present();
}

template <class C>
__device__ bool follows_prefix_pass(const Problem& p) {
  return !C::kWide && !C::kShape.large() && p.batch.prefixes.present();
}

/// Waits until the kernel that makes the queries has ended. The prefix pass lets the next kernel
/// start only after that, so the main pass need not wait, and runs beside it.
template <class C>
__device__ void await_queries(const DecodeParams& p) {
  if (!follows_prefix_pass<C>(p)) ptx::griddep_wait();
}

/// The base 2 logarithm of a positive `count`, rounded up.
__device__ inline int ceil_log2(int count) { return 32 - __clz(count - 1); }

/// A `DecodePiece` with its rows and tiles. The rows run through a token's heads first.
template <class C>
struct DecodeShare : DecodePiece {
  DecodeSequence<C::kShape> sequence;
  int first_query;  ///< The first query head, among those of the KV head.
  int heads;        ///< The number of query heads, or 0 if the piece has no work.

  __device__ DecodeShare(const DecodeParams& p, const DecodePiece& piece)
      : DecodePiece(piece), sequence(p, piece.sequence_index) {
    const bool exists = part < p.split.parts_for(C::kShape, sequence.tokens);
    const int part_heads = p.split.part_heads[exists ? tokens() - 1 : 0];
    first_query = part * part_heads;
    heads = exists ? min(part_heads, p.group - first_query) : 0;
    // A pack of sequences with a shared prefix uses its first member's row of the page table.
    if (is_prefix_pass<C>(p)) sequence.index = p.batch.prefixes.member(sequence.queries.outer);
  }

  __device__ int tokens() const { return C::kWide ? sequence.tokens : 1; }
  __device__ int rows() const { return tokens() * heads; }

  /// The base 2 logarithm of the warps that it takes to hold the rows.
  __device__ int team_shift() const {
    return C::kTeams ? ceil_log2(ceil_div<unsigned>(rows(), C::kWarpRows)) : 0;
  }

  __device__ Query query(const Problem& p, int row) const {
    // Adding 0.5 keeps the approximate quotient away from whole numbers.
    const int token = C::kWide ? __float2int_rz(__fdividef(row + 0.5F, heads)) : 0;
    const int head = kv_head * p.group + first_query + row - token * heads;
    if constexpr (C::kWide) return sequence.query(head, token);
    return {sequence.index, head, 0, sequence.keys.tokens - 1, sequence.keys.tokens};
  }

  /// The keys that the cache held before the call.
  __device__ int past(const Problem& p) const {
    return sequence.keys.tokens - (p.appends ? tokens() : 0);
  }

  /// The first key of the tile that `warp` fetches in `round`. Negative after the last.
  __device__ int start(int round, int warp) const {
    return sequence.tiles.start((round * splits + split) * C::kWarps + warp);
  }

  /// Whether every query sees every key of the tile at `start`. A query of padding sees none.
  __device__ bool sees_all(const Visibility& visibility, int start) const {
    return start >= visibility.begin(sequence.keys.tokens - 1) &&
           start + C::kTileKeys <= sequence.position(0) && !visibility.blocks.present &&
           sequence.tokens == sequence.queries.tokens;
  }
};

/// A warp's place in its team: the warps that multiply different rows with the same tiles. Member m
/// of team t is warp `m * teams + t`, so the first tiles of a round go to different teams.
template <class C>
class Team {
 public:
  __device__ Team(const DecodeShare<C>& share, int warp)
      : shift_(share.team_shift()), index_(C::kTeams ? warp & (teams() - 1) : warp) {
    first_row = C::kTeams ? (warp << shift_) / C::kWarps * C::kWarpRows : 0;
  }

  int first_row;  ///< The first query row of this warp.

  __device__ unsigned round(unsigned step) const { return step >> shift_; }

  /// The warp whose tile the team takes in `step`.
  __device__ int owner(unsigned step) const { return step * teams() % C::kWarps + index_; }

  __device__ void sync() const {
    if (shift_ == 0) return __syncwarp();
    ptx::bar_sync(1 + index_, 32 << shift_);
  }

 private:
  __device__ int teams() const { return C::kWarps >> shift_; }

  int shift_;
  int index_;
};

/// The queries, and the keys and values that the call appends, as the tensor cores take them.
template <class C, bool Quantized = C::kQuantized>
struct NewRows {
  C::RowTile tile;

  static constexpr int appended_row(int token, int member) {
    return C::kRows + kFirstQueryMember * token + member;
  }
};

template <class C>
struct NewRows<C, true> {
  C::RowTile tile;
  CodeTile<kv::Group::kTokens, C::kDim> appended[kFirstQueryMember];  ///< Token t has slot t.
  float staging[C::kWarps][C::kDim];
  float query_scales[C::kRows];
};

/// Where a tile lies. Null if it does not exist, or the cache lacks its page.
struct alignas(16) TileSource {
  const std::byte* keys;
  const std::byte* values;
};

template <class C>
struct DecodeShared {
  struct Tiles {
    C::Attention::Tile buffers[C::kBuffers];

    __device__ auto& keys() { return buffers[0]; }
    __device__ auto& values() { return buffers[C::kBuffers - 1]; }
  };
  union Warp {
    Tiles stages[C::kStages];
    Partial<C::kDim> results[C::kWarpRows];
  };

  static_assert(C::kQuantized || sizeof(Warp) % 128 == 0, "`copy_async` swizzles addresses");

  Warp warps[C::kWarps];
  NewRows<C> rows;
  // The next members are in shared memory because the accumulators leave no registers for them.
  TileSource sources[C::kWarps][C::kRunSteps + C::kStages];  ///< One for each round of a run.
  DecodeShare<C> share;
  DecodePiece next;
  ptx::Mbarrier refilled[C::kWarps][C::kStages][C::kBuffers];  ///< For bulk copies of tiles.
};

}  // namespace qmill::attn
