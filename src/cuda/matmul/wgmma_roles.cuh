// What the wgmma kernels for 16-bit and 8-bit operands share: the roles of a block's warps, and a
// consumer's side of the rings.
#pragma once

#include <bit>
#include <type_traits>

#include "cuda/matmul/wgmma_block.cuh"
#include "cuda/matmul/wgmma_results.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace qmill::cuda::wgmma_matmul {

constexpr int kConsumerThreads = kConsumerWarps * kLanes;
/// The producers' warpgroup gives most of its registers to the consumers.
constexpr int kThreads = (kConsumerWarps + 4) * kLanes;
constexpr int kProducerRegisters = 40;

constexpr int consumer_registers(int launch_registers) {
  return (3 * launch_registers - kProducerRegisters) / 16 * 8;
}

/// Runs the role of one of the four producer warps, which follow the consumer warps.
template <int TileTokens>
__device__ __forceinline__ void produce(const Block& block, int warp) {
  ptx::setmaxnreg_dec<kProducerRegisters>();
  if (warp == kConsumerWarps && ptx::elect_one()) produce_weights(block);
  if (warp == kConsumerWarps + 1 && ptx::elect_one()) produce_activations<TileTokens>(block);
  if (warp == kConsumerWarps + 2 && ptx::elect_one()) produce_pieces(block);
  if constexpr (WgmmaPlan::may_stage_results(TileTokens)) {
    if (warp == kConsumerWarps + 3 && block.p.result_stages > 0 && ptx::elect_one())
      store_results(block);
  }
}

/// One consumer warp. `Derived::multiply(piece, sums)` adds a piece's products to sums of the type
/// `Sum`, for any width.
template <class Derived, int TileTokens, class Sum = float>
class ConsumerWarp {
 public:
  __device__ ConsumerWarp(const Block& block, int warp)
      : block_(block), p_(block.p), warp_(warp), lane_(threadIdx.x % kLanes) {}

  __device__ __forceinline__ void run(const Piece& piece, bool scaled_rows = true) {
    TileSums<TileTokens> sums(p_, p_.plan, piece, warp_, scaled_rows);
    block_.wait_for_input();
    sums.prefetch_token_data();
    multiply_within<TileTokens>(piece, sums.values);
    // Integers become floats only here, so that all widths share their registers.
    if constexpr (std::is_integral_v<Sum>) {
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        sums.values[i] = __int2float_rn(__float_as_int(sums.values[i]));
    }
    if constexpr (WgmmaPlan::may_stage_results(TileTokens)) {
      sums.finish(StagedResults<TileTokens>(block_, piece, warp_, activations_));
      if (p_.result_stages > 0) hand_over_results(block_, piece);
    } else {
      sums.finish();
    }
  }

 protected:
  static constexpr int kSums = TileTokens / 2;
  static constexpr int kStageSteps = WgmmaPlan::activation_steps(TileTokens);
  static constexpr int kStepBytes = TileTokens * tiled::kStepCols * 2;

  __device__ const std::byte* wait_for_weights(int slab_pitch) {
    const int stage = weights_.stage;
    ptx::mbarrier_wait(&block_.control.weights.full[stage], weights_.parity);
    weights_.advance(p_.plan.weight_stages);
    return block_.weights + (stage * kConsumerWarps + warp_) * slab_pitch;
  }

  /// Frees the oldest stage of weights. Call this only after the wgmmas that use those weights have
  /// been issued: they wait for the loads from shared memory, and an mbarrier arrival does not.
  __device__ void release_weights() {
    if (lane_ == 0) ptx::mbarrier_arrive(&block_.control.weights.empty[held_weights_]);
    if (++held_weights_ == p_.plan.weight_stages) held_weights_ = 0;
  }

  __device__ ptx::MatrixDescriptor wait_for_activations() const {
    const auto stage = first_stage_.advanced(activations_.stage * kStageSteps * kStepBytes);
    ptx::mbarrier_wait(&block_.control.activations.full[activations_.stage], activations_.parity);
    return stage;
  }

  /// Goes on to the next stage, and returns the one to release later.
  __device__ int pass_activations() {
    const int stage = activations_.stage;
    activations_.advance(p_.plan.activation_stages);
    return stage;
  }

  __device__ void release_activations(int stage) const {
    ptx::Mbarrier* const empty = &block_.control.activations.empty[stage];
    if (lane_ < p_.plan.cluster) ptx::mbarrier_arrive_cluster(empty, lane_);
  }

  const Block& block_;
  const WgmmaParams& p_;
  int warp_;
  int lane_;

 private:
  /// Multiplies at the least width, up to `Width`, that holds the piece's tokens.
  template <int Width>
  __device__ __forceinline__ void multiply_within(const Piece& piece, float (&sums)[kSums]) {
    if constexpr (constexpr int kNarrower = Width - WgmmaPlan::kWidthStep; kNarrower > 0) {
      if (uniform(piece.tokens.count) <= kNarrower) return multiply_within<kNarrower>(piece, sums);
    }
    Sum own[Width / 2] = {};
    static_cast<Derived*>(this)->multiply(piece, own);
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = i < Width / 2 ? std::bit_cast<float>(own[i]) : 0;
  }

  ptx::MatrixDescriptor first_stage_ = ptx::MatrixDescriptor::swizzle128(block_.activations);
  RingPosition weights_;
  int held_weights_ = 0;  // The oldest stage that is not released.
  RingPosition activations_;
};

}  // namespace qmill::cuda::wgmma_matmul
