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
#include "cuda/matmul/kernels.h"
#include "cuda/matmul/output.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/ring.cuh"

namespace qmill::cuda {
namespace wgmma_matmul {

using tiled::kLanes;
using tiled::kSlabRows;
using tiled::kTileSteps;
using Piece = TileSchedule::Piece;

constexpr int kConsumerWarps = WgmmaPlan::kPanelSlabs;

template <class Encoding, int TileTokens>
struct Config {
  /// The widest tile needs the registers of its producers, which only a whole warpgroup can give.
  static constexpr bool kMovesRegisters = TileTokens == 256;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;
  static constexpr int kThreads = (kConsumerWarps + (kMovesRegisters ? 4 : 2)) * kLanes;
  static constexpr int kBlocksPerMultiprocessor =
      WgmmaPlan::shares_multiprocessor(tiled::Layout<Encoding>::kShape, TileTokens) ? 2 : 1;
};

/// A stage is full once its bytes have landed, and empty once each warp that reads it is done: for
/// activations, in every block of the cluster.
struct Barriers {
  ptx::Mbarrier full[WgmmaPlan::kMaxStages];
  ptx::Mbarrier empty[WgmmaPlan::kMaxStages];
};

/// This block's place in the schedule, and its shared memory.
struct Block {
  __device__ Block(const WgmmaParams& params, std::byte* shared)
      : p(params),
        worker(blockIdx.x / p.plan.cluster),
        rank(blockIdx.x % p.plan.cluster),
        activations(shared + (-ptx::shared_address(shared) & 1023)),
        weights(activations + p.plan.activation_stages * p.plan.activation_stage_bytes()),
        activation_barriers(*reinterpret_cast<Barriers*>(weights + p.plan.weight_stages *
                                                                       p.plan.weight_stage_bytes)),
        weight_barriers(*(&activation_barriers + 1)) {}

  struct Panel {
    const WeightList::Part& part;
    int first_row;  ///< Within the part.
  };

  __device__ Panel panel(const Piece& piece) const {
    const int group = piece.row_tile * p.plan.cluster + rank;
    const WeightList::Part& part = p.weights.part_of(group);
    return {part, (group - part.first_group) * WgmmaPlan::kPanelRows};
  }

  template <class Body>
  __device__ __forceinline__ void for_each_piece(Body body) const {
    const int pieces = p.plan.schedule.pieces(worker);
#pragma unroll 1
    for (int i = 0; i < pieces; ++i) body(p.plan.schedule.piece(worker, i));
  }

  __device__ void init_barriers() const {
    if (const unsigned stage = threadIdx.x; stage < WgmmaPlan::kMaxStages) {
      ptx::mbarrier_init(&activation_barriers.full[stage], 1);
      ptx::mbarrier_init(&activation_barriers.empty[stage], kConsumerWarps * p.plan.cluster);
      ptx::mbarrier_init(&weight_barriers.full[stage], 1);
      ptx::mbarrier_init(&weight_barriers.empty[stage], kConsumerWarps);
      ptx::fence_mbarrier_init();
    }
    if (p.plan.cluster > 1) {
      ptx::cluster_sync();
    } else {
      __syncthreads();
    }
  }

