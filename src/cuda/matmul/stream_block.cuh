// A streaming block's share of the product, and the ring through which each warp reads its weights.
#pragma once

#include <climits>

#include "cuda/matmul/stream.h"
#include "cuda/matmul/tile_product.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/warp_copy.cuh"
#include "cuda/tile/half2.cuh"
#include "cuda/tile/ring.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda::stream {

using tiled::kLanes;
using tiled::kSlabRows;
using tiled::kTileCols;
using tiled::kTileSteps;

constexpr int kWarps = StreamPlan::kWarps;
constexpr int kThreads = kWarps * kLanes;
/// It has the shortest run, and so takes the jobs that one warp does for the block.
constexpr int kLastWarp = kWarps - 1;

/// What a block receives from the other of its pair. The sums of the slabs that it finishes follow.
struct Inbox {
  ptx::Mbarrier squares_here;
  ptx::Mbarrier sums_here;
  double squares[StreamPlan::kMaxTokens];
};
static_assert(sizeof(Inbox) == StreamPlan::kInboxBytes);

/// What the end of the kernel needs to know of a slab, worked out while the block waits.
struct alignas(16) SlabOutput {
  /// The warps whose runs end inside the slab.
  int first_warp;
  int end_warp;
  int row;   ///< Its first, in the whole product.
  int rows;  ///< What its weight has from there on.
};
static_assert(sizeof(SlabOutput) == StreamPlan::kSlabOutputBytes);
static_assert(sizeof(ptx::Mbarrier) == StreamPlan::kBarrierBytes);

struct Block {
  /// `kernel_width` is a constant of a kernel.
  __device__ Block(const StreamProduct& product, int index, std::byte* shared_memory,
                   int kernel_width)
      : p(product),
        width(kernel_width),
        shared(shared_memory),
        rank(index & pair_bits()),
        first_slab(index >> pair_bits()),
        tokens(p.plan.group_tokens) {
    if (first_slab >= p.plan.blocks) find_group();
    slabs = p.plan.block_slabs - (first_slab < p.plan.full_blocks ? 0 : 1);
  }

  __device__ int pair_bits() const { return p.plan.pair_bits; }
  __device__ bool paired() const { return ptx::kHopper && pair_bits() != 0; }

  /// Which tiles of each of its slabs the block multiplies.
  __device__ int tiles() const { return p.plan.slab_tiles.value(); }
  __device__ int first_tile() const { return rank * tiles(); }

  struct Slab {
    const WeightList::Part& part;
    int index;  ///< Within the part.
  };

  /// Where one of the block's slabs lies among all.
  __device__ int group(int i) const { return first_slab + i * p.plan.blocks; }

  __device__ Slab slab(int i) const {
    const WeightList::Part& part = p.weights.part_of(group(i));
    return {part, group(i) - part.first_group};
  }

  /// One token's row, each tile of it scaled on its own.
  __device__ half* activations(int token) const {
    return at<half>(p.plan.shared.activations) + token * pitch();
  }
  __device__ int pitch() const { return tiles() * kTileCols + StreamPlan::kRowPadding; }

  /// These have an entry for each token.
  __device__ float* tile_scales(int tile) const {
    return at<float>(p.plan.shared.tile_scales) + tile * width;
  }
  __device__ double* tile_squares(int tile) const {
    return at<double>(p.plan.shared.tile_squares) + tile * width;
  }
  __device__ float* norm_factors() const { return tile_scales(tiles()); }

  __device__ std::byte* slots(int warp) const {
    return shared + warp * p.plan.slots * p.plan.slot_bytes;
  }

  /// Partial sums, as accumulators: [two tokens, row pair]. The piece of a run that reaches a
  /// slab's end leaves them with the slab. A piece that does not is its warp's last, and leaves
  /// them in the warp's slots.
  __device__ float4* slab_sums(int slab) const { return sums(p.plan.shared.slab_sums, slab); }
  __device__ float4* warp_sums(int warp) const { return reinterpret_cast<float4*>(slots(warp)); }
  __device__ float4* adapter_sums(int slab) const { return sums(p.plan.shared.adapter_sums, slab); }

  /// Of a pair's slabs, a block finishes every other one.
  __device__ float4* received_sums(int slab) const {
    return sums(p.plan.shared.inbox + sizeof(Inbox), slab / 2);
  }
  __device__ Inbox& inbox() const { return *at<Inbox>(p.plan.shared.inbox); }

  /// Stores a warp's accumulators for eight tokens as such sums.
  __device__ void put(float4* target, const float (&values)[4], int lane, int octet = 0) const {
    if (const int duo = 4 * octet + lane % 4; 2 * duo < tokens)
      target[duo * tiled::kRowPairs + lane / 4] = {values[0], values[1], values[2], values[3]};
  }

  __device__ float* row_scales(int slab) const {
    return at<float>(p.plan.shared.row_scales) + slab * kSlabRows;
  }
  __device__ SlabOutput& output(int slab) const {
    return at<SlabOutput>(p.plan.shared.slab_outputs)[slab];
  }

  __device__ WeightTables tables() const {
    return {shared + p.plan.shared.tables, p.plan.table_copies};
  }

  template <class T>
  __device__ T* at(int offset) const {
    return reinterpret_cast<T*>(shared + offset);
  }

  const StreamProduct& p;
  int width;  ///< The most tokens that the kernel takes.
  std::byte* shared;
  int rank;  ///< Within a pair.
  int first_slab;
  int slabs;
  int tokens;
  int first_token = 0;
  /// A block that only pads the grid repeats another's work, and so stays as long as the others.
  bool is_spare = false;

