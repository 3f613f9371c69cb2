// Y = X W^T for many tokens on Hopper, bound by the tensor cores.
//
// Only wgmma's operand A can come from registers, so the kernel computes the transpose: weights,
// unpacked in registers, are A, and activations in shared memory are B. Blocks are persistent
// and follow a `TileSchedule`. Each of eight consumer warps owns one slab of the block's panel for
// all of the tile's tokens, and unpacks a step while the one before it multiplies. Three more warps
// fill a ring each: pieces of the schedule, weights, which need not wait for the previous kernel,
// and activations. A fourth stores results.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/layouts/unpack.cuh"
#include "cuda/matmul/wgmma_roles.cuh"
#include "cuda/tile/params.cuh"

namespace qmill::cuda {
namespace wgmma_matmul {

/// Whether a step of this encoding is at least as large as its unpacked fragments.
///
/// Kernels with narrow tiles leave a quarter of the registers free (`kLaunchRegisters`), for the
/// kernel that prepares the next activations. Otherwise all of that kernel's blocks would wait for
/// the first multiprocessor to finish.
template <class Encoding>
constexpr bool kWideValues = tiled::Layout<Encoding>::kShape.step_bytes >=
                             sizeof(StepFragments) * kLanes;
template <class Encoding, int TileTokens>
constexpr int kLaunchRegisters = TileTokens <=
                                         (kWideValues<Encoding> ? 32 : WgmmaPlan::kMaxNarrowTokens)
                                     ? 128
                                     : 168;

/// `Operand` is `half`, or `nv_bfloat16` for BF16 weights that are multiplied as they are stored.
template <class Encoding, int TileTokens, class Operand>
class Consumer : public ConsumerWarp<Consumer<Encoding, TileTokens, Operand>, TileTokens> {
 public:
  static constexpr bool kUnpacks = std::is_same_v<Operand, half>;

  using Consumer::ConsumerWarp::ConsumerWarp;

  template <int Sums>
  __device__ __forceinline__ void multiply(const Piece& piece, float (&sums)[Sums]) {
    using Reader = TileReader<Encoding>;
    constexpr tiled::Shape kShape = Reader::kShape;
    constexpr int kWeightSteps = WgmmaPlan::weight_steps(kShape);
    constexpr int kSlabPitch = kShape.tile_bytes(kWeightSteps);
    StageFragments fragments[2];
    int in_flight = -1;  // The stage of activations that unfinished wgmmas read.

    int tiles = uniform(piece.end - piece.begin);
    ptx::pin(sums);
    do {
      const std::byte* data = this->wait_for_weights(kSlabPitch);
      const Reader reader(data, this->lane_,
                          VectorEncoding<Encoding> ? this->block_.codebook : SharedTable{});
#pragma unroll
      for (int stage = 0; stage < kTileSteps / kStageSteps; ++stage) {
#pragma unroll
        for (int i = 0; i < kStageSteps; ++i) {
          const int step = stage * kStageSteps + i;
          if (step > 0 && step % kWeightSteps == 0) data = this->wait_for_weights(kSlabPitch);
          const std::byte* const bytes = data + kShape.tile_bytes(step % kWeightSteps);
          if constexpr (kUnpacks) {
            reader.unpack(bytes, step, fragments[stage % 2][i]);
          } else {
            reader.read(bytes, fragments[stage % 2][i]);
          }
        }
        start_stage(fragments[stage % 2], sums);
#pragma unroll
        for (int i = 1; i <= kStageSteps; ++i) {
          if ((stage * kStageSteps + i) % kWeightSteps == 0) this->release_weights();
        }
        ptx::wgmma_wait<1>();  // Frees the previous stage's fragments and activations.
        if (stage > 0 || in_flight >= 0) this->release_activations(in_flight);
        in_flight = this->pass_activations();
      }
      // ptxas reserves the registers of fragments that are in flight here for the whole kernel.
      // Beside the widest accumulators, there is room for the fragments of only one instance of
      // this loop.
      if constexpr (TileTokens == WgmmaPlan::kMaxTileTokens && Sums < TileTokens / 2)
        ptx::wgmma_wait<0>();
    } while (--tiles > 0);
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    this->release_activations(in_flight);
  }

 private:
  using Consumer::ConsumerWarp::kStageSteps;
  using Consumer::ConsumerWarp::kStepBytes;
  using StageFragments = StepFragments[kStageSteps];

  template <int Sums>
  __device__ __forceinline__ void start_stage(StageFragments& a, float (&sums)[Sums]) const {
    const ptx::MatrixDescriptor b = this->wait_for_activations();
#pragma unroll
    for (StepFragments& step : a) {
#pragma unroll
      for (auto& fragment : step) ptx::pin(fragment);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kStageSteps * tiled::kStepFragments; ++i) {
      const int step = i / tiled::kStepFragments;
      const int fragment = i % tiled::kStepFragments;
      ptx::wgmma<Operand, 2 * Sums>(sums, a[step][fragment],
                                    b.advanced(step * kStepBytes + fragment * 16 * sizeof(half)));
    }
    ptx::wgmma_commit();
  }
};

template <class Encoding, int TileTokens, class Operand = half>
__global__ void __maxnreg__((kLaunchRegisters<Encoding, TileTokens>))
    kernel(const __grid_constant__ WgmmaParams p) {
  if constexpr (ptx::kHopper) {
    extern __shared__ __align__(1024) std::byte shared[];
    const int warp = warp_index();
    prefetch_params(p, warp);
    const Block block(p, shared);
    block.initialize(warp);
    if (warp >= kConsumerWarps) {
      produce<TileTokens>(block, warp);
    } else {
      ptx::setmaxnreg_inc<consumer_registers(kLaunchRegisters<Encoding, TileTokens>)>();
      // The codebook is staged while the first weights are in flight.
      if constexpr (VectorEncoding<Encoding>) {
        stage_codebook<Encoding, kConsumerThreads>(block.codebook);
        ptx::bar_sync(1, kConsumerThreads);
      }
      Consumer<Encoding, TileTokens, Operand> consumer(block, warp);
      block.for_each_piece<true>(
          [&](const Piece& piece) { consumer.run(piece, consumer.kUnpacks); });
    }
  }
}

}  // namespace wgmma_matmul

template <int TileTokens>
void launch_wgmma_matmul(const DeviceContext& ctx, const WgmmaParams& params) {
  const WgmmaPlan& plan = params.plan;
  const auto start = [&](auto kernel) {
    launch(ctx, kernel,
           {dim3(plan.blocks()), dim3(wgmma_matmul::kThreads), plan.shared_bytes(), plan.cluster},
           params);
  };
  if (params.bf16) return start(wgmma_matmul::kernel<Dense<BFloat16>, TileTokens, nv_bfloat16>);
  visit_format(params.weights.parts[0].format,
               [&]<class F>(F) { start(wgmma_matmul::kernel<typename F::Encoding, TileTokens>); });
}

}  // namespace qmill::cuda