  const WgmmaParams& p;
  int worker;
  int rank;
  std::byte* activations;
  std::byte* weights;
  Barriers& activation_barriers;
  Barriers& weight_barriers;
};

/// Run by one thread. Slabs beyond the weight's end are not fetched; their sums are not stored.
///
/// Consumers take whole tiles, since a branch among wgmmas would serialize them. The steps that a
/// short tile lacks meet activations of zero, so any finite weights do: they repeat the slab's
/// first.
__device__ inline void produce_weights(const Block& block) {
  const WgmmaPlan& plan = block.p.plan;
  const ptx::CachePolicy policy = plan.schedule.token_tiles == 1 ? ptx::createpolicy_evict_first()
                                                                 : ptx::createpolicy_evict_normal();
  RingPosition ring;
  block.for_each_piece([&](const Piece& piece) {
    const Block::Panel panel = block.panel(piece);
    const WeightList::Part& part = panel.part;
    const int slabs = min(ceil_div(part.rows - panel.first_row, kSlabRows), kConsumerWarps);
    const int stage_steps = WgmmaPlan::stage_steps(part.shape);
    const int slab_pitch = part.shape.tile_bytes(stage_steps);
    const std::byte* const first_slab = part.slabs + panel.first_row / kSlabRows * part.slab_bytes;
    int64_t offset = int64_t{piece.begin} * part.shape.tile_bytes();
    for (int step = piece.begin * kTileSteps; step < piece.end * kTileSteps; step += stage_steps) {
      std::byte* const stage = block.weights + ring.stage * plan.weight_stage_bytes;
      ptx::Mbarrier* const full = &block.weight_barriers.full[ring.stage];
      const auto fetch = [&](int to, int64_t from, int bytes) {
#pragma unroll 1
        for (int slab = 0; slab < slabs; ++slab) {
          ptx::cp_async_bulk(stage + slab * slab_pitch + to,
                             first_slab + slab * part.slab_bytes + from, bytes, full, policy);
        }
      };
      ptx::mbarrier_wait(&block.weight_barriers.empty[ring.stage], ring.parity ^ 1);
      ptx::mbarrier_arrive_expect_tx(full, slabs * slab_pitch);
      int filled = part.shape.tile_bytes(min(max(block.p.weights.steps - step, 0), stage_steps));
      if (filled > 0) fetch(0, offset, filled);
#pragma unroll 1
      for (; filled < slab_pitch; filled += part.shape.step_bytes)
        fetch(filled, 0, part.shape.step_bytes);
      offset += slab_pitch;
      ring.advance(plan.weight_stages);
    }
  });
}

/// Run by one thread. Each block of a cluster fetches its share of the tokens for all of them.
__device__ inline void produce_activations(const Block& block) {
  const WgmmaPlan& plan = block.p.plan;
  const int stage_bytes = plan.activation_stage_bytes();
  const int share_offset = block.rank * stage_bytes / plan.cluster;
  RingPosition ring;
  const auto wait_until_empty = [&] {
    ptx::mbarrier_wait(&block.activation_barriers.empty[ring.stage], ring.parity ^ 1);
  };
  ptx::prefetch_tensormap(&block.p.activations);
  ptx::griddep_wait();
  block.for_each_piece([&](const Piece& piece) {
    const int token =
        piece.token_tile * plan.tile_tokens + block.rank * plan.tile_tokens / plan.cluster;
    for (int step = piece.begin * kTileSteps; step < piece.end * kTileSteps; ++step) {
      std::byte* const share = block.activations + ring.stage * stage_bytes + share_offset;
      ptx::Mbarrier* const full = &block.activation_barriers.full[ring.stage];
      const int column = step * tiled::kStepCols;
      wait_until_empty();
      ptx::mbarrier_arrive_expect_tx(full, stage_bytes);
      if (plan.cluster > 1) {
        ptx::cp_async_bulk_tensor_multicast(share, &block.p.activations, column, token, full,
                                            (1 << plan.cluster) - 1);
      } else {
        ptx::cp_async_bulk_tensor(share, &block.p.activations, column, token, full);
      }
      ring.advance(plan.activation_stages);
    }
  });
  if (plan.cluster == 1) return;
  // The block must outlive the last arrivals of its neighbour's warps at these barriers.
  for (int i = 0; i < plan.activation_stages; ++i, ring.advance(plan.activation_stages)) {
    wait_until_empty();
  }
}

template <class Encoding, int TileTokens>
class Consumer {
 public:
  __device__ Consumer(const Block& block, int warp)
      : block_(block), p_(block.p), warp_(warp), lane_(threadIdx.x % kLanes) {}

  __device__ __forceinline__ void run(const Piece& piece) {
    const Block::Panel panel = block_.panel(piece);
    const int row = panel.first_row + warp_ * kSlabRows + 2 * (lane_ / 4);
    float2 row_scales{};
    if (row < panel.part.rows)
      row_scales = *reinterpret_cast<const float2*>(panel.part.row_scales + row);

    float sums[kSums] = {};
    multiply(piece, sums);
    if (piece.end < p_.weights.tiles) {
      publish(sums);
    } else {
      if (piece.contributors > 0) collect(piece.contributors, sums);
      store(panel.part, row, row_scales, piece.token_tile * TileTokens, sums);
    }
    __syncwarp();
  }

 private:
  static constexpr int kSums = TileTokens / 2;
  static constexpr int kActivationStageBytes = TileTokens * tiled::kStepCols * 2;

  __device__ __forceinline__ void multiply(const Piece& piece, float (&sums)[kSums]) {
    using Reader = TileReader<Encoding>;
    constexpr tiled::Shape kShape = Reader::kShape;
    constexpr int kStageSteps = WgmmaPlan::stage_steps(kShape);
    StepFragments fragments[2];
    int in_flight = -1;  // The stage of activations that unfinished wgmmas read.

    int tiles = piece.end - piece.begin;
    ptx::pin(sums);
    do {
      const std::byte* data = wait_for_weights(kShape.tile_bytes(kStageSteps));
      const Reader reader(data, lane_);
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        if (step > 0 && step % kStageSteps == 0)
          data = wait_for_weights(kShape.tile_bytes(kStageSteps));
        reader.unpack(data + kShape.tile_bytes(step % kStageSteps), step, fragments[step % 2]);
        start_step(fragments[step % 2], sums);

        if ((step + 1) % kStageSteps == 0) release_weights();
        ptx::wgmma_wait<1>();  // Frees the previous step's fragments and activations.
        if (step > 0 || in_flight >= 0) release_activations(in_flight);
        in_flight = activations_.stage;
        activations_.advance(p_.plan.activation_stages);
      }
    } while (--tiles > 0);
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    release_activations(in_flight);
  }

