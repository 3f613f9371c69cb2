#pragma once

#include "qmill/matmul.h"

namespace qmill::cuda {

/// SiLU and tanh-GELU are both x * sigmoid(x * (a + b x^2)), so one formula serves them.
class Gate {
 public:
  __device__ explicit Gate(Activation activation)
      : a_(activation == Activation::kSilu ? -1.0F : -kGeluSlope),
        b_(activation == Activation::kSilu ? 0.0F : -kGeluSlope * 0.044715F) {}

  __device__ float operator()(float gate, float up) const {
    return __fdividef(gate, 1 + __expf(gate * fmaf(b_ * gate, gate, a_))) * up;
  }

 private:
  static constexpr float kGeluSlope = 1.5957691216057308F;  // 2 sqrt(2 / pi).

  float a_;  // Negated, as the sigmoid's exponent takes them.
  float b_;
};

}  // namespace qmill::cuda