 private:
  __device__ float4* sums(int offset, int slab) const {
    return at<float4>(offset) + slab * ((p.plan.group_tokens + 1) / 2) * tiled::kRowPairs;
  }

  __device__ void find_group() {
    unsigned group = static_cast<unsigned>(first_slab) / p.plan.blocks;
    first_slab -= group * p.plan.blocks;
    is_spare = group >= p.plan.token_groups;
    group %= p.plan.token_groups;
    first_token = group * p.plan.group_tokens;
    tokens = min(static_cast<int>(p.in.tokens) - first_token, tokens);
  }
};

/// Tiles [begin, begin + count) of a block's slabs, counted from the start of `slab`.
struct TileRun {
  TileRun() = default;
  __device__ TileRun(const Block& block, int warp) {
    const int first = warp * block.p.plan.warp_tiles.value();
    slab = uniform(first / block.p.plan.slab_tiles);
    begin = first - slab * block.tiles();
    count = min(block.slabs * block.tiles() - first, block.p.plan.warp_tiles.value());
  }

  /// Where the piece that lies in `slab` ends.
  __device__ int end(int slab_tiles) const { return min(begin + count, slab_tiles); }

  __device__ void next_piece(int slab_tiles) {
    count -= slab_tiles - begin;
    begin = 0;
    ++slab;
  }

  int slab;
  int begin;
  int count;
};

/// One warp's run, on its way from global memory.
class WeightRing {
 public:
  static constexpr int kWholePiece = INT_MAX;

  __device__ WeightRing(const Block& block, int warp, int lane)
      : block_(block),
        slots_(block.slots(warp)),
        barriers_(block.at<ptx::Mbarrier>(block.p.plan.shared.barriers) +
                  warp * block.p.plan.slots),
        lane_(lane),
        next_slab_(warp * gridDim.x + blockIdx.x) {
    if (warp < block.p.plan.warps && lane < block.p.plan.slots)
      ptx::warp_copy_init(&barriers_[lane]);
    ptx::fence_mbarrier_init();
    __syncwarp();
  }

  /// Starts the first copies.
  __device__ void start(const TileRun& run) {
    unfetched_ = run;
    fill(0, block_.p.plan.early_slots);
  }

  /// And the others.
  __device__ void fill_up() {
    fill(block_.p.plan.early_slots, block_.p.plan.slots);
    look_ahead(block_.p.plan.ahead_bytes);
  }

  /// Asks L2 for what follows the ring's tiles, as far as it lies in one piece with them.
  __device__ void look_ahead(int bytes) const {
    if (min(bytes, left_) > 0 && ptx::elect_one())
      ptx::cp_async_bulk_prefetch_l2(source_, min(bytes, left_));
  }

  /// Waits for the next tile.
  __device__ const std::byte* front() {
    ptx::warp_copy_wait(&barriers_[position_.stage], position_.parity);
    return slots_ + position_.stage * block_.p.plan.slot_bytes;
  }

  /// Reuses its slot. `Holds` is whether the plan may have `hold_tiles`.
  template <bool Holds>
  __device__ void pop() {
    __syncwarp();
    fetch(position_.stage);
    if (Holds && ++popped_ == block_.p.plan.hold_tiles) ptx::griddep_launch_dependents();
    position_.advance(block_.p.plan.slots);
  }

 private:
  __device__ void fill(int first, int end) {
#pragma unroll 1
    for (int slot = first; slot < end; ++slot) fetch(slot);
  }

  /// Once a warp's own run is on its way, it keeps memory busy with the next kernel's weights.
  __device__ void prefetch_next() {
    const Prefetch& next = block_.p.next;
#pragma unroll 1
    for (; next_slab_ < next.count; next_slab_ += kWarps * gridDim.x) {
      if (ptx::elect_one())
        ptx::cp_async_bulk_prefetch_l2(next.slabs + next_slab_ * next.slab_bytes, next.bytes);
    }
  }

  __device__ void open_piece() {
    const int tiles = block_.tiles();
    const auto [part, index] = block_.slab(unfetched_.slab);
    tile_bytes_ = part.shape.tile_bytes();
    const int offset = (block_.first_tile() + unfetched_.begin) * tile_bytes_;
    source_ = part.slabs + index * part.slab_bytes + offset;
    const int end = (block_.first_tile() + unfetched_.end(tiles)) * tile_bytes_;
    left_ = min(end, static_cast<int>(part.slab_bytes)) - offset;
    unfetched_.next_piece(tiles);
  }

  __device__ void fetch(int slot) {
    if (left_ <= 0) {
      if (unfetched_.count <= 0) return prefetch_next();
      open_piece();
    }
    const int bytes = min(left_, tile_bytes_);
    std::byte* const destination = slots_ + slot * block_.p.plan.slot_bytes;
    ptx::warp_copy(destination, source_, bytes, &barriers_[slot], lane_);
    source_ += bytes;
    left_ -= bytes;
  }

  const Block& block_;
  std::byte* slots_;
  ptx::Mbarrier* barriers_;
  int lane_;
  int next_slab_;
  RingPosition position_;
  TileRun unfetched_;                  // After the open piece,
  const std::byte* source_ = nullptr;  // of which these bytes are left.
  int left_ = 0;
  int popped_ = 0;
  int tile_bytes_ = 0;
};

}  // namespace qmill::cuda::stream
