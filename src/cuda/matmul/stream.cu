// Y = X W^T for up to eight tokens, bound by reading W.
//
// A block computes whole rows, so nothing is reduced across blocks. It lays its slabs end to end
// and gives each warp an equal run of their tiles. A warp streams its run through a ring of its
// own, with no producer and no block barrier, and fills that ring before the previous kernel has
// ended: memory stays busy across the gap between two kernels.

#include "cuda/launch.cuh"
#include "cuda/layouts/unpack.cuh"
#include "cuda/matmul/input.cuh"
#include "cuda/matmul/kernels.h"
#include "cuda/matmul/output.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/ring.cuh"

namespace qmill::cuda {
namespace {

using tiled::kLanes;
using tiled::kSlabRows;
using tiled::kTileCols;
using tiled::kTileSteps;

constexpr int kMaxTokens = StreamPlan::kMaxTokens;

/// This block's share of the product, and its shared memory.
struct Block {
  __device__ Block(const StreamParams& params, std::byte* shared_memory)
      : p(params),
        shared(shared_memory),
        first_slab(blockIdx.x % p.plan.blocks),
        slabs(ceil_div(p.weights.groups - first_slab, p.plan.blocks)),
        warp_tiles(ceil_div(slabs * p.weights.tiles, p.plan.warps)),
        first_token(int64_t{blockIdx.x / p.plan.blocks} * p.plan.group_tokens),
        tokens(static_cast<int>(min(p.in.tokens - first_token, int64_t{p.plan.group_tokens}))) {}

  struct Slab {
    const WeightList::Part& part;
    int index;  ///< Within the part.
  };

  __device__ Slab slab(int i) const {
    const int group = first_slab + i * p.plan.blocks;
    const WeightList::Part& part = p.weights.part_of(group);
    return {part, group - part.first_group};
  }

  __device__ int steps_in(int tile) const {
    return min(p.weights.steps - tile * kTileSteps, kTileSteps);
  }

  /// One token's row, each tile of it scaled on its own.
  __device__ half* activations(int token) const {
    const int pitch = p.weights.tiles * kTileCols + StreamPlan::kRowPadding;
    return at<half>(p.plan.shared.activations) + token * pitch;
  }

  /// These have an entry for each token.
  __device__ float* tile_scales(int tile) const {
    return at<float>(p.plan.shared.tile_scales) + tile * kMaxTokens;
  }
  __device__ double* tile_squares(int tile) const {
    return at<double>(p.plan.shared.tile_squares) + tile * kMaxTokens;
  }
  __device__ float* norm_factors() const { return tile_scales(p.weights.tiles); }

  /// Runs follow each other, so no two warps that share a slab have the same `slab + warp`, nor do
  /// any two slabs of different warps.
  __device__ float2* partial_sums(int slab, int warp, int token) const {
    const int entry = (slab + warp) * p.plan.group_tokens + token;
    return at<float2>(p.plan.shared.partial_sums) + entry * tiled::kRowPairs;
  }

  __device__ float* row_scales(int slab) const {
    return at<float>(p.plan.shared.row_scales) + slab * kSlabRows;
  }

  template <class T>
  __device__ T* at(int offset) const {
    return reinterpret_cast<T*>(shared + offset);
  }

  const StreamParams& p;
  std::byte* shared;
  int first_slab;
  int slabs;
  int warp_tiles;  ///< The length of each warp's run; the last ones may be cut short.
  int64_t first_token;
  int tokens;
};

/// One warp's run of tiles, on its way from global memory.
class WeightRing {
 public:
  /// Starts the first copies.
  __device__ WeightRing(const Block& block, int warp, int lane, int first, int count)
      : block_(block),
        slots_(block.shared + warp * block.p.plan.slots * block.p.plan.slot_bytes),
        barriers_(block.at<ptx::Mbarrier>(block.p.plan.shared.barriers) +
                  warp * block.p.plan.slots),
        lane_(lane),
        unfetched_(count) {
    if (lane < block.p.plan.slots) ptx::mbarrier_init(&barriers_[lane], ptx::kSm90 ? 1 : kLanes);
    ptx::fence_mbarrier_init();
    __syncwarp();
    if (count > 0) seek(first / block.p.weights.tiles, first % block.p.weights.tiles);
#pragma unroll 1
    for (int slot = 0; slot < block.p.plan.slots; ++slot) fetch(slot);
  }

  /// Waits for the next tile.
  __device__ const std::byte* front() {
    ptx::mbarrier_wait(&barriers_[position_.stage], position_.parity);
    return slots_ + position_.stage * block_.p.plan.slot_bytes;
  }

  /// Reuses its slot.
  __device__ void pop() {
    __syncwarp();
    fetch(position_.stage);
    position_.advance(block_.p.plan.slots);
  }

 private:
  __device__ void seek(int slab, int tile) {
    const auto [part, index] = block_.slab(slab);
    slab_ = slab;
    tile_ = tile;
    shape_ = part.shape;
    source_ = part.slabs + index * part.slab_bytes + int64_t{tile} * shape_.tile_bytes();
  }

