// One warp's run of tiles: the ring through which they arrive, and their products.
#pragma once

#include "cuda/matmul/matvec_block.cuh"
#include "cuda/matmul/matvec_tile.cuh"
#include "cuda/ptx/timed_wait.cuh"
#include "cuda/ptx/warp_copy.cuh"
#include "cuda/tile/ring.cuh"

namespace qmill::cuda::matvec {

/// Lane i works out where the run's i-th tile lies, so the warp does that arithmetic only once.
/// Sets of tiles are masks of lanes.
class WarpRun {
 public:
  __device__ WarpRun(const Block& block, int warp, int lane)
      : block_(block),
        plan_(block.plan),
        warp_(warp),
        lane_(lane),
        slots_(block.shared + warp * plan_.slots * plan_.slot_bytes),
        barriers_(block.at<ptx::Mbarrier>(plan_.shared.barriers) + warp * plan_.slots),
        next_chunk_(warp * plan_.group_blocks.value() + block.rank) {
    if (warp < plan_.warps && lane < plan_.slots) ptx::warp_copy_init(&barriers_[lane]);
    ptx::fence_mbarrier_init();
    __syncwarp();
    const int length = plan_.run_tiles.value();
    const int place = warp * length + lane;
    const int index = place / plan_.slab_tiles;
    const int tile = place - index * block.slab_tiles();
    const Strip strip = block.strip(index);
    const WeightList::Part& part = block.p.weights.parts[strip.part];
    const int offset = tile * part.shape.tile_bytes();
    const int slab_bytes = static_cast<int>(part.slab_bytes);
    source_ = part.slabs + int64_t{strip.slab} * slab_bytes + offset;
    bytes_ = min(slab_bytes - offset, part.shape.tile_bytes());
    own_piece_ =
        Piece::of(index, strip, tile, max(min(length - lane, block.slab_tiles() - tile), 0));
    ptx::forget(source_);
    ptx::forget(bytes_);
    ptx::forget(own_piece_.bits);
    unfetched_ = unused_ = __ballot_sync(kAllLanes, lane < length && index < block.strips());
  }

  __device__ int tiles() const { return __popc(unused_); }

  /// Points each tile at its expert, once the block's experts are known. The tiles of a missing
  /// expert are dropped.
  __device__ void find_experts() {
    const int id = block_.choices().ids[own_piece_.use()];
    source_ += id * block_.p.routing.expert_bytes;
    unfetched_ = unused_ &= __ballot_sync(kAllLanes, id >= 0);
  }

  /// Starts the copies into the unfilled ring slots below `end`.
  __device__ void fill(int end) {
#pragma unroll 1
    for (; filled_ < end && unfetched_ != 0; ++filled_) fetch(filled_);
  }

  /// While the previous kernel runs, fills the early slots and then prefetches the next product's
  /// weights into L2. The warps take turns, at the pace at which memory delivers. In a burst, their
  /// reads would queue up in front of the previous kernel's.
  __device__ void read_ahead_in_turns(uint32_t start) {
    uint32_t due = start + warp_ * plan_.turn_clocks;
#pragma unroll 1
    for (int turn = 0; turn < plan_.turns; ++turn, due += kWarps * plan_.turn_clocks) {
      for (int left;
           (left = uniform(static_cast<int>(due - static_cast<uint32_t>(clock())))) > 0;) {
        if (ptx::mbarrier_try_wait(block_.input_ready(), 0, left / 2)) return;
      }
      turn < plan_.early_slots&& unfetched_ != 0 ? fill(turn + 1) : prefetch_next();
    }
  }

  /// Makes the next piece the current one for `multiply`. This needs no activations.
  __device__ void open_piece() {
    count_ = 0;
    if (unused_ == 0) return;
    const int first = __ffs(unused_) - 1;
    piece_ = {__shfl_sync(kAllLanes, own_piece_.bits, first)};
    count_ = piece_.tiles();
    unused_ &= ~1U << (first + count_ - 1);
    input_ = piece_.first_tile() + (block_.is_sum() ? piece_.use() * block_.slab_tiles() : 0);
    format_ = static_cast<int>(part().format);
    ptx::forget(input_);
    ptx::forget(format_);
  }

