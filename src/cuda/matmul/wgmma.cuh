// Y = X W^T for many tokens on Hopper, bound by the tensor cores.
//
// Only wgmma's operand A can come from registers, so the kernel computes the transpose: weights,
// unpacked in registers, are A, and fp16 activations in shared memory are B. Blocks are persistent
// and follow a `TileSchedule`. Each of eight consumer warps owns one slab of the block's panel for
// all of the tile's tokens, and unpacks a step while the one before it multiplies. Two more warps
// fill a ring each: weights, which need not wait for the previous kernel, and activations.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/layouts/unpack.cuh"
#include "cuda/matmul/output.cuh"
#include "cuda/matmul/wgmma_block.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/params.cuh"

namespace qmill::cuda {
namespace wgmma_matmul {

/// The producers' warpgroup gives most of its registers to the consumers.
constexpr int kThreads = (kConsumerWarps + 4) * kLanes;
constexpr int kProducerRegisters = 40;
/// Narrow tiles leave a quarter of the registers free, for the kernel that prepares the next
/// activations. Otherwise all of its blocks would wait for the first multiprocessor to finish.
template <int TileTokens>
constexpr int kLaunchRegisters = TileTokens <= 64 ? 128 : 168;
template <int TileTokens>
constexpr int kConsumerRegisters = (3 * kLaunchRegisters<TileTokens> - kProducerRegisters) / 16 * 8;

template <class Encoding, int TileTokens>
class Consumer {
 public:
  __device__ Consumer(const Block& block, int warp)
      : block_(block), p_(block.p), warp_(warp), lane_(threadIdx.x % kLanes) {}

  __device__ __forceinline__ void run(const Piece& piece) {
    const WeightList::Part& part = p_.weights.parts[piece.part];
    float2 row_scales{};
    if (first_row(piece) < part.rows) {
      row_scales = *reinterpret_cast<const float2*>(
          part.row_scales + piece.tokens.expert * p_.expert_bytes / 4 + first_row(piece));
    }
    block_.wait_for_input();
    prefetch_token_data(piece.tokens);

    float sums[kSums] = {};
    multiply(piece, sums);
    if (uniform(piece.end) < p_.weights.tiles) {
      publish(sums);
    } else {
      if (const int others = uniform(piece.contributors); others > 0) collect(others, sums);
      store(piece, row_scales, sums);
    }
    __syncwarp();
  }

 private:
  static constexpr int kSums = TileTokens / 2;
  static constexpr int kStageSteps = WgmmaPlan::activation_steps(TileTokens);
  static constexpr int kStepBytes = TileTokens * tiled::kStepCols * 2;
  using StageFragments = StepFragments[kStageSteps];

  /// Of this lane's pair, within the part.
  __device__ int first_row(const Piece& piece) const {
    return piece.first_row + warp_ * kSlabRows + 2 * (lane_ / 4);
  }

  __device__ __forceinline__ void multiply(const Piece& piece, float (&sums)[kSums]) {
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
      const Reader reader(data, lane_, block_.codebook);
#pragma unroll
      for (int stage = 0; stage < kTileSteps / kStageSteps; ++stage) {
#pragma unroll
        for (int i = 0; i < kStageSteps; ++i) {
          const int step = stage * kStageSteps + i;
          if (step > 0 && step % kWeightSteps == 0) data = wait_for_weights(kSlabPitch);
          reader.unpack(data + kShape.tile_bytes(step % kWeightSteps), step,
                        fragments[stage % 2][i]);
          if ((step + 1) % kWeightSteps == 0) release_weights(fragments[stage % 2][i]);
        }
        start_stage(fragments[stage % 2], sums);
        ptx::wgmma_wait<1>();  // Frees the previous stage's fragments and activations.
        if (stage > 0 || in_flight >= 0) release_activations(in_flight);
        in_flight = activations_.stage;
        activations_.advance(p_.plan.activation_stages);
      }
    } while (--tiles > 0);
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    release_activations(in_flight);
  }

