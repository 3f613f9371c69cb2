// One warp's part of decoding: attention over tiles of keys and values in shared memory.
#pragma once

#include "cuda/attention/code_tile.cuh"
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
    multiply_keys([&](uint32_t(&b)[4], int key, int col) {
      keys.template load<cuda::Quarters::kAcrossFirst>(b, key, col);
    });
  }

  /// `query` is that of the lane's row, and `visible` has a bit for each key from `start` on.
  __device__ void weigh(const Scoring& scoring, const Query& query, int start, uint32_t visible,
                        bool first) {
    const float shrink = update_softmax(scoring, query, start, visible);
    if (!first) scale_output(shrink);
  }

  __device__ void accumulate(Tile& values) {
    multiply_values([&](uint32_t(&a)[4], int key, int row) {
      values.template load<cuda::Quarters::kAcrossFirst, true>(a, key, row);
    });
  }

  __device__ void store(Partial<Dim> (&results)[kDecodeHeads]) const {
    store(results, [](int row, int half) { return row + lane_row(half); });
  }

 protected:
  template <class Load>
  __device__ void multiply_keys(Load load) {
    float halves[2][Keys / 2] = {};
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
#pragma unroll
      for (int key = 0; key < Keys; key += 16) {
        uint32_t b[4];
        load(b, key, col);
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

  /// Turns the scores into weights, and returns what the earlier ones shrink by.
  __device__ float update_softmax(const Scoring& scoring, const Query& query, int start,
                                  uint32_t visible) {
    if (!scoring.plain) adjust<true>(scoring, query, start, scores_, 0);
    mask(scores_, 0, visible);
    return softmax_.update(scores_, 0, exponent_factor(scoring));
  }

  /// `factor` is for the head of the lane's row of scores.
  __device__ void scale_output(float factor) {
    if (__all_sync(kAllLanes, factor == 1)) return;
    const float factors[2] = {__shfl_sync(kAllLanes, factor, 4 * lane_column()),
                              __shfl_sync(kAllLanes, factor, 4 * (lane_column() + 1))};
#pragma unroll
    for (auto& block : out_) {
#pragma unroll
      for (int i = 0; i < 4; ++i) block[i] *= factors[i % 2];
    }
  }

  template <class Load>
  __device__ void multiply_values(Load load) {
#pragma unroll
    for (int key = 0; key < Keys; key += 16) {
      uint32_t weights[4];
      to_operand<T>(weights, scores_, key);
#pragma unroll
      for (int row = 0; row < Dim; row += 16) {
        uint32_t a[4];
        load(a, key, row);
        ptx::mma_m16n8k16<T>(out_[row / 16], a, weights[0], weights[2]);
      }
    }
  }

  /// `channel(row, half)` is the lane's in that half of the 16 rows from `row` on.
  template <class Channel>
  __device__ void store(Partial<Dim> (&results)[kDecodeHeads], Channel channel) const {
#pragma unroll
    for (int row = 0; row < Dim; row += 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        results[lane_column() + i % 2].out[channel(row, i / 2)] = out_[row / 16][i];
      }
    }
    const float sum = softmax_.sum();
    if (lane_column() == 0)
      reinterpret_cast<float2&>(results[lane_row(0)].max) = {softmax_.max, sum};
  }

  float scores_[Keys / 2];

 private:
  uint32_t queries_[Dim / 32][4];
  float out_[Dim / 16][4] = {};
  OnlineSoftmax softmax_;
};

/// The same over a quantized cache. The tensor cores take its bare codes, so the keys' scales go
/// into the scores and the values' into the weights.
template <int Keys, int Dim>
class QuantizedWarpAttention : WarpAttention<half, Keys, Dim> {
 public:
  using Tile = CodeTile<Keys, Dim>;

  /// The queries are in the order of `key_column`, and must be multiplied by `query_scales`.
  template <int Rows>
  __device__ QuantizedWarpAttention(const Problem& problem, cuda::SwizzledTile<Rows, Dim>& queries,
                                    const float* query_scales)
      : Base(queries),
        key_type_(problem.keys.encoding),
        value_type_(problem.values.encoding),
        query_scale_(query_scales[lane_row(0)] * operand_unit(key_type_)) {}

  __device__ void score(Tile& keys) {
    with_encoding(key_type_, [&]<KvType Type>() {
      this->multiply_keys(
          [&](uint32_t(&b)[4], int key, int col) { keys.template load_keys<Type>(b, key, col); });
    });
    for_each_scale(keys, [&](float& score, float scale) { score = score * query_scale_ * scale; });
  }

  __device__ void weigh(const Scoring& scoring, const Query& query, int start, uint32_t visible,
                        bool /*first*/) {
    unit_ *= this->update_softmax(scoring, query, start, visible);
  }

  __device__ void accumulate(Tile& values) {
    float largest = 0;
    for_each_scale(values, [&](float& weight, float scale) {
      if (weight != 0) weight *= scale;
      largest = fmaxf(largest, weight);
    });
    // The largest weight so far stays between 2^10 and 2^15 units, or else is next to nothing.
    const float wanted = fmaxf(max_over_row(largest) * 0x1p-10F, 0x1p-120F);
    const float previous = unit_;
    if (wanted > 32 * unit_) unit_ = wanted;
    const float gain = ptx::rcp_approx(unit_);
    this->scale_output(unit_ == previous ? 1 : previous * gain);
    for_row(this->scores_, 0, [&](float& weight, int) { weight *= gain; });
    with_encoding(value_type_, [&]<KvType Type>() {
      this->multiply_values([&](uint32_t(&a)[4], int key, int row) {
        values.template load_values<Type>(a, key, row);
      });
    });
  }

  __device__ void store(Partial<Dim> (&results)[kDecodeHeads]) {
    this->scale_output(unit_ * operand_unit(value_type_));
    Base::store(results, [&](int row, int half) {
      return value_channel(value_type_, row, lane_row(0), half);
    });
  }

 private:
  using Base = WarpAttention<half, Keys, Dim>;

  /// Calls `body(score, its key's scale)`.
  template <class Body>
  __device__ void for_each_scale(Tile& tile, Body body) {
    for_row(this->scores_, 0, [&](float& score, int column) {
      const float2 scales = tile.scales(column / 8 * 8);
      body(score, column % 2 == 0 ? scales.x : scales.y);
    });
  }

  KvType key_type_;
  KvType value_type_;
  float query_scale_;
  float unit_ = 0;  ///< Of the output, for the head of the lane's row of scores.
};

}  // namespace qmill::attn