  /// Leaves the sums of each piece in shared memory.
  __device__ __forceinline__ void multiply() {
#pragma unroll 1
    for (; count_ > 0; open_piece()) {
      ptx::forget(lane_);  // Otherwise every format's addresses are computed before this loop.
      float2 sums{};
      block_.tables().visit(
          static_cast<Format>(format_), part(),
          [&]<class Encoding>(Encoding, SharedTable table) { multiply<Encoding>(table, sums); });
      const int pair = lane_ / 4;
      if (block_.is_sum()) {
        const float2 scales = block_.row_scales(piece_.strip())[pair];
        const float weight = block_.choices().factors[piece_.use()];
        sums = {sums.x * scales.x * weight, sums.y * scales.y * weight};
      }
      block_.partial_sums(piece_.strip() + warp_)[pair] = sums;  // Four lanes have the same.
    }
  }

 private:
  __device__ const WeightList::Part& part() const { return block_.p.weights.parts[piece_.part()]; }

  __device__ void fetch(int slot) {
    const int owner = __ffs(unfetched_) - 1;
    unfetched_ &= unfetched_ - 1;
    const uintptr_t source = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(source_), owner);
    ptx::warp_copy(slots_ + slot * plan_.slot_bytes, reinterpret_cast<const std::byte*>(source),
                   __shfl_sync(kAllLanes, bytes_, owner), &barriers_[slot], lane_);
  }

  /// Prefetches one chunk of the next kernel's weight into L2. That keeps memory busy once the warp
  /// has requested all of its own tiles.
  __device__ void prefetch_next() {
    const NextWeight& next = block_.p.next;
    if (next_chunk_ >= next.chunks) return;
    const int chunk = next_chunk_ / next.slabs;
    const int slab = next_chunk_ - chunk * next.slabs.value();
    if (ptx::elect_one()) {
      ptx::cp_async_bulk_prefetch_l2(
          next.data + slab * next.slab_bytes + chunk * NextWeight::kChunkBytes,
          NextWeight::kChunkBytes);
    }
    next_chunk_ += kWarps * plan_.group_blocks.value();
  }

  /// Multiplies the current piece. Without `AffineCodes`, all eight columns of the mma hold
  /// the same values.
  template <class Encoding>
  __device__ __forceinline__ void multiply(SharedTable table, float2& sums) {
    constexpr bool kAffine = AffineCodes<Encoding>;
    const half* const x[] = {block_.activations(0) +
                             (kAffine ? half_step_offset(lane_) : 8 * (lane_ / 8))};
    int steps = block_.p.weights.steps - piece_.first_tile() * kTileSteps;
#pragma unroll 1
    do {
      const float scale = block_.tile_scales()[input_];
      const std::byte* const data = slots_ + position_.stage * plan_.slot_bytes;
      ptx::warp_copy_wait(&barriers_[position_.stage], position_.parity);
      float2 products;
      if constexpr (kAffine) {
        products = multiply_codes<Encoding>(data, steps, table, lane_, x[0] + input_ * kTileCols);
      } else {
        float columns[1][4] = {};
        multiply_tile<Encoding>(data, steps, table, lane_, x, input_ * kTileCols, columns);
        products = {columns[0][0], columns[0][2]};
      }
      __syncwarp();
      unfetched_ != 0 ? fetch(position_.stage) : prefetch_next();
      if (++multiplied_ == plan_.hold_tiles) ptx::griddep_launch_dependents();
      position_.advance(plan_.slots);
      sums = {fmaf(products.x, scale, sums.x), fmaf(products.y, scale, sums.y)};
      ++input_;
      steps -= kTileSteps;
    } while (--count_ > 0);
    if constexpr (kAffine) sums = {warp_sum<4>(sums.x), warp_sum<4>(sums.y)};
  }

  const Block& block_;
  const MatvecPlan& plan_;
  int warp_;
  int lane_;
  std::byte* slots_;
  ptx::Mbarrier* barriers_;
  RingPosition position_;
  int next_chunk_;
  int multiplied_ = 0;
  int filled_ = 0;

  // This lane's tile.
  const std::byte* source_;
  int bytes_;
  Piece own_piece_;  // The piece that would begin with this tile.

  // The current piece.
  Piece piece_{};
  int count_ = 0;
  int input_ = 0;  // Its first tile of activations.
  int format_ = 0;

  uint32_t unfetched_;  // The tiles whose copies have not started.
  uint32_t unused_;     // The tiles of the pieces that have not been opened.
};

}  // namespace qmill::cuda::matvec
