// Conversions between fp32 and the types that attention stores, and the choice of a kernel by them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/attention/params.h"
#include "cuda/tile/floats.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::attn {

using cuda::kAllLanes;
using cuda::narrow_pair;

template <class T>
inline constexpr DType kTypeOf = std::is_same_v<T, half> ? DType::kF16 : DType::kBF16;

/// The division for `Problem::finish`. An IEEE division may call a subroutine, after which ptxas no
/// longer knows that the warp is converged.
struct FastDivide {
  __device__ float operator()(float dividend, float divisor) const {
    return __fdividef(dividend, divisor);
  }
};

/// Two values rounded to f16 or bf16, as `type` says.
__device__ inline uint32_t pack(DType type, float first, float second) {
  return type == DType::kF16 ? narrow_pair<half>({first, second})
                             : narrow_pair<nv_bfloat16>({first, second});
}

/// The value of an element whose bits are the low ones of `bits`.
__device__ inline float to_float(DType type, uint32_t bits) {
  if (type == DType::kF16) return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  return __uint_as_float(type == DType::kBF16 ? bits << 16 : bits);
}

__device__ inline void store(std::byte* row, DType type, int channel, float value) {
  if (type == DType::kF32) {
    reinterpret_cast<float*>(row)[channel] = value;
  } else {
    reinterpret_cast<uint16_t*>(row)[channel] = static_cast<uint16_t>(pack(type, value, 0));
  }
}

/// A block fills all heads of one token with zeros.
__device__ inline void clear_row(const HeadRows& out, int row) {
  const int head_bytes = out.dim * size_of(out.type);
#pragma unroll 1
  for (int head = 0; head < out.heads; ++head) {
#pragma unroll 1
    for (int offset = threadIdx.x; offset < head_bytes; offset += blockDim.x)
      out.row(row, 0, head)[offset] = std::byte{0};
  }
}

/// Calls `body.operator()<Dim>()` with the least head size that kernels are built for and that
/// holds `dim`.
template <int MaxDim, class Body>
void with_dim(int dim, Body body) {
  if constexpr (MaxDim > 64) {
    if (dim <= MaxDim / 2) return with_dim<MaxDim / 2>(dim, body);
  }
  body.template operator()<MaxDim>();
}

/// Calls `body.operator()<T, Dim>()` with the plan's operand type and head size.
template <int MaxDim, class Body>
void with_type_and_dim(const Plan& plan, Body body) {
  with_dim<MaxDim>(plan.padded_dim, [&]<int Dim>() {
    if (plan.operand_type == DType::kF16) {
      body.template operator()<half, Dim>();
    } else {
      body.template operator()<nv_bfloat16, Dim>();
    }
  });
}

}  // namespace qmill::attn
