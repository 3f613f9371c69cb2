// The main loop of a decode block: a warp's way through the tiles of keys and values.
#pragma once

#include "cuda/attention/decode_tokens.cuh"

namespace qmill::attn {

/// `SwizzledTile::copy_async` by one warp, in half the instructions. A lane's chunks differ in the
/// low bits of their row alone, so one offset and some constants give all their places.
template <int Rows, int Cols>
__device__ void copy_async(cuda::SwizzledTile<Rows, Cols>& tile, const std::byte* source,
                           int64_t stride_bytes, int rows, int cols) {
  constexpr int kChunks = std::min(Cols / 8, 32);  // Those of a row that the warp takes at once.
  constexpr int kStep = 32 / kChunks;
  const unsigned first = threadIdx.x % 32 / kChunks;
  const unsigned index = threadIdx.x % kChunks;
  constexpr unsigned kChunkBytes = sizeof(uint4), kRowBytes = sizeof(tile.panels[0][0]);
  auto* bytes = reinterpret_cast<std::byte*>(&tile);
  const unsigned offset =
      (index / 8 * Rows + first) * kRowBytes + (index % 8 ^ first) * kChunkBytes;
  source += first * stride_bytes + index * kChunkBytes;
#pragma unroll
  for (int row = 0; row < Rows; row += kStep, source += kStep * stride_bytes) {
#pragma unroll
    for (int col = 0; col < Cols; col += 8 * kChunks) {
      ptx::cp_async(
          bytes + (offset ^ row % 8 * kChunkBytes) + (col / 64 * Rows + row) * kRowBytes,
          source + 2 * col,
          static_cast<int>(index * 8) + col < cols && row + static_cast<int>(first) < rows);
    }
  }
}

/// Each warp fetches one tile a round into its own buffers. The members of a team multiply each
/// other's tiles in turn, one a step, so the loop needs no barrier wider than a team.
///
/// Where tiles lie is worked out for a run of steps at a time, one in each lane. The loop then
/// needs little of the share, which the wide kernel has no registers for.
template <class C>
class TileWalk {
 public:
  using Share = DecodeShare<C>;

  /// Starts fetching.
  __device__ TileWalk(const DecodeParams& p, const Share& share, DecodeShared<C>& shared)
      : p_(p), shared_(shared), warp_(cuda::warp_index()), team_(share, warp_) {
    look_up(share, 0);
    if (!enter(share, 0)) return;
#pragma unroll 1
    for (int round = 0; round < C::kStages; ++round) {
      // Slots past the sequence's end, and those of new tokens, are not read and become zeros.
      // Only the two newest tiles have any.
      const int rows = share.past(p) - share.start(round, warp_);
      auto& stage = shared.warps[warp_].stages[round];
      copy(stage.keys(), p.keys, source(round).keys, rows);
      if constexpr (!kOneBuffer) copy(stage.values(), p.values, source(round).values, rows);
    }
    if constexpr (kOneBuffer) prefetch(source(0));
    prefetch(source(C::kStages));
  }

  /// Leaves the warp's results in place of its tiles. New keys set out for a tile as soon as its
  /// own have been used, and values likewise. With one buffer, each sets out when the other has
  /// been used, which keeps as many bytes in flight.
  __device__ void attend(const Share& share) {
    if (start_ < 0) return;
    Attention attention = begin();
    if (p_.appends) insert_tokens<true, !kOneBuffer>(share);
    for (unsigned run = 0, step = 0;;) {
      const unsigned round = team_.round(step);
      const int owner = team_.owner(step);
      const bool owns = !C::kTeams || owner == warp_;
      auto& stage = shared_.warps[owner].stages[round % C::kStages];
      await_tile(owns);
      attention.score(stage.keys());
      team_.sync();
      if constexpr (kOneBuffer) {
        copy(stage.values(), p_.values, source(round).values, share.past(p_) - start());
      } else if (owns) {
        copy(stage.keys(), p_.keys, source(round + C::kStages).keys);
      }
      if constexpr (C::kWide) find_visible(share);
      attention.weigh(
          p_.scoring, [&](int half) { return query(share, half); }, start(), visible_,
          !C::kWide && run + step == 0);
      if (kOneBuffer && p_.appends && run + step == 0) insert_tokens<false, true>(share);
      await_tile(owns);
      attention.accumulate(stage.values());
      team_.sync();
      if constexpr (kOneBuffer) {
        copy(stage.keys(), p_.keys, source(round + 1).keys);
      } else if (owns) {
        copy(stage.values(), p_.values, source(round + C::kStages).values);
      }

      if (++step == C::kRunSteps) {
        step = 0;
        look_up(share, ++run);
      }
      if (!enter(share, step)) break;
    }
    attention.store(shared_.warps[warp_].results);
  }

 private:
  using Attention = C::Attention;

  static constexpr bool kOneBuffer = C::kBuffers == 1;
  /// Added to a tile's first key if some query does not see some key of it.
  static constexpr int kMasked = 1;

