// The weighted sum of each token's experts.
#pragma once

#include "args/experts.h"
#include "cuda/tile/elements.cuh"

namespace qmill::cuda {

template <int Width>
struct alignas(4 * Width) Floats {
  float values[Width];
};

/// Computes `Width` neighbouring outputs of a token.
template <int Width, bool Biased>
__device__ void sum_outputs(const ExpertSumArgs& p, int64_t token, int64_t col) {
  constexpr int kInFlight = Biased ? 4 : 8;  // Experts whose terms are read at once.
  const int64_t used = p.weights.shape[1];
  const int64_t cols = p.y.shape[1];
  float old[Width] = {};
  for (int i = 0; p.accumulate && i < Width; ++i) old[i] = load_float(p.y, token, col + i);
  float sums[Width] = {};
#pragma unroll kInFlight
  for (int64_t u = 0; u < used; ++u) {
    const float weight = p.weight(token, u);
    auto terms =
        *reinterpret_cast<const Floats<Width>*>(p.outputs + (token * used + u) * cols + col);
    for (int i = 0; Biased && i < Width; ++i)
      terms.values[i] += expert_bias(p.bias, p.id_of(token, u), col + i);
    for (int i = 0; i < Width; ++i) sums[i] += weight * terms.values[i];
  }
  visit_float(p.y.dtype, [&]<class T>(T) {
    for (int i = 0; i < Width; ++i) row_of<T>(p.y, token)[col + i] = T(old[i] + sums[i]);
  });
}

}  // namespace qmill::cuda
