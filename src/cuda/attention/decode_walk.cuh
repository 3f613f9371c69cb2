// The main loop of a decode block: each warp fetches and multiplies tiles of keys and values.
#pragma once

#include "cuda/attention/decode_tokens.cuh"
#include "cuda/ptx/copy_evict_first.cuh"
#include "cuda/ptx/mbarrier_inval.cuh"

namespace qmill::attn {

/// `SwizzledTile::copy_async` by one warp, in half the instructions. A lane's chunks differ in the
/// low bits of their row alone, so one offset and some constants give all their places.
template <bool EvictFirst, int Rows, int Cols>
__device__ void copy_async(cuda::SwizzledTile<Rows, Cols>& tile, const std::byte* source,
                           int64_t stride_bytes, int rows, int cols) {
  // The 16-byte chunks of a row that the warp copies at once.
  constexpr int kChunks = std::min(Cols / 8, 32);
  constexpr int kStep = 32 / kChunks;
  const unsigned first = threadIdx.x % 32 / kChunks;
  const unsigned index = threadIdx.x % kChunks;
  constexpr unsigned kChunkBytes = sizeof(uint4), kRowBytes = sizeof(tile.panels[0][0]);
  auto* bytes = reinterpret_cast<std::byte*>(&tile);
  const unsigned offset =
      (index / 8 * Rows + first) * kRowBytes + (index % 8 ^ first) * kChunkBytes;
  source += first * stride_bytes + index * kChunkBytes;
  const uint32_t address = EvictFirst ? ptx::opaque_address(bytes + offset) : 0;
#pragma unroll
  for (int row = 0; row < Rows; row += kStep, source += kStep * stride_bytes) {
#pragma unroll
    for (int col = 0; col < Cols; col += 8 * kChunks) {
      const unsigned swizzle = row % 8 * kChunkBytes, ahead = (col / 64 * Rows + row) * kRowBytes;
      const bool valid =
          static_cast<int>(index * 8) + col < cols && row + static_cast<int>(first) < rows;
      if constexpr (EvictFirst) {
        ptx::cp_async_evict_first((address ^ swizzle) + ahead, source + 2 * col, valid);
      } else {
        ptx::cp_async(bytes + (offset ^ swizzle) + ahead, source + 2 * col, valid);
      }
    }
  }
}

/// Each warp fetches one tile a round into its own buffers. The members of a team multiply each
/// other's tiles in turn, one a step, so the loop needs no barrier wider than a team.
///
/// The tiles' addresses are looked up for a run of steps at a time, one in each lane. The loop then
/// needs few fields of the `DecodeShare`, which the wide kernel has no registers for.
template <class C>
class TileWalk {
 public:
  using Share = DecodeShare<C>;

  /// Starts fetching the warp's first tiles.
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
    if constexpr (kBulk) for_barriers([](ptx::Mbarrier* done) { ptx::mbarrier_init(done, 1); });
    if constexpr (kOneBuffer) prefetch(source(0));
    // This prefetch hides latency if there are few tiles. With many, memory bounds the loop, and it
    // only costs time.
    if (C::kWide || source(C::kStages + 1).keys == nullptr) prefetch(source(C::kStages));
  }

  /// Leaves the warp's results in the shared memory of its tiles. The copy of the next keys starts
  /// as soon as the current keys have been used, and likewise for values. With a single buffer, the
  /// values' copy starts after the keys' use, and the next keys' copy after the values' use.
  __device__ void attend(const Share& share) {
    if (start_ < 0) return;
    Attention attention = begin();
    if (p_.appends) insert_tokens<true, !kOneBuffer>(share);
    for (unsigned run = 0, step = 0;;) {
      const unsigned round = team_.round(step);
      const int owner = team_.owner(step);
      const bool owns = !C::kTeams || owner == warp_;
      auto& stage = shared_.warps[owner].stages[round % C::kStages];
      const bool first = run == 0 && round < C::kStages;
      await_tile(owns, 0, round);
      attention.score(stage.keys());
      team_.sync();
      if constexpr (kOneBuffer) {
        copy(stage.values(), p_.values, source(round).values, share.past(p_) - start());
      } else if (owns) {
        refill(stage.keys(), 0, round, first);
      }
      if constexpr (C::kWide) find_visible(share);
      attention.weigh(
          p_.scoring, [&](int half) { return query(share, half); }, start(), visible_,
          !C::kWide && run + step == 0);
      if (kOneBuffer && p_.appends && run + step == 0) insert_tokens<false, true>(share);
      await_tile(owns, 1, round);
      attention.accumulate(stage.values());
      team_.sync();
      if constexpr (kOneBuffer) {
        copy(stage.keys(), p_.keys, source(round + 1).keys);
      } else if (owns) {
        refill(stage.values(), 1, round, first);
      }

      if (++step == C::kRunSteps) {
        step = 0;
        look_up(share, ++run);
      }
      if (!enter(share, step)) break;
    }
    attention.store(shared_.warps[warp_].results);
    if constexpr (kBulk) for_barriers(ptx::mbarrier_inval);
  }

