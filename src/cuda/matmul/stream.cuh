// Y = X W^T for up to 16 tokens in each block, bound by reading W.
//
// A block computes whole rows, or two blocks of a cluster half of each. Each warp streams an equal
// run of the block's tiles through a ring of its own, with no producer and no block barrier, and
// starts to fill that ring before the previous kernel has ended: memory stays busy across the gap
// between two kernels. Whatever else can be done before that kernel ends, is. A block that is
// `Alone` leaves no room for the next one, so its many activations wait behind fewer reads.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/layouts/unpack.cuh"
#include "cuda/layouts/visit_encoding.cuh"
#include "cuda/matmul/stream_adapter.cuh"
#include "cuda/matmul/stream_input.cuh"
#include "cuda/matmul/stream_output.cuh"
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

__device__ void stage_tables(const Block& block) {
  int staged = 0;
#pragma unroll 1
  for (const WeightList::Part* part = block.p.weights.parts.data();
       staged < block.p.weights.table_bytes; ++part) {
    if (part->table < staged) continue;
    visit_encoding(part->format, [&]<class Encoding>(Encoding) {
      stage_codebook<Encoding, kThreads>(block.table(*part));
      stage_level_pairs<Encoding, kThreads>(block.table(*part));
    });
    staged += part->shape.table_bytes();
  }
}

/// Adds the products of the ring's next tiles, which are [begin, end) of one slab, to `sums`.
template <class Encoding, bool Alone, int Octets>
__device__ void multiply_tiles(const Block& block, WeightRing& ring, SharedTable table, int lane,
                               int begin, int end, float (&sums)[Octets][4]) {
  using Reader = TileReader<Encoding>;
  constexpr tiled::Shape kShape = Reader::kShape;
  const int steps = block.p.weights.steps - block.first_tile() * kTileSteps;
  // Lanes beyond the last token repeat it; their sums are dropped.
  const half* x[Octets];
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet)
    x[octet] = block.activations(min(8 * octet + lane % 8, block.tokens - 1)) + 8 * (lane / 8);
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    const std::byte* const data = ring.front();
    const Reader reader(data, lane, table);
    float products[Octets][4] = {};
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      if (kShape.short_tiles && tile * kTileSteps + step == steps) break;
      StepFragments a;
      reader.unpack(data + kShape.tile_bytes(step), step, a);
#pragma unroll
      for (int i = 0; i < tiled::kStepFragments; i += 2) {
#pragma unroll
        for (int octet = 0; octet < Octets; ++octet) {
          uint32_t b[4];
          ptx::ldmatrix_x4(b, x[octet] + tile * kTileCols + step * tiled::kStepCols + 16 * i);
          ptx::mma_m16n8k16<half>(products[octet], a[i], b[0], b[1]);
          ptx::mma_m16n8k16<half>(products[octet], a[i + 1], b[2], b[3]);
        }
      }
    }
    float2 scales[Octets];
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet)
      scales[octet] =
          reinterpret_cast<const float2*>(block.tile_scales(tile))[4 * octet + lane % 4];
    ring.pop<!Alone>();
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = i % 2 == 0 ? scales[octet].x : scales[octet].y;
        sums[octet][i] = fmaf(products[octet][i], scale, sums[octet][i]);
      }
    }
  }
}

/// Leaves a partial sum for each slab that `run` touches.
template <int Width, bool Alone, bool OnlyF16>
__device__ __forceinline__ void multiply_run(const Block& block, WeightRing& ring, TileRun run,
                                             int warp, int lane) {
  for (const int tiles = block.tiles(); run.count > 0; run.next_piece(tiles)) {
    float sums[Width / 8][4] = {};
    const WeightList::Part& part = block.slab(run.slab).part;
    visit_encoding(OnlyF16 ? Format::kF16 : part.format, [&]<class Encoding>(Encoding) {
      const auto multiply = [&](SharedTable table) {
        multiply_tiles<Encoding, Alone>(block, ring, table, lane, run.begin, run.end(tiles), sums);
      };
      // A mapped encoding gets a loop for each way to its levels.
      const SharedTable table = block.table(part);
      if (takes_level_pairs<Encoding>(table)) return multiply({table.entries, kLanes});
      multiply(VectorEncoding<Encoding> ? table : SharedTable{});
    });
    float4* const target =
        run.end(tiles) == tiles ? block.slab_sums(run.slab) : block.warp_sums(warp);
#pragma unroll
    for (int octet = 0; octet < Width / 8; ++octet) block.put(target, sums[octet], lane, octet);
  }
}

