// How a wgmma block's results leave through shared memory, while its consumers go on multiplying.
//
// A warp has only 32 bytes of each token's results, and such small stores would stall the tensor
// cores. But 64 columns of a tile's 16-bit results are exactly the size of a stage of activations.
// So after a tile's last step, the activations' ring *lends* its next stages to the results: the
// consumers fill them, and one thread stores them by TMA and then frees them.
#pragma once

#include "cuda/matmul/wgmma_block.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace qmill::cuda::wgmma_matmul {

/// A consumer warp's place in the stages that are lent for a piece, if any are.
template <int TileTokens>
class StagedResults {
 public:
  /// Waits for those stages, and takes `ring` past them.
  __device__ StagedResults(const Block& block, const Piece& piece, int warp, RingPosition& ring)
      : p_(block.p), warp_(warp), stage_(reinterpret_cast<Stage*>(block.activations)) {
    const int stages = uniform(block.lent_stages(piece));
    const int own = first_column(warp) / tiled::kStepCols;
#pragma unroll 1
    for (int i = 0; i < stages; ++i, ring.advance(block.p.plan.activation_stages)) {
      ptx::mbarrier_wait(&block.control.activations.full[ring.stage], ring.parity);
      if (i == own) stage_ += ring.stage;
    }
  }

  __device__ bool present() const { return p_.result_stages > 0; }

  /// Writes a lane's results for the tokens from `first` on, which is a multiple of 8, to the
  /// stage.
  template <int N>
  __device__ __forceinline__ void put(int first, const PairResult (&results)[N]) const {
    const unsigned lane = threadIdx.x % kLanes;
    const unsigned column = first_column(warp_) % tiled::kStepCols + lane / 4 * (gated() ? 1 : 2);
    uint16_t* const places[] = {&stage_->template at<uint16_t>(2 * (lane % 4), column),
                                &stage_->template at<uint16_t>(2 * (lane % 4) + 1, column)};
    const auto put_each = [&](auto bits_of) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto bits = bits_of(results[i].sums);
        uint16_t* const place = places[i % 2] + (first + i / 2 * 8) * tiled::kStepCols;
        *reinterpret_cast<std::remove_const_t<decltype(bits)>*>(place) = bits;
      }
    };
    const auto put_as = [&]<class T>(T) {
      if (gated()) return put_each([](float2 sums) { return stored<T>(sums.x); });
      put_each([](float2 sums) { return stored<T>(sums); });
    };
    p_.out.dtype == DType::kF16 ? put_as(half{}) : put_as(nv_bfloat16{});
  }

 private:
  using Stage = SwizzledTile<TileTokens, tiled::kStepCols>;
  static_assert(WgmmaPlan::activation_steps(TileTokens) == 1);

  __device__ bool gated() const { return p_.out.gate != Activation::kNone; }

  __device__ unsigned first_column(int warp) const {
    return warp * (gated() ? kSlabRows / 2 : kSlabRows);
  }

  const WgmmaParams& p_;
  int warp_;
  Stage* stage_;
};

/// Every consumer thread calls this after each piece, if the launch stages its results.
__device__ inline void hand_over_results(const Block& block, const Piece& piece) {
  ptx::fence_proxy_async();
  ptx::mbarrier_arrive(&block.control.results[&piece - block.control.queue]);
}

__device__ inline void store_results(const Block& block) {
  const WgmmaParams& p = block.p;
  RingPosition queued;
  RingPosition ring;
  block.wait_for_input();
  block.for_each_piece([&](const Piece& piece) {
#pragma unroll 1
    for (int step = piece.begin * kTileSteps; step < piece.end * kTileSteps; ++step)
      ring.advance(p.plan.activation_stages);
    const int row =
        p.weights.parts[piece.part].first_row - p.weights.parts[0].first_row + piece.first_row;
    const int column = row * p.out.row_bytes / 2;
    ptx::mbarrier_wait(&block.control.results[queued.stage], queued.parity);
    queued.advance(WgmmaPlan::kMaxStages);
#pragma unroll 1
    for (int i = 0; i < block.lent_stages(piece); ++i, ring.advance(p.plan.activation_stages)) {
      ptx::cp_async_bulk_tensor_store(
          &p.results, column + i * tiled::kStepCols, piece.tokens.first,
          block.activations + ring.stage * p.plan.activation_stage_bytes());
      ptx::cp_async_bulk_wait_read();
      // Free the stage by arriving once for each consumer warp, in each block of the cluster.
#pragma unroll 1
      for (int arrival = 0; arrival < kConsumerWarps * p.plan.cluster; ++arrival) {
        ptx::mbarrier_arrive_cluster(&block.control.activations.empty[ring.stage],
                                     arrival / kConsumerWarps);
      }
    }
  });
}

}  // namespace qmill::cuda::wgmma_matmul
