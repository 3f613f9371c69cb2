// How the kernels of the gated delta rule read their inputs.
#pragma once

#include "cuda/recurrence/delta/params.h"
#include "cuda/tile/floats.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace qmill::cuda::delta {

template <class T>
__device__ inline T* row_of(const recurrence::Rows& rows, const Sequence& sequence, int token) {
  return static_cast<T*>(rows.data) + rows.offset(sequence, token);
}

/// An entry of a parameter. It is converted where it is used, so that nothing else waits for the
/// load.
class Entry {
 public:
  Entry() = default;
  __device__ Entry(const recurrence::Parameter& from, int index)
      : dtype_(from.dtype),
        bits_(dtype_ == DType::kF32 ? static_cast<const uint32_t*>(from.data)[index]
                                    : static_cast<const uint16_t*>(from.data)[index]) {}

  __device__ float value() const {
    if (dtype_ == DType::kF16) return widen_pair<half>(bits_).x;
    return __uint_as_float(dtype_ == DType::kF32 ? bits_ : bits_ << 16);
  }

 private:
  DType dtype_ = DType::kF32;
  uint32_t bits_ = 0;
};

__device__ inline void prefetch_entry(const recurrence::Parameter& from, int index) {
  ptx::prefetch_l2(static_cast<const std::byte*>(from.data) +
                   index * (from.dtype == DType::kF32 ? 4 : 2));
}

/// The norm's weight for a channel. It is 0 past the head's size, or without a norm.
__device__ inline Entry norm_weight_of(const GatedDeltaRule& op, int channel) {
  return op.z.data != nullptr && channel < op.value_dim ? Entry(op.norm_weight, channel) : Entry();
}

/// The two gates of one value head.
class Gates {
 public:
  __device__ Gates(const GatedDeltaRule& op, int head)
      : a_log_(op.a_log, head), dt_bias_(op.dt_bias, head) {}

  __device__ float log_decay(float a) const {
    const float dt = a + dt_bias_.value();
    return -expf(a_log_.value()) * (fmaxf(dt, 0) + log1pf(expf(-fabsf(dt))));
  }
  __device__ static float beta(float b) { return __fdividef(1, 1 + expf(-b)); }

 private:
  Entry a_log_, dt_bias_;
};

__device__ inline float inverse_norm(float sum_of_squares) {
  return rsqrtf(sum_of_squares + GatedDeltaRule::kL2NormEps);
}

/// One head of a chunk's tokens, with zeros past the last token and channel.
using HeadTile = SwizzledTile<kChunkTokens, kHeadDim>;

/// Starts to copy `head` of the `tokens` tokens from `first` on, with all of a block's threads.
template <int Threads>
__device__ inline void copy_head(HeadTile& tile, const recurrence::Rows& rows,
                                 const Sequence& sequence, int first, int tokens, int head,
                                 int dim) {
  const uint16_t* source = row_of<uint16_t>(rows, sequence, first) + head * dim;
  tile.copy_async<Threads>(reinterpret_cast<const std::byte*>(source), rows.token_stride * 2,
                           tokens, dim, threadIdx.x);
}

}  // namespace qmill::cuda::delta
