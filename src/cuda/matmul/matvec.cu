// y = W x for one token in each block: with dense weights, with each of the token's experts, or the
// weighted sum of those. Bound by latency if the weights are small, and else by reading them.
//
// As in the streaming kernel, a block computes whole rows, and each warp reads an equal run of
// tiles through a ring buffer of its own. plan/matvec.h defines the terms. With programmatic
// dependent launch (PDL), only the code after `griddep_wait` is on the critical path, and a lone
// warp takes some eight clocks for an instruction. So addresses, the first piece and the epilogue
// are prepared before that wait, and little but the arithmetic follows it.
//
// With experts, each block routes for itself from the logits, which is faster than a kernel that
// routes first. In the second product a block computes the same rows for all of a token's experts,
// so their sum needs no other block. One kernel serves every product of a layer, so that each finds
// its code in the instruction caches.
#include "cuda/launch.cuh"
#include "cuda/matmul/matvec_input.cuh"
#include "cuda/matmul/matvec_output.cuh"
#include "cuda/matmul/matvec_run.cuh"
#include "cuda/tile/params.cuh"

namespace qmill::cuda {
namespace matvec {
namespace {

/// With dependent launch, the next kernel needs the other half of the registers.
constexpr int kRegisters = ptx::kSm90 ? 64 : 128;

__global__ void __maxnreg__(kRegisters) kernel(const __grid_constant__ MatvecParams p) {
  extern __shared__ __align__(128) std::byte shared[];
  const int warp = warp_index(), lane = threadIdx.x % kLanes;
  prefetch_params(p, warp);
  const auto start = static_cast<uint32_t>(clock());
  const Block block(p, shared);
  const MatvecPlan& plan = p.plan;
  WarpRun run(block, warp, lane);
  if (!block.is_slots() && (plan.hold_tiles == 0 || run.tiles() < plan.hold_tiles))
    ptx::griddep_launch_dependents();

  // Weights do not depend on the previous kernel, so they are fetched while it runs. If the warps
  // take turns at that, warp 0 waits for the previous kernel and signals its end to the others.
  const bool takes_turns = ptx::kSm90 && plan.turns > 0;
  if (!block.has_experts() && (warp == 0 || !takes_turns)) run.fill(plan.early_slots);
  if (takes_turns && threadIdx.x == 0) ptx::mbarrier_init(block.input_ready(), 1);
  prefetch_norm_weights(p.in);
  describe_outputs(block);
  clear_pieces(block);
  block.tables().stage<kThreads>(p.weights);
  if (block.has_experts() && warp == kLastWarp) {
    // A `kSum` kernel starts only after the logits are complete, so it need not wait. The fence
    // invalidates L1, as `griddep_wait` would have.
    block.is_sum() ? __threadfence() : ptx::griddep_wait();
    choose_experts(block, lane);
  }
  const Stager stager(block, warp, lane);
  if (!block.is_slots()) {
    __syncthreads();  // A sum's experts are known, and `input_ready` can be awaited.
    fetch_row_data(block);
    if (block.is_sum()) {
      run.find_experts();
      run.fill(plan.slots);
      if (warp == kLastWarp) weigh_experts(block, lane);
    }
    run.open_piece();
    if (takes_turns && warp > 0) run.read_ahead_in_turns(start);
  }

  stager.run([&] {
    ptx::griddep_wait();
    if (takes_turns && threadIdx.x == 0) ptx::mbarrier_arrive(block.input_ready());
  });
  if (block.is_slots()) {
    // Not earlier, because the `kSum` kernel that follows reads the logits without waiting.
    ptx::griddep_launch_dependents();
  } else {
    run.fill(plan.slots);
  }
  ptx::cp_async_wait_all();
  __syncthreads();  // The activations and tables are staged, and the experts are known.
  if (block.is_slots()) {
    run.find_experts();
    run.fill(plan.slots);
    fetch_row_data(block);
    run.open_piece();
  }
  if (warp == kLastWarp)
    block.is_sum() ? store_choices(block, lane) : find_norm_factor(block, lane);
  run.multiply();

  Finisher finisher(block, warp, lane);
  ptx::cp_async_wait_all();
  __syncthreads();  // The pieces' sums are complete.
  finisher.run();
}

}  // namespace
}  // namespace matvec

void launch_matvec_kernel(const DeviceContext& ctx, const MatvecParams& params) {
  const MatvecPlan& plan = params.plan;
  launch(ctx, matvec::kernel, {dim3(plan.grid), dim3(matvec::kThreads), plan.shared_bytes}, params);
}

}  // namespace qmill::cuda
