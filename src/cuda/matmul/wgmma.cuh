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
#include "cuda/matmul/wgmma_block.cuh"
#include "cuda/matmul/wgmma_results.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/params.cuh"

namespace qmill::cuda {
namespace wgmma_matmul {

constexpr int kConsumerThreads = kConsumerWarps * kLanes;
/// The producers' warpgroup gives most of its registers to the consumers.
constexpr int kThreads = (kConsumerWarps + 4) * kLanes;
constexpr int kProducerRegisters = 40;
/// Narrow tiles leave a quarter of the registers free, for the kernel that prepares the next
/// activations. Otherwise all of its blocks would wait for the first multiprocessor to finish.
template <class Encoding>
constexpr bool kWideValues = tiled::Layout<Encoding>::kShape.step_bytes >=
                             sizeof(StepFragments) * kLanes;
template <class Encoding, int TileTokens>
constexpr int kLaunchRegisters = TileTokens <=
                                         (kWideValues<Encoding> ? 32 : WgmmaPlan::kMaxNarrowTokens)
                                     ? 128
                                     : 168;
template <class Encoding, int TileTokens>
constexpr int kConsumerRegisters = (3 * kLaunchRegisters<Encoding, TileTokens> -
                                    kProducerRegisters) /
                                   16 * 8;

/// `Operand` is `half`, or `nv_bfloat16` for BF16 weights that are multiplied as they are stored.
template <class Encoding, int TileTokens, class Operand>
class Consumer {
 public:
  __device__ Consumer(const Block& block, int warp)
      : block_(block), p_(block.p), warp_(warp), lane_(threadIdx.x % kLanes) {}

  __device__ __forceinline__ void run(const Piece& piece) {
    TileSums<TileTokens> sums(p_, p_.plan, piece, warp_, kUnpacks);
    block_.wait_for_input();
    sums.prefetch_token_data();
    multiply_within<TileTokens>(piece, sums.values);
    if constexpr (WgmmaPlan::may_stage_results(TileTokens)) {
      sums.finish(StagedResults<TileTokens>(block_, piece, warp_, activations_));
      if (p_.result_stages > 0) hand_over_results(block_, piece);
    } else {
      sums.finish();
    }
  }

 private:
  static constexpr bool kUnpacks = std::is_same_v<Operand, half>;
  static constexpr int kSums = TileTokens / 2;
  static constexpr int kStageSteps = WgmmaPlan::activation_steps(TileTokens);
  static constexpr int kStepBytes = TileTokens * tiled::kStepCols * 2;
  using StageFragments = StepFragments[kStageSteps];

  /// Multiplies at the least width, up to `Width`, that holds the piece's tokens.
  template <int Width>
  __device__ __forceinline__ void multiply_within(const Piece& piece, float (&sums)[kSums]) {
    if constexpr (constexpr int kNarrower = Width - WgmmaPlan::kWidthStep; kNarrower > 0) {
      if (uniform(piece.tokens.count) <= kNarrower) return multiply_within<kNarrower>(piece, sums);
    }
    float own[Width / 2] = {};
    multiply(piece, own);
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = i < Width / 2 ? own[i] : 0;
  }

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
      const std::byte* data = wait_for_weights(kSlabPitch);
      const Reader reader(data, lane_, VectorEncoding<Encoding> ? block_.codebook : SharedTable{});
#pragma unroll
      for (int stage = 0; stage < kTileSteps / kStageSteps; ++stage) {
#pragma unroll
        for (int i = 0; i < kStageSteps; ++i) {
          const int step = stage * kStageSteps + i;
          if (step > 0 && step % kWeightSteps == 0) data = wait_for_weights(kSlabPitch);
          const std::byte* const bytes = data + kShape.tile_bytes(step % kWeightSteps);
          if constexpr (kUnpacks) {
            reader.unpack(bytes, step, fragments[stage % 2][i]);
          } else {
            reader.read(bytes, fragments[stage % 2][i]);
          }
        }
        start_stage(fragments[stage % 2], sums);
        // Not earlier: only the wgmmas wait for the loads of the weights, and an arrival does not.
#pragma unroll
        for (int i = 1; i <= kStageSteps; ++i) {
          if ((stage * kStageSteps + i) % kWeightSteps == 0) release_weights();
        }
        ptx::wgmma_wait<1>();  // Frees the previous stage's fragments and activations.
        if (stage > 0 || in_flight >= 0) release_activations(in_flight);
        in_flight = activations_.stage;
        activations_.advance(p_.plan.activation_stages);
      }
      // ptxas reserves fragments that are in flight here for the whole kernel, and beside the
      // widest sums it has room for one loop's.
      if constexpr (TileTokens == WgmmaPlan::kMaxTileTokens && Sums < kSums) ptx::wgmma_wait<0>();
    } while (--tiles > 0);
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    release_activations(in_flight);
  }

