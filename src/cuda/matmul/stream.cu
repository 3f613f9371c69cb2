// Y = X W^T for up to eight tokens, bound by reading W.
//
// A block computes whole rows, so nothing is reduced across blocks. Each warp streams an equal run
// of the block's tiles through a ring of its own, with no producer and no block barrier, and fills
// that ring before the previous kernel has ended: memory stays busy across the gap between two
// kernels. Whatever else can be done before that kernel ends, is.

#include "cuda/launch.cuh"
#include "cuda/layouts/unpack.cuh"
#include "cuda/matmul/input.cuh"
#include "cuda/matmul/output.cuh"
#include "cuda/matmul/stream_block.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/params.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace stream {
namespace {

__device__ void describe_slabs(const Block& block) {
  const StreamParams& p = block.p;
  for (int slab = threadIdx.x; slab < block.slabs; slab += blockDim.x) {
    const auto [part, index] = block.slab(slab);
    const int row = index * kSlabRows;
    block.output(slab) = {slab * p.weights.tiles / p.plan.warp_tiles,
                          ((slab + 1) * p.weights.tiles - 1) / p.plan.warp_tiles,
                          part.first_row + row, block.is_spare ? 0 : part.rows - row};
    const float* const scales = part.row_scales + block.expert * p.routing.expert_bytes / 4 + row;
#pragma unroll
    for (int i = 0; i < kSlabRows; i += 4)
      ptx::cp_async(block.row_scales(slab) + i, scales + i, block.expert >= 0);
  }
}

__device__ void stage_codebooks(const Block& block) {
  int staged = 0;
#pragma unroll 1
  for (const WeightList::Part* part = block.p.weights.parts.data();
       staged < block.p.weights.codebook_bytes; ++part) {
    if (part->codebook < staged) continue;
    visit_encoding(part->format, [&]<class Encoding>(Encoding) {
      stage_codebook<Encoding>(block.codebook(*part));
    });
    staged += part->shape.codebook_bytes;
  }
}

/// Brings the activations into shared memory. A warp takes one tile of one token at a time, so a
/// tile's scale needs no block barrier.
template <class T>
class Stager {
 public:
  __device__ Stager(const Block& block, int warp, int lane)
      : block_(block),
        in_(block.p.in),
        warp_(warp),
        lane_(lane),
        x_(static_cast<const T*>(in_.x) + block.first_token * in_.stride +
           block.input * block.p.routing.input_stride) {}

  __device__ void run() const {
    if (!in_.aligned) {
      convert<false>([&](Piece piece) { return load<false>(piece); });
    } else if constexpr (sizeof(T) == sizeof(half)) {
      copy();  // Takes no registers, so all of the loads are in flight at once.

      if (in_.is_plain()) return;
      convert<true>([&](Piece piece) {
        ptx::cp_async_wait_all();
        return *reinterpret_cast<const StoredRun<T>*>(place(piece));
      });
    } else {
      StoredRun<T> next = load<true>({warp_, 0});
      convert<true>([&](Piece piece) {
        const StoredRun<T> run = next;
        next = load<true>(after(piece));
        return run;
      });
    }
  }

 private:
  static_assert(kTileCols == kLanes * Run::kCols);

  struct Piece {
    int tile;
    int token;
  };

  __device__ bool exists(Piece piece) const { return piece.tile < block_.p.weights.tiles; }
  __device__ int column(Piece piece) const { return piece.tile * kTileCols + lane_ * Run::kCols; }
  __device__ half* place(Piece piece) const {
    return block_.activations(piece.token) + column(piece);
  }
  __device__ Piece after(Piece piece) const {
    return piece.token + 1 < block_.tokens ? Piece{piece.tile, piece.token + 1}
                                           : Piece{piece.tile + block_.p.plan.warps, 0};
  }

  template <bool Aligned>
  __device__ StoredRun<T> load(Piece piece) const {
    return StoredRun<T>::load(x_ + piece.token * in_.stride, column(piece), in_.cols, Aligned);
  }

  __device__ void copy() const {
#pragma unroll 1
    for (Piece piece{warp_, 0}; exists(piece); piece = after(piece)) {
      ptx::cp_async(place(piece), x_ + piece.token * in_.stride + column(piece),
                    column(piece) < in_.cols);
      block_.tile_scales(piece.tile)[piece.token] = 1;
    }
  }

  template <bool Aligned, class Read>
  __device__ void convert(Read read) const {
    const bool norm = in_.norm_weight != nullptr;
#pragma unroll 1
    for (Piece piece{warp_, 0}; exists(piece); piece = {piece.tile + block_.p.plan.warps, 0}) {
      Run weights;
      if (norm)
        weights =
            StoredRun<float>::load(in_.norm_weight, column(piece), in_.cols, Aligned).widened();
#pragma unroll 1
      for (; piece.token < block_.tokens; ++piece.token) {
        Run values = read(piece).widened();
        if (norm) {
          block_.tile_squares(piece.tile)[piece.token] = warp_sum_of_squares(values);
          values.multiply(weights);
        }
        Peak peak;
        peak.add(values);
        peak.reduce_over_warp();
        *reinterpret_cast<uint4*>(place(piece)) = peak.to_fp16(values);
        block_.tile_scales(piece.tile)[piece.token] = peak.scale();
      }
    }
  }