/// What a block needs only once it has its activations.
template <bool Reduction>
__device__ __forceinline__ void set_up(const Block& block) {
  describe_slabs(block);
  if (!Reduction) stage_tables(block);
  if (block.paired()) ptx::cluster_wait();
}

/// Block `index` of a product. An adapter's `Reduction` has F16 weights and no adapter itself.
template <int Width, bool Alone, bool Reduction>
__device__ __forceinline__ void run_block(const StreamProduct& p, int index, int warp) {
  extern __shared__ __align__(128) std::byte shared[];
  const int lane = threadIdx.x % kLanes;
  const bool adapted = !Alone && !Reduction && p.adapter.rank > 0;
  const bool routed = !Alone && !Reduction && p.routing.present();
  const bool waits_first = routed && !p.ids_settled;
  const bool holds = !Alone && p.plan.hold_tiles > 0;
  if (!holds && !waits_first) ptx::griddep_launch_dependents();
  Block block(p, Width, index, shared);
  if (block.paired()) open_inbox(block);
  TileRun run(block, warp);
  if (holds && run.count < p.plan.hold_tiles) ptx::griddep_launch_dependents();
  WeightRing ring(block, warp, lane);
  prefetch_norm_weights(p.in);
  if (routed) {
    if (waits_first) Stager<half>(block, warp, lane).start();
    ptx::griddep_launch_dependents();
    block.expert = uniform(p.routing.expert(block.first_token, block.use));
    if (block.expert < 0) run.count = 0;
  }
  if (!Alone && p.plan.starts_late) {
    for (const int64_t start = clock64(); clock64() - start < kLateClocks;) __nanosleep(64);
  }
  ring.start(run);  // Weights do not depend on the previous kernel; activations do.
  if (!Alone) set_up<Reduction>(block);
  if (adapted) prefetch_adapter(block, warp, lane);
  if (Reduction) ring.look_ahead(WeightRing::kWholePiece);
  if (!waits_first) Stager<half>(block, warp, lane).start();
  if (Alone) set_up<Reduction>(block);  // It starts too late to do this while it waits.
  const bool fills_at_once = holds && Stager<half>::copies(p.in);
  if (fills_at_once) ring.fill_up();
  visit_float(p.in.dtype,
              [&]<class T>(T) { Stager<T>(block, warp, lane).template finish<Alone>(); });
  ptx::cp_async_wait_all();
  if (!fills_at_once) ring.fill_up();
  __syncthreads();  // Every warp reads activations and tables that others staged.
  // The last warp has the shortest run.
  if (p.in.norm_weight != nullptr && warp == kWarps - 1) find_norm_factors(block, lane);
  multiply_run<Width, Alone, Reduction>(block, ring, run, warp, lane);
  if (adapted) multiply_adapter(block, warp, lane);
  Finisher<Width / 8> finisher(block, warp, lane);
  __syncthreads();  // The partial sums are complete.
  if (adapted && threadIdx.x == kThreads - 1) count_reader(p.adapter);
  finisher.run();
}

/// Given more, ptxas moves the ring's state out of the uniform registers, which is slower.
template <int Width, bool Alone>
constexpr int kRegisters = Alone ? 64 + Width : 64;

template <int Width, bool Alone>
__global__ void __maxnreg__((kRegisters<Width, Alone>))
    stream_matmul(const __grid_constant__ StreamParams p) {
  const int warp = warp_index();
  prefetch_params(p.product, warp);
  if constexpr (!Alone) {
    const AdapterTerm& adapter = p.product.adapter;
    const int place = claim_place(adapter);
    if (place >= adapter.producers)
      return run_block<Width, false, false>(p.product, place - adapter.producers, warp);
    run_block<Width, false, true>(p.reduction, place, warp);
    __syncthreads();
    if (threadIdx.x == 0) count_producer(adapter);
  } else if constexpr (ptx::kHopper) {
    run_block<Width, true, false>(p.product, blockIdx.x, warp);
  }
}

}  // namespace
}  // namespace stream

template <int Width, bool Alone>
void launch_stream_kernel(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction) {
  const StreamPlan& plan = product.plan;
  launch(ctx, stream::stream_matmul<Width, Alone>,
         {dim3(product.adapter.producers + plan.grid), dim3(stream::kThreads), plan.shared_bytes,
          1 << plan.pair_bits},
         {product, reduction != nullptr ? *reduction : product});
}

}  // namespace qmill::cuda