  __device__ __forceinline__ void start_stage(StageFragments& a, float (&sums)[kSums]) const {
    const auto b = first_stage_.advanced(activations_.stage * kStageSteps * kStepBytes);
    ptx::mbarrier_wait(&block_.control.activations.full[activations_.stage], activations_.parity);
#pragma unroll
    for (StepFragments& step : a) pin(step);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kStageSteps * tiled::kStepFragments; ++i) {
      const int step = i / tiled::kStepFragments;
      const int fragment = i % tiled::kStepFragments;
      ptx::wgmma<half, TileTokens>(sums, a[step][fragment],
                                   b.advanced(step * kStepBytes + fragment * 16 * sizeof(half)));
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ static void pin(StepFragments& step) {
#pragma unroll
    for (auto& fragment : step) ptx::pin(fragment);
  }

  __device__ const std::byte* wait_for_weights(int slab_pitch) const {
    ptx::mbarrier_wait(&block_.control.weights.full[weights_.stage], weights_.parity);
    return block_.weights + (weights_.stage * kConsumerWarps + warp_) * slab_pitch;
  }

  __device__ __forceinline__ void release_weights(StepFragments& last_read) {
    pin(last_read);
    __syncwarp();
    if (lane_ == 0) ptx::mbarrier_arrive(&block_.control.weights.empty[weights_.stage]);
    weights_.advance(p_.plan.weight_stages);
  }

  __device__ void release_activations(int stage) const {
    ptx::Mbarrier* const empty = &block_.control.activations.empty[stage];
    if (lane_ < p_.plan.cluster) ptx::mbarrier_arrive_cluster(empty, lane_);
  }

  /// The slot in which the same warp of the worker `distance` before this one leaves its sums.
  __device__ int slot(int distance) const {
    return (blockIdx.x - distance * p_.plan.cluster) * kConsumerWarps + warp_;
  }

  __device__ float4* partial_sums(int distance) const {
    return reinterpret_cast<float4*>(p_.partial_sums) + slot(distance) * kLanes * (kSums / 4) +
           lane_;
  }

  __device__ __forceinline__ void publish(const float (&sums)[kSums]) const {
    float4* const partial = partial_sums(0);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      __stcg(partial + i / 4 * kLanes, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
    __syncwarp();
    if (lane_ == 0) ptx::st_release(&p_.flags[slot(0)], 1);
  }

  __device__ __forceinline__ void collect(int contributors, float (&sums)[kSums]) const {
    for (int distance = lane_ + 1; distance <= contributors; distance += kLanes) {
      uint32_t* const flag = &p_.flags[slot(distance)];
      while (ptx::ld_acquire(flag) == 0) {
      }
      *flag = 0;
    }
    __syncwarp();
#pragma unroll(kSums <= 16 ? 3 : 1)
    for (int distance = 1; distance <= contributors; ++distance) {
      const float4* const partial = partial_sums(distance);
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const float4 four = __ldcg(partial + i / 4 * kLanes);
        sums[i] += four.x;
        sums[i + 1] += four.y;
        sums[i + 2] += four.z;
        sums[i + 3] += four.w;
      }
    }
  }

  /// Asks L1 for what `store` reads for each token.
  __device__ void prefetch_token_data(const TokenTile& tile) const {
    const int token = tile.first + min(warp_ * kLanes + lane_, TileTokens - 1);
    if (p_.token_scales != nullptr) ptx::prefetch_l1(p_.token_scales + token);
    if (p_.groups.tiles != nullptr) ptx::prefetch_l1(p_.groups.output_offsets + token);
  }

  /// Of each eight tokens a lane has two neighbours, and for those the even row's sums come first.
  __device__ __forceinline__ void store(const Piece& piece, float2 row_scales,
                                        float (&sums)[kSums]) const {
    // A loop over chunks keeps the code small. Registers have no run-time index, so after each
    // chunk the others move up.
    constexpr int kChunkTokens = TileTokens < 64 ? TileTokens : 64;
    constexpr int kResults = kChunkTokens / 4;
    const WeightList::Part& part = p_.weights.parts[piece.part];
    const int row = part.first_row + first_row(piece);
    const int rows = part.rows - first_row(piece);
    std::byte* const column = p_.out.y + p_.out.column_offset(row);
    const int count = uniform(piece.tokens.count);
#pragma unroll 1
    for (int chunk = 0; chunk < TileTokens && chunk < count; chunk += kChunkTokens) {
      const int in_tile = chunk + 2 * (lane_ % 4);
      const int first = piece.tokens.first + in_tile;
      PairResult results[kResults];
      find_places(results, column, first);
#pragma unroll
      for (int i = 0; i < kResults; i += 2) {
        float2 scales{1, 1};
        if (p_.token_scales != nullptr)
          scales = reinterpret_cast<const float2*>(p_.token_scales + first)[2 * i];
        results[i].sums = {sums[2 * i] * scales.x * row_scales.x,
                           sums[2 * i + 2] * scales.x * row_scales.y};
        results[i + 1].sums = {sums[2 * i + 1] * scales.y * row_scales.x,
                               sums[2 * i + 3] * scales.y * row_scales.y};
      }
      store_row_pair(p_.out, row, rows, first, count - in_tile, results);

#pragma unroll
      for (int i = 2 * kResults; i < kSums; ++i) sums[i - 2 * kResults] = sums[i];
    }
  }

  template <int N>
  __device__ __forceinline__ void find_places(PairResult (&results)[N], std::byte* column,
                                              int first_token) const {
    if (p_.groups.tiles != nullptr) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        results[i].place = column + p_.groups.output_offsets[first_token + token_of_result(i)];
    } else {
      std::byte* place = column + first_token * p_.out.stride;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        results[i].place = place;
        place += i % 2 == 0 ? p_.out.stride : 7 * p_.out.stride;
      }
    }
  }

