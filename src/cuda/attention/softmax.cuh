// Masking and online softmax on the accumulator fragments of mma and wgmma.
//
// A lane holds parts of two rows, 8 apart. Element i of its fragment lies in row `half_of(i)` of
// those, and in column `column_of(i) + 2 * (lane % 4)`.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/attention/elements.cuh"
#include "cuda/ptx/math.cuh"

namespace qmill::cuda::attention {

constexpr int half_of(int element) { return element / 2 % 2; }
constexpr int column_of(int element) { return element / 4 * 8 + element % 2; }

/// The part of `fragment` that holds `Cols` columns from `col` on.
template <int Cols, int N>
__device__ inline auto& columns(float (&fragment)[N], int col) {
  return reinterpret_cast<float(&)[Cols / 2]>(fragment[col / 2]);
}

/// In row `half`, hides all scores but those of the `count` columns from `first` on.
template <int N>
__device__ inline void mask(float (&scores)[N], int half, int first, int count) {
  const unsigned offset = 2 * (threadIdx.x % 4) - first;
  const unsigned limit = max(count, 0);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (half_of(i) == half && offset + column_of(i) >= limit) scores[i] = -INFINITY;
  }
}

/// The softmax of one row, whose scores come a tile at a time.
struct OnlineSoftmax {
  float max = -FLT_MAX;  ///< The largest exponent so far. Finite, so a hidden tile yields no NaN.
  float lane_sum = 0;    ///< This lane's share of the weights so far.

  /// Turns the scores of row `half` into weights relative to the new maximum, and returns the
  /// factor by which earlier weights shrink.
  template <int N>
  __device__ float update(float (&scores)[N], int half, float log2_scale) {
    float largest = scores[2 * half];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (half_of(i) == half) largest = fmaxf(largest, scores[i]);
    }
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    const float previous = max;
    max = fmaxf(max, largest * log2_scale);
    const float shrink = ptx::ex2_approx(previous - max);
    lane_sum *= shrink;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (half_of(i) != half) continue;
      scores[i] = ptx::ex2_approx(fmaf(scores[i], log2_scale, -max));
      lane_sum += scores[i];
    }
    return shrink;
  }

  __device__ float sum() const {
    const float pair = lane_sum + __shfl_xor_sync(kAllLanes, lane_sum, 1);
    return pair + __shfl_xor_sync(kAllLanes, pair, 2);
  }
};

template <int N>
__device__ inline void scale_rows(float (&fragment)[N], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) fragment[i] *= factors[half_of(i)];
}

/// Rounds the 16 columns from `col` on into an A operand.
template <class T, int N>
__device__ inline void to_operand(uint32_t (&operand)[4], const float (&fragment)[N], int col) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    operand[i] = pack<T>(fragment[col / 2 + 2 * i], fragment[col / 2 + 2 * i + 1]);
  }
}

}  // namespace qmill::cuda::attention
