#pragma once

#include "cuda/ptx/math.cuh"
#include "qmill/activation.h"

namespace qmill::cuda {

/// SiLU and tanh-GELU are both x * sigmoid(x * (a + b x^2)), so one formula serves them.
class Gate {
 public:
  __device__ explicit Gate(Activation activation)
      : a_(-kLog2E * (activation == Activation::kSilu ? 1 : kGeluSlope)),
        b_(activation == Activation::kSilu ? 0 : -kLog2E * kGeluSlope * 0.044715F) {}

  __device__ float operator()(float gate, float up) const {
    return gate * ptx::rcp_approx(1 + ptx::ex2_approx(gate * fmaf(b_ * gate, gate, a_))) * up;
  }

 private:
  static constexpr float kGeluSlope = 1.5957691216057308F;  // 2 sqrt(2 / pi).
  static constexpr float kLog2E = 1.4426950408889634F;

  float a_;  // The coefficients a and b, times -log2(e) for `ex2`.
  float b_;
};

}  // namespace qmill::cuda