  const Block& block_;
  const WgmmaParams& p_;
  int warp_;
  int lane_;
  ptx::MatrixDescriptor first_stage_ = ptx::MatrixDescriptor::swizzle128(block_.activations);
  RingPosition weights_;
  RingPosition activations_;
};

template <class Encoding, int TileTokens>
__global__ void __maxnreg__(kLaunchRegisters<TileTokens>)
    kernel(const __grid_constant__ WgmmaParams p) {
  if constexpr (ptx::kHopper) {
    extern __shared__ __align__(128) std::byte shared[];
    const int warp = warp_index();
    prefetch_params(p, warp);
    const Block block(p, shared);
    stage_codebook<Encoding>(block.codebook);
    block.initialize();
    if (warp >= kConsumerWarps) {
      ptx::setmaxnreg_dec<kProducerRegisters>();
      if (warp == kConsumerWarps && ptx::elect_one()) produce_weights(block);
      if (warp == kConsumerWarps + 1 && ptx::elect_one()) produce_activations<TileTokens>(block);
      if (warp == kConsumerWarps + 2 && ptx::elect_one()) produce_pieces(block);
    } else {
      ptx::setmaxnreg_inc<kConsumerRegisters<TileTokens>>();
      Consumer<Encoding, TileTokens> consumer(block, warp);
      block.for_each_piece<true>([&](const Piece& piece) { consumer.run(piece); });
    }
  }
}

}  // namespace wgmma_matmul

template <int TileTokens>
void launch_wgmma_matmul(const DeviceContext& ctx, const WgmmaParams& params) {
  const WgmmaPlan& plan = params.plan;
  visit_format(params.weights.parts[0].format, [&]<class F>(F) {
    launch(ctx, wgmma_matmul::kernel<typename F::Encoding, TileTokens>,
           {dim3(plan.blocks()), dim3(wgmma_matmul::kThreads), plan.shared_bytes(), plan.cluster},
           params);
  });
}

}  // namespace qmill::cuda