  __device__ void fetch(int slot) {
    if (unfetched_ <= 0) return;
    if (tile_ == block_.p.weights.tiles) seek(slab_ + 1, 0);
    const int bytes = shape_.tile_bytes(block_.steps_in(tile_));
    std::byte* const destination = slots_ + slot * block_.p.plan.slot_bytes;
    if constexpr (ptx::kSm90) {
      if (ptx::elect_one()) {
        ptx::mbarrier_arrive_expect_tx(&barriers_[slot], bytes);
        ptx::cp_async_bulk(destination, source_, bytes, &barriers_[slot],
                           ptx::createpolicy_evict_first());
      }
    } else {
      for (int i = 16 * lane_; i < bytes; i += 16 * kLanes)
        ptx::cp_async(destination + i, source_ + i);
      ptx::cp_async_mbarrier_arrive(&barriers_[slot]);
    }
    source_ += bytes;
    ++tile_;
    --unfetched_;
  }

  const Block& block_;
  std::byte* slots_;
  ptx::Mbarrier* barriers_;
  int lane_;
  RingPosition position_;
  // The next tile to fetch.
  int unfetched_;
  int slab_ = 0;
  int tile_ = 0;
  tiled::Shape shape_{};
  const std::byte* source_ = nullptr;
};

/// Starts on the other reads that need not wait for the previous kernel.
__device__ void fetch_scales(const Block& block) {
  for (int i = threadIdx.x; i < block.slabs * kSlabRows / 4; i += blockDim.x) {
    const auto [part, index] = block.slab(i / 4);
    ptx::cp_async(block.row_scales(0) + 4 * i, part.row_scales + index * kSlabRows + 4 * (i % 4));
  }
  ptx::cp_async_commit();
  const Input& in = block.p.in;
  if (in.norm_weight == nullptr) return;
  for (int i = 32 * threadIdx.x; i < in.cols; i += 32 * blockDim.x)
    ptx::prefetch_l2(in.norm_weight + i);
}

/// Converts the activations into shared memory. A warp takes one tile of one token at a time, so a
/// tile's scale needs no block barrier, and has several loads in flight.
template <class T>
__device__ void stage_activations(const Block& block, int warp, int lane) {
  constexpr int kInFlight = 4;
  static_assert(kTileCols == kLanes * Run::kCols);
  const Input& in = block.p.in;
  const int tiles = block.p.weights.tiles;

  struct Piece {
    int tile;
    int token;
  };
  const auto column = [&](Piece piece) { return piece.tile * kTileCols + lane * Run::kCols; };
  const auto after = [&](Piece piece) {
    return piece.token + 1 < block.tokens ? Piece{piece.tile, piece.token + 1}
                                          : Piece{piece.tile + block.p.plan.warps, 0};
  };

  Run norm_weights;
  if (in.norm_weight != nullptr) norm_weights = load_norm_weights(in, column({warp, 0}));
  for (Piece piece{warp, 0}; piece.tile < tiles;) {
    StoredRun<T> runs[kInFlight];
    Piece ahead = piece;
#pragma unroll
    for (StoredRun<T>& run : runs) {
      if (ahead.tile >= tiles) break;
      run = load_activations<T>(in, block.first_token + ahead.token, column(ahead));
      ahead = after(ahead);
    }
#pragma unroll
    for (const StoredRun<T>& run : runs) {
      if (piece.tile >= tiles) break;
      const Piece next = after(piece);
      Run values = run.widened();
      if (in.norm_weight != nullptr) {
        const double squares = warp_sum(apply_norm_weights(values, norm_weights));
        if (lane == 0) block.tile_squares(piece.tile)[piece.token] = squares;
        if (next.token == 0) norm_weights = load_norm_weights(in, column(next));
      }
      Peak peak;
      peak.add(values);
      peak.reduce_over_warp();
      *reinterpret_cast<uint4*>(block.activations(piece.token) + column(piece)) =
          peak.to_fp16(values);
      if (lane == 0) block.tile_scales(piece.tile)[piece.token] = peak.scale();
      piece = next;
    }
  }
}

/// Run by one warp, with four lanes for each token.
__device__ void find_norm_factors(const Block& block, int lane) {
  const int token = min(lane / 4, block.tokens - 1);
  double squares = 0;
  for (int tile = lane % 4; tile < block.p.weights.tiles; tile += 4)
    squares += block.tile_squares(tile)[token];
  squares += __shfl_xor_sync(0xFFFFFFFF, squares, 1);
  squares += __shfl_xor_sync(0xFFFFFFFF, squares, 2);
  if (lane % 4 == 0) block.norm_factors()[lane / 4] = norm_factor(block.p.in, squares);
}

/// Adds the products of the ring's next tiles, which are [begin, end) of one slab, to `sums`.
template <class Encoding>
__device__ void multiply_tiles(const Block& block, WeightRing& ring, int lane, int begin, int end,
                               float (&sums)[4]) {
  using Reader = TileReader<Encoding>;
  constexpr tiled::Shape kShape = Reader::kShape;
  // Lanes beyond the last token repeat it; their sums are dropped.
  const half* const x = block.activations(min(lane % 8, block.tokens - 1)) + 8 * (lane / 8);
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    const std::byte* const data = ring.front();
    const Reader reader(data, lane);
    float products[4] = {};
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      if (kShape.has_short_tiles() && step == block.steps_in(tile)) break;
      StepFragments a;
      reader.unpack(data + kShape.tile_bytes(step), step, a);
#pragma unroll
      for (int i = 0; i < tiled::kStepFragments; i += 2) {
        uint32_t b[4];
        ptx::ldmatrix_x4(b, x + tile * kTileCols + step * tiled::kStepCols + 16 * i);
        ptx::mma_m16n8k16<half>(products, a[i], b[0], b[1]);
        ptx::mma_m16n8k16<half>(products, a[i + 1], b[2], b[3]);
      }
    }
    ring.pop();
    const float2 scales = reinterpret_cast<const float2*>(block.tile_scales(tile))[lane % 4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i] = fmaf(products[i], i % 2 == 0 ? scales.x : scales.y, sums[i]);
  }
}