  __device__ __forceinline__ void start_step(StepFragments& a, float (&sums)[kSums]) const {
    const auto b = ptx::MatrixDescriptor::swizzle128(block_.activations +
                                                     activations_.stage * kActivationStageBytes);
    ptx::mbarrier_wait(&block_.activation_barriers.full[activations_.stage], activations_.parity);
#pragma unroll
    for (auto& fragment : a) ptx::pin(fragment);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < tiled::kStepFragments; ++i) {
      ptx::wgmma<half, TileTokens>(sums, a[i], b.advanced(16 * sizeof(half) * i));
    }
    ptx::wgmma_commit();
  }

  __device__ const std::byte* wait_for_weights(int slab_pitch) const {
    ptx::mbarrier_wait(&block_.weight_barriers.full[weights_.stage], weights_.parity);
    return block_.weights + weights_.stage * p_.plan.weight_stage_bytes + warp_ * slab_pitch;
  }

  __device__ void release_weights() {
    if (lane_ == 0) ptx::mbarrier_arrive(&block_.weight_barriers.empty[weights_.stage]);
    weights_.advance(p_.plan.weight_stages);
  }

  __device__ void release_activations(int stage) const {
    ptx::Mbarrier* const empty = &block_.activation_barriers.empty[stage];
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

  /// Of each eight tokens a lane has two neighbours, and for those the even row's sums come first.
  __device__ __forceinline__ void store(const WeightList::Part& part, int row, float2 row_scales,
                                        int tile_token, float (&sums)[kSums]) const {
    const int first_token = tile_token + 2 * (lane_ % 4);
    if (p_.token_scales != nullptr) {
      const auto* const scales = reinterpret_cast<const float2*>(p_.token_scales + first_token);
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        sums[i] *= i % 2 == 0 ? scales[i / 4 * 4].x : scales[i / 4 * 4].y;
    }
    // A loop over chunks keeps the code small. Registers have no run-time index, hence the inner
    // one.
    constexpr int kChunkTokens = TileTokens < 64 ? TileTokens : 64;
    constexpr int kChunkPairs = kChunkTokens / 4;
#pragma unroll 1
    for (int chunk = 0; chunk < TileTokens / kChunkTokens; ++chunk) {
      float2 pairs[kChunkPairs];
#pragma unroll
      for (int c = 0; c < TileTokens / kChunkTokens; ++c) {
        if (c > 0 && c != chunk) continue;
#pragma unroll
        for (int i = 0; i < kChunkPairs; ++i) {
          const int even = 2 * c * kChunkPairs + i / 2 * 4 + i % 2;
          pairs[i] = {sums[even], sums[even + 2]};
        }
      }
#pragma unroll
      for (float2& pair : pairs) pair = {pair.x * row_scales.x, pair.y * row_scales.y};
      const int token = first_token + chunk * kChunkTokens;
      store_row_pair(p_.out, part, row, token, p_.tokens - token, pairs);
    }
  }

  const Block& block_;
  const WgmmaParams& p_;
  int warp_;
  int lane_;
  RingPosition weights_;
  RingPosition activations_;
};

template <class Encoding, int TileTokens>
__global__ void __launch_bounds__(Config<Encoding, TileTokens>::kThreads,
                                  Config<Encoding, TileTokens>::kBlocksPerMultiprocessor)
    kernel(const __grid_constant__ WgmmaParams p) {
  if constexpr (ptx::kHopper) {
    using C = Config<Encoding, TileTokens>;
    extern __shared__ __align__(128) std::byte shared[];
    ptx::griddep_launch_dependents();
    const Block block(p, shared);
    block.init_barriers();
    const int warp = warp_index();
    if (warp >= kConsumerWarps) {
      if constexpr (C::kMovesRegisters) ptx::setmaxnreg_dec<C::kProducerRegisters>();
      if (warp == kConsumerWarps && ptx::elect_one()) produce_weights(block);
      if (warp == kConsumerWarps + 1 && ptx::elect_one()) produce_activations(block);
    } else {
      if constexpr (C::kMovesRegisters) ptx::setmaxnreg_inc<C::kConsumerRegisters>();
      Consumer<Encoding, TileTokens> consumer(block, warp);
      ptx::griddep_wait();
      block.for_each_piece([&](const Piece& piece) { consumer.run(piece); });
    }
  }
}

}  // namespace wgmma_matmul

template <int TileTokens>
void launch_wgmma_matmul(const DeviceContext& ctx, const WgmmaParams& params) {
  const WgmmaPlan& plan = params.plan;
  visit_format(params.weights.parts[0].format, [&]<class F>(F) {
    using Encoding = typename F::Encoding;
    launch(ctx, wgmma_matmul::kernel<Encoding, TileTokens>,
           {dim3(plan.schedule.workers * plan.cluster),
            dim3(wgmma_matmul::Config<Encoding, TileTokens>::kThreads), plan.shared_bytes(),
            plan.cluster},
           params);
  });
}

}  // namespace qmill::cuda
