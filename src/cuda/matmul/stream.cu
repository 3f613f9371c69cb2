// Y = X W^T for up to eight tokens, bound by reading W.
//
// A block computes whole rows, or two blocks of a cluster half of each. Each warp streams an equal
// run of the block's tiles through a ring of its own, with no producer and no block barrier, and
// starts to fill that ring before the previous kernel has ended: memory stays busy across the gap
// between two kernels. Whatever else can be done before that kernel ends, is.

#include "cuda/launch.cuh"
#include "cuda/layouts/unpack.cuh"
#include "cuda/matmul/output.cuh"
#include "cuda/matmul/stream_adapter.cuh"
#include "cuda/matmul/stream_input.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/params.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace stream {
namespace {

/// A late start waits about as long as the kernel before needs to ask for its activations. Tuned on
/// an H100, for 8 tokens and 4096 x 4096 weights.
constexpr int kLateClocks = 1200;

struct StreamParams {
  StreamProduct product;
  StreamProduct reduction;
};

__device__ void describe_slabs(const Block& block) {
  const StreamProduct& p = block.p;
  for (int slab = threadIdx.x; slab < block.slabs; slab += kThreads) {
    const auto [part, index] = block.slab(slab);
    const int row = index * kSlabRows;
    block.output(slab) = {slab * block.tiles() / p.plan.warp_tiles,
                          ((slab + 1) * block.tiles() - 1) / p.plan.warp_tiles,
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

/// Adds the products of the ring's next tiles, which are [begin, end) of one slab, to `sums`.
template <class Encoding>
__device__ void multiply_tiles(const Block& block, WeightRing& ring, const std::byte* codebook,
                               int lane, int begin, int end, float (&sums)[4]) {
  using Reader = TileReader<Encoding>;
  constexpr tiled::Shape kShape = Reader::kShape;
  const int steps = block.p.weights.steps - block.first_tile() * kTileSteps;
  // Lanes beyond the last token repeat it; their sums are dropped.
  const half* const x = block.activations(min(lane % 8, block.tokens - 1)) + 8 * (lane / 8);
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    const std::byte* const data = ring.front();
    const Reader reader(data, lane, codebook);
    float products[4] = {};
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      if (kShape.short_tiles && tile * kTileSteps + step == steps) break;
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
template <bool OnlyF16>
__device__ __forceinline__ void multiply_run(const Block& block, WeightRing& ring, TileRun run,
                                             int warp, int lane) {
  for (const int tiles = block.tiles(); run.count > 0; run.next_piece(tiles)) {
    float sums[4] = {};
    const WeightList::Part& part = block.slab(run.slab).part;
    visit_encoding(OnlyF16 ? Format::kF16 : part.format, [&]<class Encoding>(Encoding) {
      multiply_tiles<Encoding>(block, ring, block.codebook(part), lane, run.begin, run.end(tiles),
                               sums);
    });
    block.put(run.end(tiles) == tiles ? block.slab_sums(run.slab) : block.warp_sums(warp), sums,
              lane);
  }
}

__device__ float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

__device__ void open_inbox(const Block& block) {
  if (Inbox& inbox = block.inbox(); threadIdx.x == 0) {
    const int slabs = (block.slabs + 1 - block.rank) / 2;
    ptx::mbarrier_init(&inbox.squares_here, 1);
    ptx::mbarrier_init(&inbox.sums_here, 1);
    ptx::mbarrier_arrive_expect_tx(&inbox.squares_here, sizeof(inbox.squares));
    ptx::mbarrier_arrive_expect_tx(&inbox.sums_here,
                                   slabs * round_up(block.tokens, 2) * kSlabRows * sizeof(float));
    ptx::fence_mbarrier_init();
  }
  ptx::cluster_arrive_relaxed();
}

/// Adds up the partial sums, in order, and stores the results. A thread takes two rows of two
/// tokens. In a pair, every other warp takes the slabs that the other block finishes, and only
/// sends their sums there.
__device__ void finish(const Block& block, int warp, int lane) {
  constexpr int kWarpDuos = kLanes / tiled::kRowPairs;
  const StreamProduct& p = block.p;
  const int owner = warp & p.plan.pair_bits;
  const int pair = lane % tiled::kRowPairs;
#pragma unroll 1
  for (int i = (warp >> p.plan.pair_bits) * kWarpDuos + lane / tiled::kRowPairs;;
       i += kWarps * kWarpDuos >> p.plan.pair_bits) {
    const int slab = (i >> p.plan.duo_bits << p.plan.pair_bits) + owner;
    const int duo = i & ((1 << p.plan.duo_bits) - 1);
    if (slab >= block.slabs) return;
    if (2 * duo >= block.tokens) continue;
    const int place = duo * tiled::kRowPairs + pair;
    const SlabOutput output = block.output(slab);
    const float2 rows = reinterpret_cast<const float2*>(block.row_scales(slab))[pair];
    float2 tokens{1, 1};
    if (p.in.norm_weight != nullptr) tokens = reinterpret_cast<float2*>(block.norm_factors())[duo];
    float4 sum = block.slab_sums(slab)[place];
#pragma unroll 4
    for (int other = output.first_warp; other < output.end_warp; ++other)
      sum = plus(sum, block.warp_sums(other)[place]);
    if (block.paired()) {
      float4* const received = block.received_sums(slab) + place;
      if (owner != block.rank) {
        ptx::st_async(received, sum, &block.inbox().sums_here, owner);
        continue;
      }
      ptx::mbarrier_wait(&block.inbox().sums_here, 0);
      sum = plus(sum, *received);
    }
    sum = {sum.x * tokens.x * rows.x, sum.y * tokens.y * rows.x, sum.z * tokens.x * rows.y,
           sum.w * tokens.y * rows.y};
    if (block.expert < 0) sum = {};
    if (p.adapter.rank > 0) sum = plus(sum, block.adapter_sums(slab)[place]);
    const int token = block.first_token + 2 * duo;
    const int row = output.row + 2 * pair;
    std::byte* const y = p.out.y + token * p.out.stride + block.use * p.routing.use_stride +
                         p.out.column_offset(row);
    PairResult results[] = {{{sum.x, sum.z}, y}, {{sum.y, sum.w}, y + p.out.stride}};
    store_row_pair(p.out, row, output.rows - 2 * pair, token, block.tokens - 2 * duo, results);
  }
}

/// Block `index` of a product. An adapter's `Reduction` has F16 weights and no adapter itself.
template <bool Reduction>
__device__ __forceinline__ void run_block(const StreamProduct& p, int index, int warp) {
  extern __shared__ __align__(128) std::byte shared[];
  const int lane = threadIdx.x % kLanes;
  const bool adapted = !Reduction && p.adapter.rank > 0;
  if (p.plan.hold_tiles == 0 && (!p.routing.present() || p.ids_settled))
    ptx::griddep_launch_dependents();
  Block block(p, index, shared);
  if (block.paired()) open_inbox(block);
  TileRun run(block, warp);
  if (p.plan.hold_tiles > 0 && run.count < p.plan.hold_tiles) ptx::griddep_launch_dependents();
  WeightRing ring(block, warp, lane);
  prefetch_norm_weights(p.in);
  const bool waits_first = !Reduction && p.routing.present() && !p.ids_settled;
  if (!Reduction && p.routing.present()) {
    if (waits_first) ptx::griddep_wait();
    ptx::griddep_launch_dependents();
    const int expert = p.routing.expert(block.first_token, block.use);
    if (waits_first) Stager<half>(block, warp, lane).start();
    block.expert = uniform(expert);
    if (block.expert < 0) run.count = 0;
  }
  if (p.plan.starts_late) {
    for (const int64_t start = clock64(); clock64() - start < kLateClocks;) __nanosleep(64);
  }
  ring.start(run);
  describe_slabs(block);
  if (!Reduction) stage_codebooks(block);
  if (adapted) prefetch_adapter(block, warp, lane);
  if (Reduction) ring.look_ahead(WeightRing::kWholePiece);
  if (block.paired()) ptx::cluster_wait();
  ptx::griddep_wait();  // Weights do not depend on the previous kernel; activations do.
  if (!waits_first) Stager<half>(block, warp, lane).start();
  const bool fills_at_once = p.plan.hold_tiles > 0 && Stager<half>::copies(p.in);
  if (fills_at_once) ring.fill_up();
  visit_float(p.in.dtype, [&]<class T>(T) { Stager<T>(block, warp, lane).finish(); });
  ptx::cp_async_wait_all();
  if (!fills_at_once) ring.fill_up();
  __syncthreads();  // Every warp reads activations and codebooks that others staged.
  // The last warp has the shortest run.
  if (p.in.norm_weight != nullptr && warp == kWarps - 1) find_norm_factors(block, lane);
  multiply_run<Reduction>(block, ring, run, warp, lane);
  if (adapted) multiply_adapter(block, warp, lane);
  __syncthreads();  // The partial sums are complete.
  if (adapted && threadIdx.x == kThreads - 1) count_reader(p.adapter);
  finish(block, warp, lane);
}

__global__ void __launch_bounds__(kThreads, 2)
    stream_matmul(const __grid_constant__ StreamParams p) {
  const int warp = warp_index();
  prefetch_params(p.product, warp);
  const AdapterTerm& adapter = p.product.adapter;
  if (blockIdx.x >= adapter.producers)
    return run_block<false>(p.product, blockIdx.x - adapter.producers, warp);
  run_block<true>(p.reduction, blockIdx.x, warp);
  __syncthreads();
  if (threadIdx.x == 0) count_producer(adapter);
}

}  // namespace
}  // namespace stream

void launch_stream_matmul(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction) {
  const StreamPlan& plan = product.plan;
  launch(ctx, stream::stream_matmul,
         {dim3(product.adapter.producers + plan.grid), dim3(stream::kThreads), plan.shared_bytes,
          1 << plan.pair_bits},
         {product, reduction != nullptr ? *reduction : product});
}

}  // namespace qmill::cuda