/// Leaves a partial sum for each slab that the run [first, first + count) touches.
__device__ void multiply_run(const Block& block, WeightRing& ring, int warp, int lane, int first,
                             int count) {
  const int tiles = block.p.weights.tiles;
  for (int slab = first / tiles, begin = first % tiles; count > 0; ++slab, begin = 0) {
    const int end = min(begin + count, tiles);
    count -= end - begin;
    float sums[4] = {};
    visit_encoding(block.slab(slab).part.format, [&]<class Encoding>(Encoding) {
      multiply_tiles<Encoding>(block, ring, lane, begin, end, sums);
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * (lane % 4) + i;
      if (token < block.tokens)
        block.partial_sums(slab, warp, token)[lane / 4] = {sums[i], sums[i + 2]};
    }
  }
}

/// Adds up the warps' partial sums, in order, and stores the results.
__device__ void finish(const Block& block) {
  const StreamParams& p = block.p;
  for (int i = threadIdx.x; i < block.tokens * block.slabs * tiled::kRowPairs; i += blockDim.x) {
    const int pair = i % tiled::kRowPairs;
    const int slab = i / tiled::kRowPairs % block.slabs;
    const int token = i / tiled::kRowPairs / block.slabs;
    float2 sum{};
    for (int warp = slab * p.weights.tiles / block.warp_tiles;
         warp * block.warp_tiles < (slab + 1) * p.weights.tiles; ++warp) {
      const float2 partial = block.partial_sums(slab, warp, token)[pair];
      sum = {sum.x + partial.x, sum.y + partial.y};
    }
    const float factor = p.in.norm_weight != nullptr ? block.norm_factors()[token] : 1;
    const float2 scales = reinterpret_cast<const float2*>(block.row_scales(slab))[pair];
    float2 sums[] = {{sum.x * factor * scales.x, sum.y * factor * scales.y}};
    const auto [part, index] = block.slab(slab);
    store_row_pair(p.out, part, index * kSlabRows + 2 * pair, block.first_token + token, 1, sums);
  }
}

__global__ void __launch_bounds__(StreamPlan::kMaxWarps* kLanes, 2)
    stream_matmul(const __grid_constant__ StreamParams p) {
  extern __shared__ __align__(128) std::byte shared[];
  ptx::griddep_launch_dependents();
  const Block block(p, shared);
  const int warp = warp_index();
  const int lane = threadIdx.x % kLanes;
  const int first = warp * block.warp_tiles;
  const int count = min(block.slabs * p.weights.tiles - first, block.warp_tiles);

  WeightRing ring(block, warp, lane, first, count);
  fetch_scales(block);
  ptx::griddep_wait();  // Weights do not depend on the previous kernel; activations do.
  visit_float(p.in.dtype, [&]<class T>(T) { stage_activations<T>(block, warp, lane); });
  __syncthreads();  // Every warp reads activations that others staged.
  // The last warp has the shortest run.
  if (p.in.norm_weight != nullptr && warp == p.plan.warps - 1) find_norm_factors(block, lane);
  multiply_run(block, ring, warp, lane, first, count);
  ptx::cp_async_wait<0>();
  __syncthreads();  // The partial sums and row scales are complete.
  finish(block);
}

}  // namespace

void launch_stream_matmul(const DeviceContext& ctx, const StreamParams& params) {
  const StreamPlan& plan = params.plan;
  launch(ctx, stream_matmul,
         {dim3(plan.blocks * plan.token_groups), dim3(plan.warps * kLanes), plan.shared.end},
         params);
}

}  // namespace qmill::cuda
