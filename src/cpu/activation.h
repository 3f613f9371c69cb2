#pragma once

#include <algorithm>
#include <cmath>

#include "qmill/matmul.h"

namespace qmill::cpu {

inline float sigmoid(float z) { return 1 / (1 + std::exp(-z)); }

inline float softplus(float z) { return std::max(z, 0.0F) + std::log1p(std::exp(-std::abs(z))); }

/// Both activations are z * sigmoid(f(z)), because (1 + tanh(u)) / 2 = sigmoid(2u). These are the
/// coefficients of GELU's f.
inline constexpr float kGeluLinear = 1.5957691216F, kGeluCubic = 0.044715F * kGeluLinear;

inline float activate(Activation activation, float z) {
  const float f = activation == Activation::kSilu ? z : z * (kGeluLinear + kGeluCubic * z * z);
  return z / (1 + std::exp(-f));
}

}  // namespace qmill::cpu
