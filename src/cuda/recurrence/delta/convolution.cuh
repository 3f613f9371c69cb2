// The convolution before the gated delta rule, as one thread of `step_tokens` computes it.
#pragma once

#include "cuda/recurrence/delta/inputs.cuh"
#include "cuda/tile/activation.cuh"

namespace qmill::cuda::delta {

/// The inputs of one channel before some token. Entry j lies j + 1 tokens back.
using Window = float[kMostFusedTaps - 1];

/// One channel of one sequence. A negative channel stands for one past a head's size, and gives 0.
template <class T>
class ChannelConvolution {
 public:
  /// Starts all the loads that the first tokens need.
  __device__ ChannelConvolution(const recurrence::CausalConv& op, const Sequence& sequence,
                                int channel)
      : op_(op), sequence_(sequence), channel_(channel) {
    if (channel < 0) return;
    const T* const taps = static_cast<const T*>(op.weight) + channel * op.weight_stride;
#pragma unroll
    for (int j = 0; j < kMostFusedTaps; ++j) {
      if (j < op.width) taps_[j] = taps[op.width - 1 - j];
      if (j + 1 < op.width && sequence.resumes) window_[j] = state(op, sequence, channel, j);
    }
#pragma unroll
    for (int t = 0; t < kAhead; ++t) next_[t] = load(t);
  }

  /// Returns the output of `token`, and with `stores` also writes it. Tokens come in order.
  __device__ T advance(int token, bool stores) {
    const auto input = static_cast<float>(next_[0]);
#pragma unroll
    for (int t = 1; t < kAhead; ++t) next_[t - 1] = next_[t];
    next_[kAhead - 1] = load(token + kAhead);
    const bool biased = op_.bias != nullptr && channel_ >= 0;
    auto sum = static_cast<float>(biased ? static_cast<const T*>(op_.bias)[channel_] : T{});
#pragma unroll
    for (int j = kMostFusedTaps - 1; j >= 0; --j) {
      const float value = j > 0 ? window_[j - 1] : input;
      if (j < op_.width) sum = fmaf(static_cast<float>(taps_[j]), value, sum);
      if (j < kMostFusedTaps - 1) window_[j] = value;
    }
    const T result(op_.silu ? Gate(Activation::kSilu)(sum, 1) : sum);
    if (stores && channel_ >= 0) row_of<T>(op_.out, sequence_, token)[channel_] = result;
    return result;
  }

  __device__ const Window& window() const { return window_; }

  __device__ static void store_state(const recurrence::CausalConv& op, const Sequence& sequence,
                                     int channel, const Window& window) {
#pragma unroll
    for (int j = 0; j < kMostFusedTaps - 1; ++j) {
      if (channel >= 0 && j + 1 < op.width) state(op, sequence, channel, j) = window[j];
    }
  }

 private:
  /// The inputs in flight. There are no registers for more.
  static constexpr int kAhead = sizeof(T) == 2 ? 3 : 1;

  __device__ static float& state(const recurrence::CausalConv& op, const Sequence& sequence,
                                 int channel, int entry) {
    return op.state[sequence.slot * op.slot_stride +
                    (op.width - 2 - entry) * op.state_token_stride + channel];
  }

  __device__ T load(int token) const {
    const bool exists = channel_ >= 0 && token < sequence_.length;
    return exists ? row_of<T>(op_.x, sequence_, token)[channel_] : T{};
  }

  const recurrence::CausalConv& op_;
  const Sequence& sequence_;
  int channel_;
  T taps_[kMostFusedTaps] = {};
  T next_[kAhead] = {};
  Window window_ = {};
};

}  // namespace qmill::cuda::delta
