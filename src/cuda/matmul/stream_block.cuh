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
/// The last warp has the shortest run, so it takes the jobs that one warp does for the block.
constexpr int kLastWarp = kWarps - 1;

/// What a block receives from the other block of its pair. In shared memory, this is followed by
/// that block's partial sums for the slabs that this block stores.
struct Inbox {
  ptx::Mbarrier squares_here;
  ptx::Mbarrier sums_here;
  double squares[StreamPlan::kMaxTokens];
};
static_assert(sizeof(Inbox) == StreamPlan::kInboxBytes);

/// What the epilogue needs to know of a slab. It is computed while the block waits for its input.
struct alignas(16) SlabOutput {
  /// The warps whose runs end inside the slab.
  int first_warp;
  int end_warp;
  int row;   ///< The slab's first row, counted over the whole product.
  int rows;  ///< The rows of its weight from `row` on.
};
static_assert(sizeof(SlabOutput) == StreamPlan::kSlabOutputBytes);
static_assert(sizeof(ptx::Mbarrier) == StreamPlan::kBarrierBytes);

struct Block {
  /// `kernel_width` is the kernel's `Width` template argument.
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

  /// The index of the block's i-th slab among the slabs of all weights.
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

  /// The next three arrays have an entry for each token.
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

  /// Partial sums, laid out as mma accumulators: [pair of tokens, pair of rows]. A *piece* is the
  /// part of a warp's run that lies in one slab. A piece that reaches the slab's end writes to
  /// `slab_sums`. Any other piece is its warp's last, and writes to `warp_sums`, which reuses the
  /// warp's ring.
  __device__ float4* slab_sums(int slab) const { return sums(p.plan.shared.slab_sums, slab); }
  __device__ float4* warp_sums(int warp) const { return reinterpret_cast<float4*>(slots(warp)); }
  __device__ float4* adapter_sums(int slab) const { return sums(p.plan.shared.adapter_sums, slab); }

  /// The other block's partial sums for a slab. Each block of a pair stores every other slab.
  __device__ float4* received_sums(int slab) const {
    return sums(p.plan.shared.inbox + sizeof(Inbox), slab / 2);
  }
  __device__ Inbox& inbox() const { return *at<Inbox>(p.plan.shared.inbox); }

  /// Stores a warp's accumulators for eight tokens in the layout of the partial sums.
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
  int rank;  ///< The block's index within its pair.
  int first_slab;
  int slabs;
  int tokens;
  int first_token = 0;
  /// Whether the block only pads the grid. It then repeats another block's work without storing it,
  /// so that it stays resident as long as the others.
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

/// The ring buffer through which one warp reads its run of tiles from global memory.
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

  /// Starts the copies into the first `early_slots` slots.
  __device__ void start(const TileRun& run) {
    unfetched_ = run;
    fill(0, block_.p.plan.early_slots);
  }

  /// Starts the copies into the remaining slots, and prefetches the tiles after them into L2.
  __device__ void fill_up() {
    fill(block_.p.plan.early_slots, block_.p.plan.slots);
    look_ahead(block_.p.plan.ahead_bytes);
  }

  /// Prefetches into L2 up to `bytes` that follow the ring's tiles, within the current piece.
  __device__ void look_ahead(int bytes) const {
    if (min(bytes, left_) > 0 && ptx::elect_one())
      ptx::cp_async_bulk_prefetch_l2(source_, min(bytes, left_));
  }

  /// Waits for the next tile.
  __device__ const std::byte* front() {
    ptx::warp_copy_wait(&barriers_[position_.stage], position_.parity);
    return slots_ + position_.stage * block_.p.plan.slot_bytes;
  }

  /// Refills the slot of the front tile. `Holds` is whether the plan may have `hold_tiles`.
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

  /// Prefetches the next kernel's weights into L2. That keeps memory busy once the warp has
  /// requested all of its own tiles.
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
  TileRun unfetched_;                  // The tiles after the piece that is being fetched.
  const std::byte* source_ = nullptr;  // The next byte to fetch of that piece.
  int left_ = 0;
  int popped_ = 0;
  int tile_bytes_ = 0;
};

}  // namespace qmill::cuda::stream
