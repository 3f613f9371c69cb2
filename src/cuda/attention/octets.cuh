// Moves eight neighbouring elements of any type between memory and fp32, in one piece where they
// are all there and aligned.
#pragma once

#include <cuda_fp8.h>

#include <algorithm>

#include "cuda/attention/elements.cuh"
#include "cuda/tile/packed.cuh"
#include "plan/attention/conversion.h"

namespace qmill::attn {

using cuda::kOctet;
using cuda::Octet;
using cuda::Packed;

/// Calls `body(T{})` with the C++ type of `type`.
template <class Body>
constexpr void with_element(Element type, Body body) {
  switch (type) {
    case Element::kF32:
      return body(float{});
    case Element::kF16:
      return body(half{});
    case Element::kBF16:
      return body(nv_bfloat16{});
    case Element::kInt8:
      return body(int8_t{});
    case Element::kFp8:
      return body(__nv_fp8_e4m3{});
  }
}

/// Rounds to nearest. INT8 and FP8 saturate.
template <class T>
__device__ inline T narrow(float value) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return std::clamp(__float2int_rn(value), -128, 127);
  } else {
    return static_cast<T>(value);
  }
}

__device__ inline void load_octet(Octet& values, const std::byte* from, Element type, int count) {
  with_element(type, [&]<class T>(T) {
    Packed<T>::load(reinterpret_cast<const T*>(from), count).widen(values);
  });
}

/// Writes at most `count` elements.
template <class T>
__device__ inline void store_octet(T* to, int count, const Octet& values) {
  Packed<T>::of([&](int i) { return narrow<T>(values[i]); }).store(to, count);
}

__device__ inline void store_octet(std::byte* to, Element type, int count, const Octet& values) {
  with_element(type, [&]<class T>(T) { store_octet(reinterpret_cast<T*>(to), count, values); });
}

}  // namespace qmill::attn
