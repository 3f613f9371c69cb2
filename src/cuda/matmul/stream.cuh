// Y = X W^T for up to 16 tokens in each block, bound by reading W.
//
// A block computes whole rows, or two blocks of a cluster take half of the columns each. Each warp
// streams an equal run of the block's tiles through a ring buffer of its own, with no producer warp
// and no block barrier. It starts to fill that ring before the previous kernel has ended (PDL), so
// memory stays busy between the two kernels. All other setup that needs no activations also comes
// before `griddep_wait`. A block with more than eight tokens leaves no room for a block of the next
// kernel, so its many activations queue behind fewer reads of weights.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/matmul/stream_adapter.cuh"
#include "cuda/matmul/stream_input.cuh"
#include "cuda/matmul/stream_multiply.cuh"
#include "cuda/matmul/stream_output.cuh"
#include "cuda/tile/params.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace stream {
namespace {

/// The delay of `StreamPlan::starts_late`, which is about the time that the previous kernel needs
/// to request its activations. Tuned on an H100, for 8 tokens and 4096 x 4096 weights.
constexpr int kLateClocks = 1200;

/// Whether a block has a multiprocessor to itself. See `StreamPlan::alone`.
template <int Width>
constexpr bool kAlone = Width > StreamPlan::kMmaTokens;

struct StreamParams {
  StreamProduct product;
  StreamProduct reduction;
};

/// The setup whose results a block needs only after it has its activations.
template <bool Reduction>
__device__ __forceinline__ void set_up(const Block& block) {
  describe_slabs(block);
  if (!Reduction) block.tables().stage<kThreads>(block.p.weights);
  if (block.paired()) ptx::cluster_wait();
}

/// Block `index` of a product. An adapter's `Reduction` has F16 weights and no adapter itself.
template <int Width, bool Reduction>
__device__ __forceinline__ void run_block(const StreamProduct& p, int index, int warp) {
  extern __shared__ __align__(128) std::byte shared[];
  const int lane = threadIdx.x % kLanes;
  const bool adapted = !kAlone<Width> && !Reduction && p.adapter.rank > 0;
  const bool holds = !kAlone<Width> && p.plan.hold_tiles > 0;
  if (!holds) ptx::griddep_launch_dependents();
  const Block block(p, index, shared, Width);
  if (block.paired()) open_inbox(block);
  TileRun run(block, warp);
  if (holds && run.count < p.plan.hold_tiles) ptx::griddep_launch_dependents();
  WeightRing ring(block, warp, lane);
  prefetch_norm_weights(p.in);
  if (!kAlone<Width> && p.plan.starts_late) {
    for (const int64_t start = clock64(); clock64() - start < kLateClocks;) __nanosleep(64);
  }
  ring.start(run);  // Weights do not depend on the previous kernel; activations do.
  if (!kAlone<Width>) set_up<Reduction>(block);
  if (adapted) prefetch_adapter(block, warp, lane);
  if (Reduction) ring.look_ahead(WeightRing::kWholePiece);
  Stager<half>(block, warp, lane).start();
  // A block that is alone starts too late to hide its setup, so it requests activations first.
  if (kAlone<Width>) set_up<Reduction>(block);
  const bool fills_at_once = holds && Stager<half>::copies(p.in);
  if (fills_at_once) ring.fill_up();
  visit_float(p.in.dtype,
              [&]<class T>(T) { Stager<T>(block, warp, lane).template finish<kAlone<Width>>(); });
  ptx::cp_async_wait_all();
  if (!fills_at_once) ring.fill_up();
  __syncthreads();  // Every warp reads activations and tables that others staged.
  if (p.in.norm_weight != nullptr && warp == kLastWarp) find_norm_factors(block, lane);
  multiply_run<Width, !kAlone<Width>, Reduction>(block, ring, run, warp, lane);
  if (adapted) multiply_adapter(block, warp, lane);
  Finisher<Width / 8> finisher(block, warp, lane);
  __syncthreads();  // The partial sums are complete.
  if (adapted && threadIdx.x == kThreads - 1) count_reader(p.adapter);
  finisher.run();
}

/// The registers of a thread. With more on Hopper, ptxas moves the ring's state out of the uniform
/// registers, which is slower. On GPUs without dependent launch a block has its multiprocessor to
/// itself, and `cp.async` needs more registers.
template <int Width>
constexpr int kRegisters = !ptx::kSm90     ? 128
                           : kAlone<Width> ? 64 + Width
                                           : 64;

template <int Width>
__global__ void __maxnreg__(kRegisters<Width>)
    stream_matmul(const __grid_constant__ StreamParams p) {
  const int warp = warp_index();
  prefetch_params(p.product, warp);
  if constexpr (!kAlone<Width>) {
    const AdapterTerm& adapter = p.product.adapter;
    const int place = claim_place(adapter);
    if (place >= adapter.producers)
      return run_block<Width, false>(p.product, place - adapter.producers, warp);
    run_block<Width, true>(p.reduction, place, warp);
    __syncthreads();
    if (threadIdx.x == 0) count_producer(adapter);
  } else if constexpr (ptx::kHopper) {
    run_block<Width, false>(p.product, blockIdx.x, warp);
  }
}

}  // namespace
}  // namespace stream

template <int Width>
void launch_stream_kernel(const DeviceContext& ctx, const StreamProduct& product,
                          const StreamProduct* reduction) {
  const StreamPlan& plan = product.plan;
  launch(ctx, stream::stream_matmul<Width>,
         {dim3(product.adapter.producers + plan.grid), dim3(stream::kThreads), plan.shared_bytes,
          1 << plan.pair_bits},
         {product, reduction != nullptr ? *reduction : product});
}

}  // namespace qmill::cuda
