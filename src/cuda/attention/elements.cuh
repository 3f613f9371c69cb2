// Conversions between fp32 and the types that attention stores, and the choice of a kernel by them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <type_traits>

#include "cuda/attention/params.h"

namespace qmill::cuda::attention {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

/// Two values rounded to T, the first in the low half.
template <class T>
__device__ inline uint32_t pack(float first, float second) {
  if constexpr (std::is_same_v<T, half>) {
    const half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

/// The value of an element whose bits are the low ones of `bits`.
__device__ inline float to_float(DType type, uint32_t bits) {
  if (type == DType::kF16) return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  return __uint_as_float(type == DType::kBF16 ? bits << 16 : bits);
}

__device__ inline void store(const Rows& rows, int64_t offset, float value) {
  if (rows.type == DType::kF32) {
    static_cast<float*>(rows.data)[offset] = value;
  } else {
    static_cast<uint16_t*>(rows.data)[offset] = static_cast<uint16_t>(
        rows.type == DType::kF16 ? pack<half>(value, 0) : pack<nv_bfloat16>(value, 0));
  }
}

/// Calls `body.operator()<T, Dim>()` with the cache's type and the plan's head size.
template <int MaxDim = kMaxHeadDim, class Body>
void with_type_and_dim(const Params& params, Body body) {
  if constexpr (MaxDim > 64) {
    if (params.plan.padded_dim < MaxDim) return with_type_and_dim<MaxDim / 2>(params, body);
  }
  if (params.cache.type == DType::kF16) {
    body.template operator()<half, MaxDim>();
  } else {
    body.template operator()<nv_bfloat16, MaxDim>();
  }
}

}  // namespace qmill::cuda::attention
