// A thread's neighbouring channels of one token, moved with one access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "args/recurrence.h"
#include "base/require.h"
#include "cuda/ptx/copy.cuh"

namespace qmill::cuda {

/// `N` values of type `T`. They stay packed in registers until they are used.
template <class T, int N>
struct Channels {
  using Element = T;
  static constexpr int kCount = N;
  static constexpr int kBytes = N * sizeof(T);
  using Bits =
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>;
  static_assert(sizeof(Bits) == kBytes);

  Bits bits{};

  /// An absent tensor gives zeros.
  __device__ static Channels load_optional(const void* data, int64_t offset) {
    return data ? load(data, offset) : Channels{};
  }

  __device__ static Channels load(const void* data, int64_t offset) {
    return {*reinterpret_cast<const Bits*>(static_cast<const T*>(data) + offset)};
  }

  __device__ float operator[](int i) const {
    uint32_t word;
    if constexpr (kBytes == 8) {
      word = i < N / 2 ? bits.x : bits.y;
    } else {
      word = bits;
    }
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return __uint_as_float(i % 2 ? word & 0xFFFF0000 : word << 16);
    } else {
      return __half2float(__ushort_as_half(i % 2 ? word >> 16 : word));
    }
  }

  __device__ static void store(const float (&values)[N], T* to) {
    if constexpr (N == 1) {
      *to = T(values[0]);
    } else if constexpr (std::is_same_v<T, float>) {
      *reinterpret_cast<float2*>(to) = {values[0], values[1]};
    } else {
      *reinterpret_cast<uint2*>(to) = {pair(values[0], values[1]), pair(values[2], values[3])};
    }
  }

 private:
  __device__ static uint32_t pair(float low, float high) {
    const auto word = [](auto raw) { return raw.x | uint32_t{raw.y} << 16; };
    if constexpr (std::is_same_v<T, __half>) {
      return word(__half2_raw(__floats2half2_rn(low, high)));
    } else {
      return word(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
    }
  }
};

/// A thread's channels of one tensor, in the tokens counted from a given one.
template <class C>
class Column {
 public:
  __device__ Column(const recurrence::Rows& rows, const recurrence::Sequence& sequence, int token,
                    int channel)
      : origin_(reinterpret_cast<char*>(static_cast<T*>(rows.data) + rows.offset(sequence, token) +
                                        channel)),
        stride_bytes_(rows.token_stride * int{sizeof(T)}) {}

  __device__ C load(int token) const { return C::load(at(token), 0); }
  __device__ void store(int token, const float (&values)[C::kCount]) const {
    C::store(values, at(token));
  }

 private:
  using T = typename C::Element;

  __device__ T* at(int token) const {
    return reinterpret_cast<T*>(origin_ + int64_t{token} * stride_bytes_);
  }

  char* origin_;
  int stride_bytes_;
};

/// Collects the addresses and counts that must be multiples of 8 bytes for accesses of that size.
class Alignment {
 public:
  explicit Alignment(DType dtype) : element_bytes_(size_of(dtype)) {}

  template <class... Parts>
  bool holds_for(const Parts&... parts) const {
    return (bytes(parts) | ...) % 8 == 0;
  }

 private:
  uint64_t bytes(int64_t elements) const { return elements * element_bytes_; }
  uint64_t bytes(const void* data) const { return reinterpret_cast<uintptr_t>(data); }
  uint64_t bytes(const recurrence::Rows& rows) const {
    return bytes(rows.data) | bytes(rows.sequence_stride) | bytes(rows.token_stride);
  }

  uint64_t element_bytes_;
};

/// Calls `visit(Channels<T, N>{})` for 8 bytes of `dtype` if `aligned`, else for one value.
template <class Visit>
void visit_channels(DType dtype, bool aligned, const Visit& visit) {
  const auto with = [&]<class T>(T*) {
    aligned ? visit(Channels<T, 8 / sizeof(T)>{}) : visit(Channels<T, 1>{});
  };
  if (dtype == DType::kF32) {
    with(static_cast<float*>(nullptr));
  } else if (dtype == DType::kF16) {
    with(static_cast<__half*>(nullptr));
  } else {
    with(static_cast<__nv_bfloat16*>(nullptr));
  }
}

/// A sequence's slot, or a negative number, as read before the previous kernel has ended. It may
/// not be final yet, so it serves only to prefetch.
__device__ inline int likely_slot(const recurrence::Batch& batch, int index) {
  const int slot = batch.slots ? __ldcg(batch.slots + index) : index;
  return slot < batch.slot_count ? slot : -1;
}

/// Prefetches a channel's taps into L2, and its state in sequence `index`.
template <class T>
__device__ void prefetch_channel(const recurrence::CausalConv& op, int index, int channel) {
  ptx::prefetch_l2(static_cast<const T*>(op.weight) + channel * op.weight_stride);
  const int slot = likely_slot(op.batch, index);
  for (int token = 0; slot >= 0 && token < op.width - 1; ++token)
    ptx::prefetch_l2(op.state + slot * op.slot_stride + token * op.state_token_stride + channel);
}

/// A grid with a block for each strip of channels in each of `places`, strips first.
inline unsigned grid_of(const char* op, int64_t places, int strips) {
  require(places * strips <= INT32_MAX, op, ": the batch is too large for one call");
  return static_cast<unsigned>(places * strips);
}

}  // namespace qmill::cuda