  __device__ void look_up(Share share, int run) {
    // This is rare, and cheaper than the registers that would keep what it derives.
    unsigned lane = threadIdx.x;
    ptx::forget(lane);
    ptx::forget(share.sequence.index);
    ptx::forget(share.kv_head);
    lane %= 32;
    const int first = run * C::kRunSteps;
    const int fetched = share.start(team_.round(first) + lane, warp_);
    const int outer = fetched >= 0 ? p_.batch.key_outer(share.sequence, fetched) : -1;

    const int seen = share.start(team_.round(first + lane), team_.owner(lane));
    starts_ = seen + (share.sees_all(p_.visibility, seen) ? 0 : kMasked);

    const auto address = [&](const HeadRows& heads) {
      const std::byte* tile = heads.row(outer, p_.batch.key_token(fetched), share.kv_head);
      return p_.keys.has(outer) ? tile : nullptr;
    };
    __syncwarp();
    if (lane < C::kRunSteps + C::kStages) source(lane) = {address(p_.keys), address(p_.values)};
    __syncwarp();
  }

  __device__ TileSource& source(int round) const { return shared_.sources[warp_][round]; }
  __device__ int start() const { return start_ & ~kMasked; }

  /// Returns whether the team has a tile for `step`. The narrow kernel finds its first mask while
  /// the kernel before still runs. The wide one has no registers to keep a mask so long.
  __device__ bool enter(const Share& share, int step) {
    start_ = __shfl_sync(kAllLanes, starts_, step);
    if (!C::kWide && start_ >= 0) find_visible(share);
    return start_ >= 0;
  }

  __device__ void find_visible(const Share& share) {
#pragma unroll
    for (uint32_t& bits : visible_) bits = ~0U;
    if ((start_ & kMasked) == 0) return;
#pragma unroll
    for (int half = 0; half < Attention::kHalves; ++half)
      visible_[half] = p_.visibility.bits<uint32_t>(query(share, half), start());
  }

  __device__ Attention begin() const {
    if constexpr (C::kQuantized) {
      return {p_, shared_.rows.tile, team_.first_row, shared_.rows.query_scales};
    } else {
      return {shared_.rows.tile, team_.first_row};
    }
  }

  /// That of the lane's row of scores in `half`. Rows beyond the last repeat it.
  __device__ Query query(Share share, int half) const {
    unsigned lane = threadIdx.x;
    ptx::forget(lane);
    ptx::forget(share.sequence.keys.tokens);
    return share.query(p_, min(team_.first_row + 8 * half + lane % 32 / 4, share.rows() - 1));
  }

  __device__ void await_tile(bool owns) const {
    if (owns) ptx::cp_async_wait<C::kBuffers * C::kStages - 1>();
    team_.sync();
  }

  /// Only the tiles of a cache are contiguous.
  __device__ void prefetch(const TileSource& tile) const {
    if (!p_.batch.paged || tile.keys == nullptr || !ptx::elect_one()) return;
    ptx::cp_async_bulk_prefetch_l2(tile.keys, C::kTileKeys * p_.keys.token_stride);
    ptx::cp_async_bulk_prefetch_l2(tile.values, C::kTileKeys * p_.values.token_stride);
  }

  __device__ static void copy(Attention::Tile& tile, const HeadRows& heads, const std::byte* source,
                              int rows = kMaxCount) {
    if (source != nullptr) {
      if constexpr (C::kQuantized) {
        tile.copy_async(heads.encoding, source, heads.token_stride, rows, heads.dim);
      } else {
        copy_async(tile, source, heads.token_stride, rows, heads.dim);
      }
    }
    ptx::cp_async_commit();
  }

  /// Puts the new keys or values that belong in the warp's first tile there.
  template <bool Keys, bool Values>
  __device__ void insert_tokens(const Share share) {
    const int own = C::kWide ? share.start(0, warp_) : start();
    const int first_row = share.past(p_) - own;  // That of token 0, which may lie outside.
    if (own < 0 || first_row >= C::kTileKeys) return;
    ptx::cp_async_wait<C::kBuffers*(C::kStages - 1)>();
    __syncwarp();
    if constexpr (C::kWide) {
      const int end = min(share.tokens(), C::kTileKeys - first_row);
#pragma unroll 1
      for (int token = max(-first_row, 0); token < end; ++token)
        insert<Keys, Values>(token, first_row + token);
    } else {
      insert<Keys, Values>(0, first_row);
    }
  }

  template <bool Keys, bool Values>
  __device__ void insert(int token, int row) {
    auto& keys = shared_.warps[warp_].stages[0].keys();
    auto& values = shared_.warps[warp_].stages[0].values();
    NewRows<C>& from = shared_.rows;
    if constexpr (C::kQuantized) {
      if (Keys) copy_head(p_.keys, from.appended[kKeyMember].group(0), token, keys.group(row), row);
      if (Values)
        copy_head(p_.values, from.appended[kValueMember].group(0), token, values.group(row), row);
    } else {
#pragma unroll
      for (int first = 0; first < C::kDim / 8; first += 32) {
        const int i = first + threadIdx.x % 32;
        if (i >= C::kDim / 8) break;
        if (Keys) keys.chunk(row, i) = from.tile.chunk(from.appended_row(token, kKeyMember), i);
        if (Values)
          values.chunk(row, i) = from.tile.chunk(from.appended_row(token, kValueMember), i);
      }
    }
  }

  const DecodeParams& p_;
  DecodeShared<C>& shared_;
  const int warp_;
  const Team<C> team_;
  int starts_;  ///< Lane l has the first key of the run's step l. Negative after the last.
  int start_;
  uint32_t visible_[Attention::kHalves];
};

}  // namespace qmill::attn
