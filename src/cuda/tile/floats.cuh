// The three float types of activations, chosen at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/tile/half2.cuh"
#include "qmill/tensor.h"

namespace qmill::cuda {

/// Calls `f(T{})` for the type T that `dtype` names: float, half or nv_bfloat16.
template <class Visitor>
__device__ __forceinline__ void visit_float(DType dtype, Visitor&& f) {
  if (dtype == DType::kF32) {
    f(float{});
  } else if (dtype == DType::kF16) {
    f(half{});
  } else {
    f(nv_bfloat16{});
  }
}

__device__ inline nv_bfloat162 as_bf16x2(uint32_t word) {
  return *reinterpret_cast<nv_bfloat162*>(&word);
}

/// The two 16-bit values in `word`.
template <class T>
__device__ inline float2 widen_pair(uint32_t word) {
  if constexpr (std::is_same_v<T, half>) {
    return __half22float2(as_half2(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
  }
}

/// Two values rounded to T, the first in the low half.
template <class T>
__device__ inline uint32_t narrow_pair(float2 pair) {
  if constexpr (std::is_same_v<T, half>) {
    return as_word(__float22half2_rn(pair));
  } else {
    const nv_bfloat162 rounded = __float22bfloat162_rn(pair);
    return *reinterpret_cast<const uint32_t*>(&rounded);
  }
}

/// Two bf16 values times `gain`, a power of two, as fp16.
__device__ inline uint32_t scaled_to_fp16(uint32_t pair, nv_bfloat162 gain) {
  const nv_bfloat162 scaled = __hmul2(as_bf16x2(pair), gain);
  return narrow_pair<half>(widen_pair<nv_bfloat16>(reinterpret_cast<const uint32_t&>(scaled)));
}

}  // namespace qmill::cuda
