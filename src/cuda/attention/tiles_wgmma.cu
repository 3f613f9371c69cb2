// Flash attention with wgmma and TMA, for Hopper. Bound by the tensor cores.
//
// A block stays resident and takes one query tile after another. Three threads feed it: one finds
// the tiles and fetches their queries, one their keys and one their values, a step at a time from
// the newest. Two or three warpgroups own 64 rows each, and take turns to issue their products, so
// that one's softmax runs under another's. A turn multiplies the keys of one step and the values of
// the step before, also across the border between two tiles. Equally long tiles may be cut in two
// to even out the last wave (relay.cuh).
//
// Long problems run in clusters of two blocks. Each block takes half of a tile's tokens, fetches
// half of the keys and values, and multicasts them to both. That halves the reads from L2. Those
// cost power, which lowers the clock of a GPU under sustained load.

#include "cuda/attention/wgmma_consumer.cuh"
#include "cuda/attention/wgmma_producer.cuh"
#include "cuda/launch.cuh"
#include "cuda/tensor_map.h"
#include "cuda/tile/ticket.cuh"

namespace qmill::attn {
namespace {

using namespace hopper;

template <class T, int Dim>
__global__ void __launch_bounds__(Config<Dim>::kThreads, 1)
    wgmma_kernel(const __grid_constant__ WgmmaParams p) {
  if constexpr (ptx::kHopper) {
    constexpr int kConsumerWarps = Config<Dim>::kConsumerWarps;
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
    if (threadIdx.x == 32 && p.relay.steps > 0 && p.rank() == 0)
      shared.ticket = cuda::draw_ticket(p.relay.ticket_counter, p.clusters());
    if (threadIdx.x == 0) {
      shared.query_ring.init(kConsumerWarps + 2);
      for (ptx::Mbarrier& known : shared.tile_known) ptx::mbarrier_init(&known, 1);
      ptx::mbarrier_init(&shared.keys_requested, 1);
      shared.key_ring.init(kConsumerWarps * p.cluster);
      shared.value_ring.init(kConsumerWarps * p.cluster);
      shared.draw_ring.init(1);
      ptx::fence_mbarrier_init();
      ptx::prefetch_tensormap(&p.query_map);
      ptx::prefetch_tensormap(&p.key_map);
      ptx::prefetch_tensormap(&p.value_map);
    }
    p.cluster > 1 ? ptx::cluster_sync() : __syncthreads();
    ptx::griddep_launch_dependents();
    // Uniform tiles follow from the shapes alone. With them, only the TMA copies wait for the
    // previous kernel.
    if (!p.tiling.uniform) ptx::griddep_wait();

    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp >= kConsumerWarps) {
      ptx::setmaxnreg_dec<Config<Dim>::kProducerRegisters>();
      if (!ptx::elect_one()) return;
      if (warp == kConsumerWarps) schedule_tiles(p, shared);
      if (warp == kConsumerWarps + 1) stream_steps<true>(p, shared, shared.keys, shared.key_ring);
      if (warp == kConsumerWarps + 2)
        stream_steps<false>(p, shared, shared.values, shared.value_ring);
    } else {
      ptx::setmaxnreg_inc<Config<Dim>::kConsumerRegisters>();
      Consumer<T, Dim>(p, shared, warp).run();
    }
  }
}

CUtensorMap map_of(const HeadRows& rows, int box_heads, int box_tokens) {
  return cuda::swizzled_tensor_map(rows.data, {rows.dim, rows.heads, rows.tokens, rows.outers},
                                   {rows.head_stride, rows.token_stride, rows.outer_stride},
                                   {box_heads, box_tokens, 1});
}

}  // namespace

void launch_wgmma(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params,
                  Workspace workspace) {
  const cuda::DeviceGuard guard(ctx.index());
  const Scoring& scoring = params.scoring;
  const Relay relay{plan.relay, static_cast<float4*>(workspace.data), ctx.counters() + 1,
                    ctx.ticket_counter()};
  const bool only_caps =
      scoring.cap_scale > 0 && scoring.alibi_slopes == nullptr && scoring.table_count == 0;
  with_type_and_dim<kMaxHeadDim>(plan, [&]<class T, int Dim>() {
    launch(ctx, wgmma_kernel<T, Dim>,
           {.grid = dim3(plan.tile_blocks),
            .block = dim3(Config<Dim>::kThreads),
            .shared_bytes = sizeof(Shared<Dim>),
            .cluster = plan.tile_cluster},
           {params, plan.tile_cluster, ctx.counters(), relay, scoring.plain, only_caps,
            map_of(params.queries, params.tiling.tile_heads,
                   params.tiling.tile_tokens / plan.tile_cluster),
            map_of(params.keys, 1, Config<Dim>::kChunkKeys),
            map_of(params.values, 1, Config<Dim>::kChunkKeys)});
  });
}

}  // namespace qmill::attn