 private:
  using Attention = C::Attention;

  static constexpr bool kOneBuffer = C::kBuffers == 1;
  /// A tile of codes is contiguous and not swizzled, so a bulk copy can fetch it in a tenth of the
  /// instructions. The first tiles still come by `cp.async`, which can fill in zeros.
  static constexpr bool kBulk = ptx::kSm90 && C::kQuantized && !C::kWide;
  /// Added to a tile's first key if some query does not see some key of it.
  static constexpr int kMasked = 1;

  __device__ void look_up(Share share, int run) {
    // This runs rarely. `forget` makes the compiler recompute its terms, rather than keep them in
    // registers.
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

  /// The query of the lane's row of scores in `half`. Rows beyond the last get the last one's.
  __device__ Query query(Share share, int half) const {
    unsigned lane = threadIdx.x;
    ptx::forget(lane);
    ptx::forget(share.sequence.keys.tokens);
    return share.query(p_, min(team_.first_row + 8 * half + lane % 32 / 4, share.rows() - 1));
  }

  __device__ void await_tile(bool owns, int buffer, unsigned round) const {
    if (owns) ptx::cp_async_wait<C::kBuffers * C::kStages - 1>();
    // A stage's first tile awaits parity 1, which a new barrier passes.
    if constexpr (kBulk)
      ptx::mbarrier_wait(&barriers()[round % C::kStages][buffer], (round / C::kStages + 1) % 2);
    team_.sync();
  }

  /// Prefetches a tile into L2, if it lies in a cache. It is then contiguous, so its keys and its
  /// values take one instruction each.
  __device__ void prefetch(const TileSource& tile) const {
    if (!p_.batch.paged || tile.keys == nullptr || !ptx::elect_one()) return;
    ptx::cp_async_bulk_prefetch_l2(tile.keys, C::kTileKeys * p_.keys.token_stride);
    ptx::cp_async_bulk_prefetch_l2(tile.values, C::kTileKeys * p_.values.token_stride);
  }

  /// Starts fetching the keys (`buffer` 0) or the values (1) that follow those of `round` in their
  /// stage. `first` says whether that stage still holds what the constructor fetched.
  __device__ void refill(Attention::Tile& tile, int buffer, unsigned round, bool first) const {
    const HeadRows& heads = buffer == 0 ? p_.keys : p_.values;
    const TileSource& next = source(round + C::kStages);
    const std::byte* from = buffer == 0 ? next.keys : next.values;
    if constexpr (kBulk) {
      if (first && from != nullptr) {
        ptx::fence_proxy_async();
        __syncwarp();
      }
      ptx::Mbarrier* done = &barriers()[round % C::kStages][buffer];
      if (ptx::elect_one()) {
        const auto policy =
            p_.reads_once ? ptx::createpolicy_evict_first() : ptx::createpolicy_evict_normal();
        from != nullptr ? tile.copy_bulk(from, heads.token_stride, done, policy)
                        : ptx::mbarrier_arrive(done);
      }
      ptx::cp_async_commit();  // Keeps the count of groups that `await_tile` expects.
    } else {
      copy(tile, heads, from);
    }
  }

  __device__ auto& barriers() const { return shared_.refilled[warp_]; }

  /// Each of the first lanes calls `body` with one of the warp's barriers.
  template <class Body>
  __device__ void for_barriers(Body body) const {
    __syncwarp();
    if (const unsigned lane = threadIdx.x % 32; lane < C::kStages * C::kBuffers)
      body(&barriers()[lane / C::kBuffers][lane % C::kBuffers]);
    __syncwarp();
  }

  __device__ void copy(Attention::Tile& tile, const HeadRows& heads, const std::byte* source,
                       int rows = kMaxCount) const {
    if (source != nullptr) {
      if constexpr (C::kQuantized) {
        tile.copy_async(heads.encoding, source, heads.token_stride, rows, heads.dim);
      } else if (ptx::kHopper && !C::kWide && p_.reads_once) {
        copy_async<true>(tile, source, heads.token_stride, rows, heads.dim);
      } else {
        copy_async<false>(tile, source, heads.token_stride, rows, heads.dim);
      }
    }
    ptx::cp_async_commit();
  }

  /// Puts the new keys or values that belong in the warp's first tile there.
  template <bool Keys, bool Values>
  __device__ void insert_tokens(const Share share) {
    const int own = C::kWide ? share.start(0, warp_) : start();
    // The row of the first new token, which may lie outside the tile.
    const int first_row = share.past(p_) - own;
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
