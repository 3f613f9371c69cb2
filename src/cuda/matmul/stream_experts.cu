// The streaming kernel for a few uses of experts. Each use has blocks of its own.
//
// Which weights a block reads depends on the previous kernel. Given the router's logits, every warp
// works out its own expert, which is faster than a kernel that routes first.
#include "cuda/experts/route.cuh"
#include "cuda/launch.cuh"
#include "cuda/matmul/stream_input.cuh"
#include "cuda/matmul/stream_multiply.cuh"
#include "cuda/matmul/stream_output.cuh"
#include "cuda/tile/params.cuh"

namespace qmill::cuda {
namespace stream {
namespace {

__device__ int find_expert(const ExpertStreamParams& p, const Block& block, int lane) {
  if (p.route.logits.rank == 0) return block.p.routing.expert(block.first_token, block.use);
  return visit_held(p.route, [&](auto held) {
    return chosen_expert<held.value>(p.route, block.first_token, block.use, lane);
  });
}

__device__ void prefetch_bias(const TensorView& bias, const Block& block) {
  if (bias.rank == 0 || block.expert < 0 || threadIdx.x >= block.slabs) return;
  ptx::prefetch_l2(row_of<float>(bias, block.expert) + block.group(threadIdx.x) * kSlabRows);
}

__global__ void __maxnreg__(64) stream_experts(const __grid_constant__ ExpertStreamParams p) {
  extern __shared__ __align__(128) std::byte shared[];
  const int warp = warp_index(), lane = threadIdx.x % kLanes;
  prefetch_params(p, warp);
  const Input& in = p.product.in;
  Block block(p.product, Work::kSlot, StreamPlan::kMmaTokens, blockIdx.x, shared);
  TileRun run(block, warp);
  WeightRing ring(block, warp, lane);
  prefetch_norm_weights(in);
  stage_tables(block);
  Stager<half>(block, warp, lane).start();
  // Only now, because the next kernel reads the ids or the logits without waiting.
  ptx::griddep_launch_dependents();
  block.expert = uniform(find_expert(p, block, lane));
  if (block.expert < 0) run.count = 0;
  ring.start(run);
  describe_slabs(block);
  prefetch_bias(p.bias, block);
  visit_float(in.dtype, [&]<class T>(T) { Stager<T>(block, warp, lane).template finish<false>(); });
  ptx::cp_async_wait_all();
  ring.fill_up();
  __syncthreads();  // Every warp reads activations and tables that others staged.
  if (in.norm_weight != nullptr && warp == kWarps - 1) find_norm_factors(block, lane);
  multiply_run<StreamPlan::kMmaTokens, false, false>(block, ring, run, warp, lane);
  Finisher<1> finisher(block, warp, lane);
  __syncthreads();  // The partial sums are complete.
  finisher.run([&](int row, float2& results) {
    if (block.expert < 0) {
      results = {};
    } else if (p.swiglu) {
      const auto [gate, up] =
          plain_operands(*p.swiglu, results.x + expert_bias(p.bias, block.expert, row),
                         results.y + expert_bias(p.bias, block.expert, row + 1));
      results = {gate, up};
    }
  });
}

}  // namespace
}  // namespace stream

void launch_stream_experts(const DeviceContext& ctx, const ExpertStreamParams& params) {
  const StreamPlan& plan = params.product.plan;
  launch(ctx, stream::stream_experts, {dim3(plan.grid), dim3(stream::kThreads), plan.shared_bytes},
         params);
}

}  // namespace qmill::cuda