  const Block& block_;
  const Input& in_;
  int warp_;
  int lane_;
  const T* x_;
};

/// Run by one warp, with four lanes for each token.
__device__ void find_norm_factors(const Block& block, int lane) {
  const int token = min(lane / 4, block.tokens - 1);
  double squares = 0;
#pragma unroll 1
  for (int tile = lane % 4; tile < block.p.weights.tiles; tile += 4)
    squares += block.tile_squares(tile)[token];
  squares += __shfl_xor_sync(kAllLanes, squares, 1);
  squares += __shfl_xor_sync(kAllLanes, squares, 2);
  block.norm_factors()[lane / 4] = norm_factor(block.p.in, squares);
}

/// Adds the products of the ring's next tiles, which are [begin, end) of one slab, to `sums`.
template <class Encoding>
__device__ void multiply_tiles(const Block& block, WeightRing& ring, const std::byte* codebook,
                               int lane, int begin, int end, float (&sums)[4]) {
  using Reader = TileReader<Encoding>;
  constexpr tiled::Shape kShape = Reader::kShape;
  // Lanes beyond the last token repeat it; their sums are dropped.
  const half* const x = block.activations(min(lane % 8, block.tokens - 1)) + 8 * (lane / 8);
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    const std::byte* const data = ring.front();
    const Reader reader(data, lane, codebook);
    float products[4] = {};
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      if (kShape.short_tiles && tile * kTileSteps + step == block.p.weights.steps) break;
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

/// Leaves a partial sum for each slab that `run` touches.
__device__ __forceinline__ void multiply_run(const Block& block, WeightRing& ring, TileRun run,
                                             int warp, int lane) {
  for (const int tiles = block.p.weights.tiles; run.count > 0; run.next_piece(tiles)) {
    float sums[4] = {};
    const WeightList::Part& part = block.slab(run.slab).part;
    visit_encoding(part.format, [&]<class Encoding>(Encoding) {
      multiply_tiles<Encoding>(block, ring, block.codebook(part), lane, run.begin, run.end(tiles),
                               sums);
    });
    float2* const partial =
        run.end(tiles) == tiles ? block.slab_sums(run.slab) : block.warp_sums(warp);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * (lane % 4) + i;
      if (token < block.tokens)
        partial[token * tiled::kRowPairs + lane / 4] = {sums[i], sums[i + 2]};
    }
  }
}

/// Adds up the partial sums, in order, and stores the results.
__device__ void finish(const Block& block) {
  const StreamParams& p = block.p;
  const int pair = threadIdx.x % tiled::kRowPairs;
#pragma unroll 1
  for (int i = threadIdx.x / tiled::kRowPairs; i < block.slabs << p.plan.token_bits;
       i += blockDim.x / tiled::kRowPairs) {
    const int slab = i >> p.plan.token_bits;
    const int token = i - (slab << p.plan.token_bits);
    if (token >= block.tokens) continue;
    const SlabOutput output = block.output(slab);
    const float2 scales = reinterpret_cast<const float2*>(block.row_scales(slab))[pair];
    const float factor = p.in.norm_weight != nullptr ? block.norm_factors()[token] : 1;
    float2 sum = block.slab_sums(slab)[token * tiled::kRowPairs + pair];
#pragma unroll 4
    for (int warp = output.first_warp; warp < output.end_warp; ++warp) {
      const float2 partial = block.warp_sums(warp)[token * tiled::kRowPairs + pair];
      sum = {sum.x + partial.x, sum.y + partial.y};
    }
    sum =
        block.expert < 0 ? float2{} : float2{sum.x * factor * scales.x, sum.y * factor * scales.y};
    const int row = block.first_token + token;
    PairResult results[] = {{sum, p.out.y + row * p.out.stride + block.use * p.routing.use_stride}};
    const int first = output.row + 2 * pair;
    results[0].place += p.out.column_offset(first);
    store_row_pair(p.out, first, output.rows - 2 * pair, row, 1, results);
  }
}

__global__ void __launch_bounds__(StreamPlan::kMaxWarps* kLanes, 2)
    stream_matmul(const __grid_constant__ StreamParams p) {
  extern __shared__ __align__(128) std::byte shared[];
  const int warp = warp_index();
  const int lane = threadIdx.x % kLanes;
  if (!p.routing.present() || p.ids_settled) ptx::griddep_launch_dependents();
  prefetch_params(p, warp);
  Block block(p, shared);
  TileRun run(block, warp);
  WeightRing ring(block, warp, lane);
  prefetch_norm_weights(p.in);
  if (p.routing.present()) {
    if (!p.ids_settled) ptx::griddep_wait();
    ptx::griddep_launch_dependents();
    block.expert = uniform(p.routing.expert(block.first_token, block.use));
    if (block.expert < 0) run.count = 0;
  }
  ring.fill(run);
  describe_slabs(block);
  stage_codebooks(block);
  ptx::griddep_wait();  // Weights do not depend on the previous kernel; activations do.
  visit_float(p.in.dtype, [&]<class T>(T) { Stager<T>(block, warp, lane).run(); });
  ptx::cp_async_wait_all();
  __syncthreads();  // Every warp reads activations and codebooks that others staged.
  // The last warp has the shortest run.
  if (p.in.norm_weight != nullptr && warp == p.plan.warps - 1) find_norm_factors(block, lane);
  multiply_run(block, ring, run, warp, lane);
  __syncthreads();  // The partial sums are complete.
  finish(block);
}

}  // namespace
}  // namespace stream

void launch_stream_matmul(const DeviceContext& ctx, const StreamParams& params) {
  const StreamPlan& plan = params.plan;
  launch(ctx, stream::stream_matmul,
         {dim3(plan.grid), dim3(plan.warps * tiled::kLanes), plan.shared_bytes}, params);
}

}  // namespace qmill::cuda
