// Keeps the operands of the scan's products within the range of their type.
#pragma once

#include <cfloat>
#include <type_traits>

#include "cuda/tile/floats.cuh"
#include "cuda/tile/half2.cuh"
#include "cuda/tile/peak.cuh"

namespace qmill::cuda::delta {

/// bf16 has the range of fp32, and needs no scaling.
template <class T>
inline constexpr bool kScalesOperands = std::is_same_v<T, half>;

/// The delta rule is linear in a value channel's v and state together. So a warp may hold its
/// channels of the state, the updates and the output divided by a scale of its own, the *unit*,
/// which is a power of two.
template <class T>
class WarpRange {
 public:
  __device__ float unit() const { return unit_; }
  __device__ float gain() const { return gain_; }  ///< 1 / unit.

  /// Chooses the unit for a chunk, and converts `state` to it. `values` are the chunk's v, as
  /// given.
  template <int N, int Blocks>
  __device__ void fit(float (&state)[N], const uint32_t (&values)[Blocks][4]) {
    half2 largest_values = as_half2(0);
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      largest_values = __hmax2(largest_values, __habs2(as_half2(values[i / 4][i % 4])));
    }
    float largest_entry = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) largest_entry = fmaxf(largest_entry, fabsf(state[i]));
    const float2 v = __half22float2(largest_values);
    Peak peak;
    peak.add({largest_entry * unit_, v.x, v.y});
    peak.reduce_over_warp();

    gain_ = peak.gain() / kHeadroom;
    const float change = fminf(unit_ * gain_, FLT_MAX);  // It overflows only if the state is zero.
    unit_ = peak.scale() * kHeadroom;
#pragma unroll
    for (int i = 0; i < N; ++i) state[i] *= change;
  }

 private:
  /// An update is at most the norm of the state's 128 entries plus the sum of 65 values, which is
  /// under 77 times the peak. It is written to the state times less than 2.
  static constexpr float kHeadroom = 256;

  float unit_ = 1, gain_ = 1;
};

}  // namespace qmill::cuda::delta
