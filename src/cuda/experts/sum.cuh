// The weighted sum of each token's experts.
#pragma once

#include "args/experts.h"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/packed.cuh"

namespace qmill::cuda {

template <int Width, class T = float>
struct alignas(sizeof(T) * Width) Floats {
  T values[Width];
};

/// Computes `Width` neighbouring outputs of a token, from experts' outputs of the type `Stored`.
template <int Width, bool Biased, class Stored = float>
__device__ void sum_outputs(const ExpertSumArgs& p, int64_t token, int64_t col) {
  constexpr int kInFlight = Biased ? 4 : 8;  // Experts whose terms are read at once.
  const int64_t used = p.weights.shape[1];
  const int64_t cols = p.y.shape[1];
  float old[Width] = {};
  if constexpr (Width == kOctet) {
    visit_float(p.y.dtype, [&]<class T>(T) {
      if (p.accumulate) Packed<T>::load(row_of<T>(p.y, token) + col, kOctet).widen(old);
    });
  } else {
    for (int i = 0; p.accumulate && i < Width; ++i) old[i] = load_float(p.y, token, col + i);
  }
  float sums[Width] = {};
#pragma unroll kInFlight
  for (int64_t u = 0; u < used; ++u) {
    const float weight = p.weight(token, u);
    const Stored* const from =
        static_cast<const Stored*>(p.outputs) + (token * used + u) * cols + col;
    const auto stored = *reinterpret_cast<const Floats<Width, Stored>*>(from);
    for (int i = 0; i < Width; ++i) {
      auto term = static_cast<float>(stored.values[i]);
      if constexpr (Biased) term += expert_bias(p.bias, p.id_of(token, u), col + i);
      sums[i] += weight * term;
    }
  }
  visit_float(p.y.dtype, [&]<class T>(T) {
    T* const y = row_of<T>(p.y, token) + col;
    if constexpr (Width == kOctet) {
      Packed<T>::of([&](int i) { return T(old[i] + sums[i]); }).store(y, kOctet);
    } else {
      for (int i = 0; i < Width; ++i) y[i] = T(old[i] + sums[i]);
    }
  });
}

}  // namespace qmill::cuda