  template <int Sums>
  __device__ __forceinline__ void start_stage(StageFragments& a, float (&sums)[Sums]) const {
    const auto b = first_stage_.advanced(activations_.stage * kStageSteps * kStepBytes);
    ptx::mbarrier_wait(&block_.control.activations.full[activations_.stage], activations_.parity);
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

  __device__ const std::byte* wait_for_weights(int slab_pitch) {
    const int stage = weights_.stage;
    ptx::mbarrier_wait(&block_.control.weights.full[stage], weights_.parity);
    weights_.advance(p_.plan.weight_stages);
    return block_.weights + (stage * kConsumerWarps + warp_) * slab_pitch;
  }

  __device__ void release_weights() {
    if (lane_ == 0) ptx::mbarrier_arrive(&block_.control.weights.empty[held_weights_]);
    if (++held_weights_ == p_.plan.weight_stages) held_weights_ = 0;
  }

  __device__ void release_activations(int stage) const {
    ptx::Mbarrier* const empty = &block_.control.activations.empty[stage];
    if (lane_ < p_.plan.cluster) ptx::mbarrier_arrive_cluster(empty, lane_);
  }

  const Block& block_;
  const WgmmaParams& p_;
  int warp_;
  int lane_;
  ptx::MatrixDescriptor first_stage_ = ptx::MatrixDescriptor::swizzle128(block_.activations);
  RingPosition weights_;
  int held_weights_ = 0;  // The oldest stage that is not released.
  RingPosition activations_;
};

template <class Encoding, int TileTokens, class Operand = half>
__global__ void __maxnreg__((kLaunchRegisters<Encoding, TileTokens>))
    kernel(const __grid_constant__ WgmmaParams p) {
  if constexpr (ptx::kHopper) {
    extern __shared__ __align__(1024) std::byte shared[];
    const int warp = warp_index();
    prefetch_params(p, warp);
    const Block block(p, shared);
    block.initialize();
    if (warp >= kConsumerWarps) {
      ptx::setmaxnreg_dec<kProducerRegisters>();
      if (warp == kConsumerWarps && ptx::elect_one()) produce_weights(block);
      if (warp == kConsumerWarps + 1 && ptx::elect_one()) produce_activations<TileTokens>(block);
      if (warp == kConsumerWarps + 2 && ptx::elect_one()) produce_pieces(block);
      if constexpr (WgmmaPlan::may_stage_results(TileTokens)) {
        if (warp == kConsumerWarps + 3 && p.result_stages > 0 && ptx::elect_one())
          store_results(block);
      }
    } else {
      ptx::setmaxnreg_inc<kConsumerRegisters<Encoding, TileTokens>>();
      if constexpr (VectorEncoding<Encoding>) {  // While the first weights are on their way.
        stage_codebook<Encoding, kConsumerThreads>(block.codebook);
        ptx::bar_sync(1, kConsumerThreads);
      }
      Consumer<Encoding, TileTokens, Operand> consumer(block, warp);
      block.for_each_piece<true>([&](const Piece& piece) { consumer.run(piece); });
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
