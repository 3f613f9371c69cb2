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

/// A warp's attention over its tiles, for 8 or 16 rows of the tile `Queries`. The scores' fragments
/// are the B operand of out^T += V^T P^T, so that each half of 8 rows takes its own products and
/// none is wasted.
template <class T, class Queries, int Rows, int Keys, int Dim>
class WarpAttention {
 public:
  using Tile = cuda::SwizzledTile<Keys, Dim>;

  static constexpr int kHalves = Rows / 8;

  __device__ WarpAttention(Queries& queries, int first_row)
      : all_queries_(queries), first_row_(first_row) {
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int col = 0; col < Dim; col += 32) load_eight_rows(queries_[col / 32], col);
    }
  }

  __device__ void score(Tile& keys) {
    multiply_keys([&](uint32_t(&b)[4], int key, int col) {
      keys.template load<cuda::Quarters::kAcrossFirst>(b, key, col);
    });
  }

  /// Turns the scores into softmax weights. `query(half)` is the query of the lane's row, and
  /// `visible` has a bit for each key from `start` on.
  template <class QueryOf>
  __device__ void weigh(const Scoring& scoring, QueryOf query, int start,
                        const uint32_t (&visible)[kHalves], bool first) {
    float shrink[kHalves];
    update_softmax(scoring, query, start, visible, shrink);
    if (!first) scale_output(shrink);
  }

  __device__ void accumulate(Tile& values) {
    multiply_values([&](uint32_t(&a)[4], int key, int row) {
      values.template load<cuda::Quarters::kAcrossFirst, true>(a, key, row);
    });
  }

  __device__ void store(Partial<Dim> (&results)[Rows]) const {
    store(results, [](int row, int half) { return row + lane_row(half); });
  }

 protected:
  template <class Body>
  __device__ static void for_halves(Body body) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) body(half);
  }

  template <class Load>
  __device__ void multiply_keys(Load load) {
    constexpr int kChains = 2 / kHalves;
    float chains[kChains][Keys / 2] = {};
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      uint32_t(&a)[4] = queries_[kHoldsQueries ? col / 32 : 0];
      if constexpr (kHalves == 2) {
        all_queries_.template load<cuda::Quarters::kDownFirst>(a, first_row_, col);
      } else if (!kHoldsQueries && col % 32 == 0) {
        load_eight_rows(a, col);
      }
#pragma unroll
      for (int key = 0; key < Keys; key += 16) {
        uint32_t b[4];
        load(b, key, col);
        float(&sums)[Keys / 2] = chains[col / 16 % kChains];
        ptx::mma_m16n8k16<T>(columns<8>(sums, key), a, b[0], b[1]);
        ptx::mma_m16n8k16<T>(columns<8>(sums, key + 8), a, b[2], b[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      if constexpr (kHalves == 1) {
        scores_[i] = half_of(i) == 0 ? chains[0][i] + chains[1][i + 2] : 0;
      } else {
        scores_[i] = chains[0][i];
      }
    }
  }

  /// Turns the scores into weights. `shrink` gets the factor by which earlier weights must be
  /// scaled.
  template <class QueryOf>
  __device__ void update_softmax(const Scoring& scoring, QueryOf query, int start,
                                 const uint32_t (&visible)[kHalves], float (&shrink)[kHalves]) {
    if (!scoring.plain)
      for_halves([&](int half) { adjust<true>(scoring, query(half), start, scores_, half); });
    for_halves([&](int half) {
      mask(scores_, half, visible[half]);
      shrink[half] = softmax_[half].update(scores_, half, exponent_factor(scoring));
    });
  }

  /// Multiplies each row of the output by its factor. A lane gives the factors of its rows of
  /// scores. The output is transposed, so it needs those of other lanes.
  __device__ void scale_output(const float (&factors)[kHalves]) {
    if (__all_sync(kAllLanes, factors[0] == 1 && factors[kHalves - 1] == 1)) return;
    for_halves([&](int half) {
      const float pair[2] = {__shfl_sync(kAllLanes, factors[half], 4 * lane_column()),
                             __shfl_sync(kAllLanes, factors[half], 4 * (lane_column() + 1))};
#pragma unroll
      for (auto& block : out_[half]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) block[i] *= pair[i % 2];
      }
    });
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
        for_halves([&](int half) {
          ptx::mma_m16n8k16<T>(out_[half][row / 16], a, weights[half], weights[2 + half]);
        });
      }
    }
  }

  /// `channel(row, half)` is the channel that the lane holds in the upper or lower half of the 16
  /// rows of out^T from `row` on.
  template <class Channel>
  __device__ void store(Partial<Dim> (&results)[Rows], Channel channel) const {
    for_halves([&](int half) {
#pragma unroll
      for (int row = 0; row < Dim; row += 16) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          results[8 * half + lane_column() + i % 2].out[channel(row, i / 2)] =
              out_[half][row / 16][i];
        }
      }
      const float sum = softmax_[half].sum();
      if (lane_column() == 0)
        reinterpret_cast<float2&>(results[lane_row(half)].max) = {softmax_[half].max, sum};
    });
  }

  float scores_[Keys / 2];

 private:
  /// More rows or channels leave no registers for the queries, which are then read for each tile.
  static constexpr bool kHoldsQueries = kHalves == 1 && Dim <= 256;

  /// Eight rows fill half of an A operand. So its lower half holds the same rows, 16 channels
  /// further on. One operand then serves two products, and each uses one half of its result.
  __device__ void load_eight_rows(uint32_t (&a)[4], int col) const {
    const unsigned lane = threadIdx.x % 32;
    ptx::ldmatrix_x4(a, &all_queries_.chunk(lane % 8, col / 8 + lane / 8 % 2 * 2 + lane / 16));
  }

  Queries& all_queries_;
  int first_row_;
  uint32_t queries_[kHoldsQueries ? Dim / 32 : 1][4];
  float out_[kHalves][Dim / 16][4] = {};
  OnlineSoftmax softmax_[kHalves];
};

