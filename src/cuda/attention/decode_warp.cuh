// One warp's part of decoding: attention over tiles of keys and values in shared memory.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace qmill::attn {

/// One head's attention over some of the keys.
template <int Dim>
struct alignas(16) Partial {
  float out[Dim];  ///< Not divided by `sum`.
  float max;
  float sum;
};

/// A warp's attention over its tiles. The scores have a row for each of 8 heads. Their fragments
/// are then the B operand of out^T += V^T P^T, whose 8 columns waste less than 16 rows would.
template <class T, int Keys, int Dim>
class WarpAttention {
 public:
  using Tile = cuda::SwizzledTile<Keys, Dim>;

  /// The lower 8 rows of an A operand hold the same heads as the upper ones, 16 channels further
  /// on. Each operand thus serves two products, of which one half of the result counts.
  template <int Rows>
  __device__ explicit WarpAttention(cuda::SwizzledTile<Rows, Dim>& queries) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int col = 0; col < Dim; col += 32) {
      ptx::ldmatrix_x4(queries_[col / 32],
                       &queries.chunk(lane % 8, col / 8 + lane / 8 % 2 * 2 + lane / 16));
    }
  }

  __device__ void score(Tile& keys) {
    float halves[2][Keys / 2] = {};
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
#pragma unroll
      for (int key = 0; key < Keys; key += 16) {
        uint32_t b[4];
        keys.template load<cuda::Quarters::kAcrossFirst>(b, key, col);
        float(&sums)[Keys / 2] = halves[col / 16 % 2];
        ptx::mma_m16n8k16<T>(columns<8>(sums, key), queries_[col / 32], b[0], b[1]);
        ptx::mma_m16n8k16<T>(columns<8>(sums, key + 8), queries_[col / 32], b[2], b[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      scores_[i] = half_of(i) == 0 ? halves[0][i] + halves[1][i + 2] : 0;
    }
  }

  /// `query` is that of the lane's row, and `visible` has a bit for each key from `start` on.
  __device__ void weigh(const Scoring& scoring, const Query& query, int start, uint32_t visible,
                        bool first) {
    if (!scoring.plain) adjust<true>(scoring, query, start, scores_, 0);
    mask(scores_, 0, visible);
    const float shrink = softmax_.update(scores_, 0, exponent_factor(scoring));
    if (first || __all_sync(kAllLanes, shrink == 1)) return;
    const float factors[2] = {__shfl_sync(kAllLanes, shrink, 4 * lane_column()),
                              __shfl_sync(kAllLanes, shrink, 4 * (lane_column() + 1))};
#pragma unroll
    for (auto& block : out_) {
#pragma unroll
      for (int i = 0; i < 4; ++i) block[i] *= factors[i % 2];
    }
  }

  __device__ void accumulate(Tile& values) {
#pragma unroll
    for (int key = 0; key < Keys; key += 16) {
      uint32_t weights[4];
      to_operand<T>(weights, scores_, key);
#pragma unroll
      for (int col = 0; col < Dim; col += 16) {
        uint32_t a[4];
        values.template load<cuda::Quarters::kAcrossFirst, true>(a, key, col);
        ptx::mma_m16n8k16<T>(out_[col / 16], a, weights[0], weights[2]);
      }
    }
  }

  __device__ void store(Partial<Dim> (&results)[kDecodeHeads]) const {
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        results[lane_column() + i % 2].out[col + lane_row(i / 2)] = out_[col / 16][i];
      }
    }
    const float sum = softmax_.sum();
    if (lane_column() == 0)
      reinterpret_cast<float2&>(results[lane_row(0)].max) = {softmax_.max, sum};
  }

 private:
  uint32_t queries_[Dim / 32][4];
  float scores_[Keys / 2];
  float out_[Dim / 16][4] = {};
  OnlineSoftmax softmax_;
};

}  // namespace qmill::attn
