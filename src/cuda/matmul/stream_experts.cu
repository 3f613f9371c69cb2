// The streaming kernel for a few tokens' experts.
//
// In the first product, each use of an expert has blocks of its own. In the second, a block
// computes the same rows for all of a token's experts, so their weighted sum needs no other block.
// Given the router's logits, each block works out its own experts, which is faster than a kernel
// that routes first. The logits are complete before the first product lets the second start, so
// that one routes and fetches its weights without waiting.
//
// One kernel serves both products, so that the second finds its code in the instruction caches. It
// does not also serve other weights, because that makes a step of Llama 3 8B 6% slower on an H100.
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
__device__ void find_experts(const RouteArgs& route, const Block& block, int lane) {
  int32_t* const ids = block.choices().ids;
  if (block.is_sum()) __threadfence();  // It empties L1, as a wait would have.
  if (route.logits.rank == 0) {
    if (lane < block.summed())
      ids[lane] = block.p.routing.expert(block.first_token, block.use + lane);
    return;
  }
  visit_held(route, [&](auto held) {
    choose_experts<held.value>(route, block.first_token, lane, block.use + block.summed(),
                               [&](int use, int id) {
                                 if (lane == 0) ids[max(use - block.use, 0)] = id;
                               });
  });
}

/// For the same warp, in a sum.
__device__ void find_weights(const RouteArgs& route, const Block& block, int lane) {
  auto& [ids, weights] = block.choices();
  if (route.logits.rank > 0) return weigh_experts(route, block.first_token, lane, ids, weights);
  if (lane < block.summed()) weights[lane] = row_of<float>(route.weights, block.first_token)[lane];
}

/// Brings a token's activations into L1 while its expert is chosen. Read later, they would queue
/// behind the weights.
__device__ void touch_input(const Block& block) {
  constexpr int kSectorBytes = 32;
  const Input& in = block.p.in;
  const auto touch = [](const void* row, int bytes) {
    if (const int offset = threadIdx.x * kSectorBytes; row != nullptr && offset < bytes)
      ptx::keep(static_cast<const uint32_t*>(row)[offset / 4]);
  };
  if (in.dtype == DType::kF32)
    touch(static_cast<const float*>(in.x) + block.input_offset(), in.cols * sizeof(float));
  touch(in.norm_weight, in.cols * sizeof(float));
}

/// Makes a slot's two results the operands of a plain gate. Without an expert they are zeros.
__device__ void adjust_slot(const ExpertStreamParams& options, const Block& block, int row,
                            float2& results) {
  if (const int id = block.choices().ids[0]; id < 0) {
    results = {};
  } else if (options.swiglu) {
    const auto [gate, up] =
        plain_operands(*options.swiglu, results.x + expert_bias(options.bias, id, row),
                       results.y + expert_bias(options.bias, id, row + 1));
    results = {gate, up};
  }
}

/// For one warp, once the previous kernel has ended. A token's first block does it.
__device__ void store_choices(const RouteArgs& route, const Block& block, int lane) {
  if (route.logits.rank == 0 || block.first_slab > 0 || block.is_spare || lane >= block.summed())
    return;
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

/// With dependent launch, the next kernel needs the other half of the registers.
constexpr int kRegisters = ptx::kSm90 ? 64 : 128;

__global__ void __maxnreg__(kRegisters)
    stream_experts(const __grid_constant__ ExpertStreamParams p) {
  extern __shared__ __align__(128) std::byte shared[];
  const int warp = warp_index(), lane = threadIdx.x % kLanes;
  prefetch_params(p.product, warp);
  prefetch_params(p.route, warp);
  const Input& in = p.product.in;
  const Block block(p.product, blockIdx.x, shared, StreamPlan::kMmaTokens, /*experts=*/true);
  if (block.is_sum()) ptx::griddep_launch_dependents();
  TileRun run(block, warp);
  WeightRing ring(block, warp, lane);
  prefetch_norm_weights(in);
  stage_tables(block);
  if (block.is_slot()) {
    ptx::griddep_wait();
    ptx::griddep_launch_dependents();  // Only now, because a sum reads the logits at once.
    if (warp != kLastWarp) touch_input(block);
  }
  if (warp == kLastWarp) find_experts(p.route, block, lane);
  __syncthreads();  // The experts are known.
  if (block.is_slot() && uniform(block.choices().ids[0]) < 0) run.count = 0;
  ring.start(run);
  describe_slabs(block);
  prefetch_bias(p.bias, block);
  if (block.is_sum() && warp == kLastWarp) find_weights(p.route, block, lane);
  Stager<half>(block, warp, lane).start();
  visit_float(in.dtype, [&]<class T>(T) { Stager<T>(block, warp, lane).template finish<false>(); });
  ptx::cp_async_wait_all();
  ring.fill_up();
  __syncthreads();  // Every warp reads activations that others staged.
  if (warp == kLastWarp) {
    if (in.norm_weight != nullptr) find_norm_factors(block, lane);
    if (block.is_sum()) store_choices(p.route, block, lane);
  }
  multiply_run<StreamPlan::kMmaTokens, false, false>(block, ring, run, warp, lane);
  if (block.is_sum()) {
    __syncthreads();  // The partial sums are complete.
    return store_sums(block, p.bias, warp, lane);
  }
  Finisher<1> finisher(block, warp, lane);
  __syncthreads();  // Likewise.
  finisher.run([&](int row, float2& results) { adjust_slot(p, block, row, results); });
}

}  // namespace
}  // namespace stream

void launch_stream_experts(const DeviceContext& ctx, const ExpertStreamParams& params) {
  const StreamPlan& plan = params.product.plan;
  launch(ctx, stream::stream_experts, {dim3(plan.grid), dim3(stream::kThreads), plan.shared_bytes},
         params);
}

}  // namespace qmill::cuda
