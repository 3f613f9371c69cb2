// What the RG-LRU computes for one token, apart from the recurrence itself.
#pragma once

#include <numbers>

#include "cuda/ptx/math.cuh"
#include "cuda/recurrence/channels.cuh"

namespace qmill::cuda {

/// The map h -> a * h + b. Any stretch of tokens acts on a channel's state as one of these.
struct alignas(8) Affine {
  float a = 1;
  float b = 0;

  __device__ float operator()(float h) const { return fmaf(a, h, b); }
  __device__ Affine then(Affine next) const { return {a * next.a, next(b)}; }
};

/// The inputs of one token, for a thread's channels.
template <class C>
struct Token {
  C x, gate_x, gate_a, y;
};

template <class C>
class Inputs {
 public:
  __device__ Inputs(const recurrence::RgLru& op, const recurrence::Sequence& sequence, int token,
                    int channel)
      : has_y_(op.y.data != nullptr),
        x_(op.x, sequence, token, channel),
        gate_x_(op.gate_x, sequence, token, op.gate_column(channel)),
        gate_a_(op.gate_a, sequence, token, op.gate_column(channel)),
        y_(op.y, sequence, token, channel) {}

  __device__ Token<C> load(int token) const {
    return {x_.load(token), gate_x_.load(token), gate_a_.load(token),
            has_y_ ? y_.load(token) : C{}};
  }

 private:
  bool has_y_;
  Column<C> x_, gate_x_, gate_a_, y_;
};

/// The learned parameters of a thread's channels, as they are stored.
template <class C>
struct StoredParameters {
  C decay, gate_x_bias, gate_a_bias, y_bias;

  __device__ static StoredParameters load(const recurrence::RgLru& op, int channel) {
    const int column = op.gate_column(channel);
    return {C::load(op.decay_param, channel), C::load_optional(op.gate_x_bias, column),
            C::load_optional(op.gate_a_bias, column), C::load_optional(op.y_bias, channel)};
  }
};

/// The learned parameters of one channel, converted for use.
class alignas(16) Parameters {
 public:
  Parameters() = default;

  template <class C>
  __device__ Parameters(const recurrence::RgLru& op, const StoredParameters<C>& stored, int i)
      : rate_(8 * kLog2E * softplus(stored.decay[i])),
        gate_x_bias_(-kLog2E * stored.gate_x_bias[i]),
        gate_a_bias_(-kLog2E * stored.gate_a_bias[i]),
        y_bias_(op.y.data ? stored.y_bias[i] : 1) {}  // An absent y loads as 0.

  /// The map that `token` applies to the state of channel `i`. If the token `starts` its sequence,
  /// the state before it is 0.
  template <class C>
  __device__ Affine step(const Token<C>& token, int i, bool starts) const {
    const float u = token.x[i] * logistic(fmaf(token.gate_x[i], -kLog2E, gate_x_bias_));
    const float loss =
        one_minus_ex2(rate_ * logistic(fmaf(token.gate_a[i], -kLog2E, gate_a_bias_)));
    const float a = 1 - loss;
    return {a, starts ? u : ptx::sqrt_approx(fmaf(loss, a, loss)) * u};
  }

  /// The factor between channel `i`'s state and its output.
  template <class C>
  __device__ float branch(const Token<C>& token, int i, bool gelu) const {
    constexpr float kScale =
        -2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi * std::numbers::log2e;
    const float z = token.y[i] + y_bias_;
    const float gelu_factor = logistic(z * fmaf(z * z, 0.044715F * kScale, kScale));
    return z * (gelu ? gelu_factor : 1);
  }

 private:
  static constexpr float kLog2E = std::numbers::log2e;

  /// Uses the series of ln(1 + e) = 2 atanh(e / (2 + e)), which keeps its precision for small e.
  __device__ static float softplus(float z) {
    const float e = ptx::ex2_approx(-kLog2E * fabsf(z));
    const float s = e * ptx::rcp_approx(2 + e);
    float series = 0;
#pragma unroll
    for (int power = 13; power > 0; power -= 2) series = fmaf(series, s * s, 2.0F / power);
    return fmaf(s, series, fmaxf(z, 0));
  }

  /// 1 / (1 + 2^z).
  __device__ static float logistic(float z) { return ptx::rcp_approx(1 + ptx::ex2_approx(z)); }

  /// 1 - 2^-z for z >= 0, by its series where the difference would cancel.
  __device__ static float one_minus_ex2(float z) {
    constexpr float k1 = std::numbers::ln2, k2 = -k1 * k1 / 2, k3 = -k2 * k1 / 3, k4 = -k3 * k1 / 4,
                    k5 = -k4 * k1 / 5;
    const float series = z * (k1 + z * (k2 + z * (k3 + z * (k4 + z * k5))));
    const float direct = 1 - ptx::ex2_approx(-z);
    return z < 0.25F ? series : direct;
  }

  // The first three are multiplied by log2(e), for `ex2`.
  float rate_, gate_x_bias_, gate_a_bias_, y_bias_;
};

}  // namespace qmill::cuda
