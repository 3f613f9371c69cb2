// The whole feed-forward of a mixture of experts as one persistent kernel, for batches that give an
// expert a few tokens. Bound by reading the weights.
//
// plan/mixture.h defines slots, groups, panels and items. The first blocks to start route the
// tokens, append each slot to its expert's list, and exit. Every eighth slot of a list opens a
// group. The other blocks, the workers, draw items from an atomic counter: first each group's
// panels of `gate_up`, and then those of `down`. So weights stream without a pause between the two
// products. At the end, each worker computes a share of the weighted sum of the experts' outputs.
//
// The order within a list depends on timing. The results do not, because the tensor cores compute
// each of their columns in the same way, and the sum takes a token's experts in order.
#include "cuda/experts/mixture_items.cuh"
#include "cuda/experts/route.cuh"
#include "cuda/experts/sum.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/params.cuh"
#include "cuda/tile/ticket.cuh"

namespace qmill::cuda {
namespace mixture {
namespace {

__device__ void add_to_list(const Block& block, int expert, int slot) {
  const SlotLists& lists = block.p.lists;
  const auto rank = static_cast<int>(atomicAdd(&block.counters().slots_of_expert[expert], 1));
  lists.slots[expert * lists.stride + rank] = static_cast<uint16_t>(slot);
  if (rank % kGroupSlots != 0) return;
  const uint32_t group = atomicAdd(&block.counters().groups, 1);
  lists.groups[group] = {expert, rank};
  lists.gated_panels[group] = 0;
}

/// Routes one token with one warp. Each lane handles one of the token's slots.
__device__ void route_token(const Block& block, int token, int lane) {
  const MixtureParams& p = block.p;
  const int used = p.used.value();
  const bool chooses = p.route.logits.rank > 0;
  int32_t* const ids = row_of<int32_t>(p.route.ids, token);
  int id = -1;
  if (chooses) id = choose_for_lanes(p.route, token, lane, used);
  if (lane < used) chooses ? ids[lane] = id : id = ids[lane];
  const bool has_expert = id >= 0 && id < p.sum.experts;
  if (has_expert) add_to_list(block, id, token * used + lane);
  __syncwarp();
  if (lane == 0) count_up(&block.counters().routed_tokens);

  // The products can start now. Only the final sum needs the routing weights, and the zeros that
  // stand for the outputs of slots without an expert.
  if (chooses) weigh_experts(p.route, token, lane, ids, row_of<float>(p.route.weights, token));
  const int64_t rows = p.sum.y.shape[1];
#pragma unroll 1
  for (uint32_t idle = __ballot_sync(kAllLanes, lane < used && !has_expert); idle != 0;
       idle &= idle - 1) {
    float* const outputs = p.results.outputs + (token * used + __ffs(idle) - 1) * rows;
#pragma unroll 1
    for (int row = lane; row < rows; row += kLanes) outputs[row] = 0;
  }
  __syncwarp();
  if (lane == 0) count_up(&block.counters().terms);
}

__device__ void initialize_barriers(Control& control, int index) {
  if (index < MixturePlan::kStages) {
    ptx::mbarrier_init(&control.full[index], 1);
    ptx::mbarrier_init(&control.empty[index], kConsumerWarps);
  }
  ptx::mbarrier_init(&control.described[index], 1);
  ptx::mbarrier_init(&control.staged[index], kStagerWarps * kLanes);
  ptx::mbarrier_init(&control.multiplied[index], kConsumerWarps * kLanes);
  ptx::mbarrier_init(&control.reported[index], 1);
  ptx::fence_mbarrier_init();
}

/// One warp of each worker calls this once its block no longer needs the counters. The last worker
/// to do so resets them to zero.
__device__ void leave_counters(const Block& block, int lane) {
  Counters& counters = block.counters();
  const auto last = static_cast<uint32_t>(block.plan.workers - 1);
  const bool is_last = lane == 0 && ptx::atom_inc_acq_rel(&counters.leaving_workers, last) == last;
  if (!__any_sync(kAllLanes, is_last)) return;
  if (lane == 0)
    counters.routed_tokens = counters.groups = counters.drawn_items = counters.terms = 0;
#pragma unroll 1
  for (int expert = lane; expert < block.p.sum.experts; expert += kLanes)
    counters.slots_of_expert[expert] = 0;
}

/// Computes this block's share of the weighted sum. All warps but the reporter call this.
template <int Width>
__device__ void sum_share(const Block& block) {
  const ExpertSumArgs& sum = block.p.sum;
  const auto per_token = static_cast<unsigned>(sum.y.shape[1] / Width);
  const unsigned count = per_token * static_cast<unsigned>(sum.y.shape[0]);
  const unsigned share = ceil_div(count, static_cast<unsigned>(block.plan.workers));
  const unsigned first = block.control.share * share;
#pragma unroll 1
  for (unsigned i = first + threadIdx.x; i < min(first + share, count); i += kReporterWarp * kLanes)
    sum_outputs<Width, false>(sum, i / per_token, i % per_token * Width);
}

__global__ void __maxnreg__(72) kernel(const __grid_constant__ MixtureParams p) {
  if constexpr (ptx::kHopper) {
    extern __shared__ __align__(128) std::byte shared[];
    const int warp = warp_index(), lane = threadIdx.x % kLanes;
    prefetch_params(p, warp);
    const Block block(p, shared);
    Control& control = block.control;
    if (lane == 0 && warp < Control::kItems) initialize_barriers(control, warp);
    if (lane == 0 && warp == kProducerWarp)
      control.ticket = draw_ticket(p.ticket_counter, gridDim.x);
    __syncthreads();
    ptx::griddep_launch_dependents();
    if (const int ticket = uniform(control.ticket); ticket < p.plan.routers) {
      const int token = ticket * MixturePlan::kRouterTokens + warp;
      ptx::griddep_wait();
      if (warp < MixturePlan::kRouterTokens && token < p.inputs[kGateUp].tokens)
        route_token(block, token, lane);
      return;
    }

    prefetch_norm_weights(p.inputs[kGateUp]);
    if (warp < kConsumerWarps) {
      block.tables().stage<kConsumerWarps * kLanes>(p.weights);
      ptx::bar_sync(1, kConsumerWarps * kLanes);
    }
    ptx::griddep_wait();
    if (warp < kConsumerWarps) {
      block.for_each_item(Consumer(block, warp, lane));
    } else if (warp < kProducerWarp) {
      block.for_each_item(Stager(block, warp - kConsumerWarps, lane));
    } else if (warp == kProducerWarp) {
      if (ptx::elect_one()) Producer(block).run();
    } else if (ptx::elect_one()) {
      block.for_each_item(Reporter{block});
    }
    __syncwarp();
    __syncthreads();  // The producer has seen that the sum's terms are complete.
    if (warp == kReporterWarp) return leave_counters(block, lane);
    p.sum.y.shape[1] % 4 == 0 ? sum_share<4>(block) : sum_share<1>(block);
  }
}

}  // namespace
}  // namespace mixture

void launch_mixture_kernel(const DeviceContext& ctx, const MixtureParams& params) {
  const MixturePlan& plan = params.plan;
  launch(ctx, mixture::kernel,
         {dim3(plan.routers + plan.workers), dim3(mixture::kThreads), plan.shared_bytes()}, params);
}

}  // namespace qmill::cuda
