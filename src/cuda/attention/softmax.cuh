// Scoring, masking and online softmax on the accumulator fragments of mma and wgmma.
//
// A lane holds parts of two rows, 8 apart. Element i of its fragment lies in row `half_of(i)` of
// those, and in column `column_of(i) + lane_column()`.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/attention/elements.cuh"
#include "cuda/ptx/math.cuh"

namespace qmill::attn {

constexpr int half_of(int element) { return element / 2 % 2; }
constexpr int column_of(int element) { return element / 4 * 8 + element % 2; }
__device__ inline int lane_column() { return 2 * (threadIdx.x % 4); }
__device__ inline int lane_row(int half) { return 8 * half + threadIdx.x % 32 / 4; }

/// The part of `fragment` that holds `Cols` columns from `col` on.
template <int Cols, int N>
__device__ inline auto& columns(float (&fragment)[N], int col) {
  return reinterpret_cast<float(&)[Cols / 2]>(fragment[col / 2]);
}

/// Calls `body(element, column_of(its index))` for each element of row `half`.
template <int N, class Body>
__device__ inline void for_row(float (&fragment)[N], int half, Body body) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (half_of(i) == half) body(fragment[i], column_of(i));
  }
}

/// The maximum over the four lanes that share a row.
__device__ inline float max_over_row(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

/// In row `half`, hides the scores of the columns whose bits are not set in `visible`.
template <int N, class Word>
__device__ inline void mask(float (&scores)[N], int half, Word visible) {
  visible >>= lane_column();
  for_row(scores, half, [&](float& score, int column) {
    if ((visible >> column & 1) == 0) score = -INFINITY;
  });
}

/// Hides the first `count` columns of both rows.
template <int N>
__device__ inline void hide_first_columns(float (&scores)[N], int count) {
  count -= lane_column();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (column_of(i) < count) scores[i] = -INFINITY;
  }
}

/// What turns a score into an exponent of 2 once `adjust` has run. Tables are added to finished
/// exponents, so that an entry such as -1e9 cancels exactly against its row's maximum.
__device__ inline float exponent_factor(const Scoring& scoring) {
  return scoring.table_count > 0 ? 1 : scoring.log2_scale;
}

template <int N>
__device__ inline void add_table(const ScoreTable& table, const Query& query, int first_key,
                                 float (&scores)[N], int half) {
  const int first = table.column(query, first_key);
  const auto add = [&]<class Word>(const Word* row, auto exponent) {
    for_row(scores, half, [&](float& score, int column) {
      score += exponent(row[table.clamped(first + column)]);
    });
  };
  const std::byte* row = table.row(query);
  if (table.type == DType::kF32) {
    add(reinterpret_cast<const float*>(row), [](float bias) { return bias_exponent(bias); });
  } else if (table.type == DType::kU8) {
    add(reinterpret_cast<const uint8_t*>(row), [](uint8_t keep) { return keep ? 0 : -INFINITY; });
  } else {
    add(reinterpret_cast<const uint16_t*>(row), [&](uint32_t bits) {
      return bias_exponent(table.type == DType::kF16 ? to_float(DType::kF16, bits)
                                                     : to_float(DType::kBF16, bits));
    });
  }
}

// The steps of a `Scoring` that is not plain, in the order that they apply. Each takes the dot
// products in row `half`, whose first column is that of `first_key`.

template <int N>
__device__ inline void cap(const Scoring& scoring, float (&scores)[N], int half) {
  for_row(scores, half,
          [&](float& score, int) { score = ptx::tanh_approx(score * scoring.cap_scale); });
}

__device__ inline float alibi_slope(const Scoring& scoring, int head) {
  return scoring.alibi_slopes[head] * __fdividef(kLog2E, scoring.log2_scale);
}

template <int N>
__device__ inline void add_alibi(float slope, const Query& query, int first_key, float (&scores)[N],
                                 int half) {
  const float base = slope * static_cast<float>(first_key + lane_column() - query.position);
  for_row(scores, half, [&](float& score, int column) { score += fmaf(slope, column, base); });
}

template <int N>
__device__ inline void add_tables(const Scoring& scoring, const Query& query, int first_key,
                                  float (&scores)[N], int half) {
  for_row(scores, half, [&](float& score, int) { score *= scoring.log2_scale; });
#pragma unroll 1
  for (int i = 0; i < scoring.table_count; ++i)
    add_table(scoring.tables[i], query, first_key + lane_column(), scores, half);
}

/// Applies the steps that `scoring` asks for. Without `Tables`, the code for tables is left out.
template <bool Tables, int N>
__device__ inline void adjust(const Scoring& scoring, const Query& query, int first_key,
                              float (&scores)[N], int half) {
  if (scoring.cap_scale > 0) cap(scoring, scores, half);
  if (scoring.alibi_slopes != nullptr)
    add_alibi(alibi_slope(scoring, query.head), query, first_key, scores, half);
  if (Tables && scoring.table_count > 0) add_tables(scoring, query, first_key, scores, half);
}

/// The softmax of one row, whose scores come a tile at a time.
struct OnlineSoftmax {
  /// `max` is raised only if an exponent exceeds it by more than this. Weights then stay below 2^8,
  /// and most tiles need no rescaling of the output.
  static constexpr float kSlack = 8;
  /// From this magnitude on, floats lie 8 or more apart. Such exponents are *coarse*: only their
  /// order matters to the softmax.
  static constexpr float kCoarse = 0x1p26F;

  float max = -FLT_MAX;  ///< Finite, so a hidden tile yields no NaN.
  float lane_sum = 0;    ///< This lane's share of the weights so far.

  /// Turns the scores of row `half` into the weights 2^(`factor` * score - `max`), and returns what
  /// the earlier weights shrink by.
  template <int N>
  __device__ float update(float (&scores)[N], int half, float factor) {
    float chains[2] = {-INFINITY, -INFINITY};
    for_row(scores, half, [&](float score, int column) {
      chains[column % 2] = fmaxf(chains[column % 2], score);
    });
    const float top_score = max_over_row(fmaxf(chains[0], chains[1]));
    const float largest = __fmul_ru(top_score, factor);
    const float previous = max;
    if (largest - max > kSlack) max = largest;
    // If `max` is coarse, its rounding error could take even the largest weight to 0. So `factor`
    // is rounded down to a power of two, which multiplies exactly.
    const bool coarse = largest >= max && fabsf(largest) >= kCoarse;
    if (coarse) factor = __uint_as_float(__float_as_uint(factor) & 0x7F800000);
    const float offset = coarse ? top_score * factor : max;
    const float shrink = ptx::ex2_approx(previous - max);
    lane_sum *= shrink;
    for_row(scores, half, [&](float& score, int) {
      score = ptx::ex2_approx(fmaf(score, factor, -offset));
      lane_sum += score;
    });
    return shrink;
  }

  __device__ float sum() const { return cuda::warp_sum<4>(lane_sum); }
};

template <int N>
__device__ inline void shrink_rows(float (&fragment)[N], const float (&factors)[2]) {
  if (__all_sync(kAllLanes, factors[0] == 1 && factors[1] == 1)) return;
#pragma unroll
  for (int i = 0; i < N; ++i) fragment[i] *= factors[half_of(i)];
}

/// Rounds the 16 columns from `col` on into an A operand.
template <class T, int N>
__device__ inline void to_operand(uint32_t (&operand)[4], const float (&fragment)[N], int col) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    operand[i] = narrow_pair<T>({fragment[col / 2 + 2 * i], fragment[col / 2 + 2 * i + 1]});
  }
}

}  // namespace qmill::attn