/// `WarpAttention` over a quantized cache. The tensor cores take the unscaled codes, so the keys'
/// scales are applied to the scores, and the values' scales to the softmax weights.
template <class Queries, int Rows, int Keys, int Dim>
class QuantizedWarpAttention : WarpAttention<half, Queries, Rows, Keys, Dim> {
  using Base = WarpAttention<half, Queries, Rows, Keys, Dim>;

 public:
  using Base::kHalves;
  using Tile = CodeTile<Keys, Dim>;

  /// The queries are in the order of `key_column`, and must be multiplied by `query_scales`.
  __device__ QuantizedWarpAttention(const Problem& problem, Queries& queries, int first_row,
                                    const float* query_scales)
      : Base(queries, first_row),
        key_type_(problem.keys.encoding),
        value_type_(problem.values.encoding) {
    Base::for_halves([&](int half) {
      query_scales_[half] = query_scales[first_row + lane_row(half)] * operand_unit(key_type_);
    });
  }

  __device__ void score(Tile& keys) {
    with_encoding(key_type_, [&]<KvType Type>() {
      this->multiply_keys(
          [&](uint32_t(&b)[4], int key, int col) { keys.template load_keys<Type>(b, key, col); });
    });
    Base::for_halves([&](int half) {
      for_each_scale(keys, half, [&](float& score, float scale) {
        score = score * query_scales_[half] * scale;
      });
    });
  }

  template <class QueryOf>
  __device__ void weigh(const Scoring& scoring, QueryOf query, int start,
                        const uint32_t (&visible)[kHalves], bool /*first*/) {
    float shrink[kHalves];
    this->update_softmax(scoring, query, start, visible, shrink);
    Base::for_halves([&](int half) { units_[half] *= shrink[half]; });
  }

  __device__ void accumulate(Tile& values) {
    float factors[kHalves];
    Base::for_halves([&](int half) { factors[half] = scale_weights(values, half); });
    this->scale_output(factors);
    with_encoding(value_type_, [&]<KvType Type>() {
      this->multiply_values([&](uint32_t(&a)[4], int key, int row) {
        values.template load_values<Type>(a, key, row);
      });
    });
  }

  __device__ void store(Partial<Dim> (&results)[Rows]) {
    for (float& unit : units_) unit *= operand_unit(value_type_);
    this->scale_output(units_);
    Base::store(results, [&](int row, int half) {
      return value_channel(value_type_, row, lane_row(0), half);
    });
  }

 private:
  /// Calls `body(score, its key's scale)`.
  template <class Body>
  __device__ void for_each_scale(Tile& tile, int half, Body body) {
    for_row(this->scores_, half, [&](float& score, int column) {
      const float2 scales = tile.scales(column / 8 * 8);
      body(score, column % 2 == 0 ? scales.x : scales.y);
    });
  }

  /// Multiplies the weights by their values' scales, and brings them into the range of fp16.
  /// Returns what the output must be multiplied by to match.
  __device__ float scale_weights(Tile& values, int half) {
    float largest = 0;
    for_each_scale(values, half, [&](float& weight, float scale) {
      if (weight != 0) weight *= scale;
      largest = fmaxf(largest, weight);
    });
    // The unit keeps the largest weight so far between 2^10 and 2^15, unless all weights are
    // negligible.
    const float wanted = fmaxf(max_over_row(largest) * 0x1p-10F, 0x1p-120F);
    float& unit = units_[half];
    const float previous = unit;
    if (wanted > 32 * unit) unit = wanted;
    const float gain = ptx::rcp_approx(unit);
    for_row(this->scores_, half, [&](float& weight, int) { weight *= gain; });
    return unit == previous ? 1 : previous * gain;
  }

  KvType key_type_;
  KvType value_type_;
  // The next two members have an entry for each of the lane's rows of scores.
  float query_scales_[kHalves];
  float units_[kHalves] = {};  ///< What the accumulated output must still be multiplied by.
};

}  // namespace qmill::attn
