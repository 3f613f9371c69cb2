// The streaming kernel for the second product of a few tokens' experts, with their weighted sum.
//
// A block computes the same rows for all of a token's experts, so the sum needs no other block. The
// router's results were complete before the first product let this kernel start. So it routes, and
// fetches its weights, while that product still runs.
#include "cuda/experts/route.cuh"
#include "cuda/launch.cuh"
#include "cuda/matmul/stream_input.cuh"
#include "cuda/matmul/stream_multiply.cuh"
#include "cuda/matmul/stream_output.cuh"
#include "cuda/tile/params.cuh"

namespace qmill::cuda {
namespace stream {
namespace {

/// For one warp.
__device__ void find_choices(const RouteArgs& route, const Block& block, int lane) {
  auto& [ids, weights] = block.choices();
  __threadfence();  // It empties L1, as waiting for the previous kernel would.
  if (route.logits.rank > 0) {
    visit_held(route, [&](auto held) {
      route_token<held.value>(route, block.first_token, lane, ids, weights);
    });
  } else if (lane < block.summed()) {
    ids[lane] = block.p.routing.expert(block.first_token, lane);
    weights[lane] = row_of<float>(route.weights, block.first_token)[lane];
  }
}

/// For one warp of a token's first block, once the previous kernel has ended.
__device__ void store_choices(const RouteArgs& route, const Block& block, int lane) {
  if (route.logits.rank == 0 || lane >= block.summed()) return;
  row_of<int32_t>(route.ids, block.first_token)[lane] = block.choices().ids[lane];
  row_of<float>(route.weights, block.first_token)[lane] = block.choices().weights[lane];
}

__device__ void prefetch_bias(const TensorView& bias, const Block& block) {
  if (bias.rank == 0 || threadIdx.x >= block.slabs) return;
  if (const int id = block.choices().ids[block.use_of(threadIdx.x)]; id >= 0)
    ptx::prefetch_l2(row_of<float>(bias, id) + block.group(threadIdx.x) * kSlabRows);
}

/// What one expert adds to a pair of rows.
__device__ float2 weighted_product(const Block& block, const TensorView& bias, int slab, int use,
                                   int pair) {
  const int id = block.choices().ids[use];
  if (id < 0) return {};
  const SlabOutput output = block.output(slab);
  const int row = output.row + 2 * pair, rows = output.rows - 2 * pair;
  const float2 biases = {rows > 0 ? expert_bias(bias, id, row) : 0,
                         rows > 1 ? expert_bias(bias, id, row + 1) : 0};
  float4 sums = block.slab_sums(slab)[pair];
#pragma unroll 2
  for (int warp = output.first_warp; warp < output.end_warp; ++warp)
    sums = plus(sums, block.warp_sums(warp)[pair]);
  const float2 scales = reinterpret_cast<const float2*>(block.row_scales(slab))[pair];
  const float weight = block.choices().weights[use];
  return {weight * fmaf(sums.x, scales.x, biases.x), weight * fmaf(sums.z, scales.y, biases.y)};
}

/// A warp finishes 16 rows at a time. Four lanes share the experts for each pair of rows.
__device__ void store_sums(const Block& block, const TensorView& bias, int warp, int lane) {
  constexpr int kShares = kLanes / tiled::kRowPairs;
  const int pair = lane / kShares, share = lane % kShares;
  const Output& out = block.p.out;
#pragma unroll 1
  for (int first = warp * block.summed(); first < block.slabs; first += kWarps * block.summed()) {
    float2 sums = {};
#pragma unroll 1
    for (int use = share; use < block.summed(); use += kShares) {
      const float2 term = weighted_product(block, bias, first + use, use, pair);
      sums = {sums.x + term.x, sums.y + term.y};
    }
    const SlabOutput output = block.output(first);
    PairResult results[] = {
        {{warp_sum<kShares>(sums.x), warp_sum<kShares>(sums.y)},
         out.y + block.first_token * out.stride + out.column_offset(output.row + 2 * pair)}};
    store_row_pair(out, output.rows - 2 * pair, share == 0 ? 1 : 0, results);
  }
}

__global__ void __maxnreg__(64) stream_expert_sum(const __grid_constant__ ExpertStreamParams p) {
  extern __shared__ __align__(128) std::byte shared[];
  const int warp = warp_index(), lane = threadIdx.x % kLanes;
  ptx::griddep_launch_dependents();
  prefetch_params(p, warp);
  const Block block(p.product, Work::kSum, p.product.plan.width, blockIdx.x, shared);
  if (warp == 0) find_choices(p.route, block, lane);
  stage_tables(block);
  __syncthreads();  // The choices are complete.
  const TileRun run(block, warp);
  WeightRing ring(block, warp, lane);
  ring.start(run);
  describe_slabs(block);
  prefetch_bias(p.bias, block);
  const Stager<float> stager(block, warp, lane);
  ptx::griddep_wait();
  stager.finish<false>();
  ptx::cp_async_wait_all();
  ring.fill_up();
  __syncthreads();  // Every warp reads activations that others staged.
  if (warp == kWarps - 1 && block.first_slab == 0 && !block.is_spare)
    store_choices(p.route, block, lane);
  multiply_run<StreamPlan::kMmaTokens, false, false>(block, ring, run, warp, lane);
  __syncthreads();  // The partial sums are complete.
  store_sums(block, p.bias, warp, lane);
}

}  // namespace
}  // namespace stream

void launch_stream_expert_sum(const DeviceContext& ctx, const ExpertStreamParams& params) {
  const StreamPlan& plan = params.product.plan;
  launch(ctx, stream::stream_expert_sum,
         {dim3(plan.grid), dim3(stream::kThreads), plan.shared_bytes}, params);
}

}  // namespace qmill::cuda
