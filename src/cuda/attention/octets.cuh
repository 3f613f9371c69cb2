// Moves eight neighbouring elements of any type between memory and fp32, in one piece where they
// are all there and aligned.
#pragma once

#include <cuda_fp8.h>

#include <algorithm>

#include "cuda/attention/elements.cuh"
#include "plan/attention/conversion.h"

namespace qmill::attn {

inline constexpr int kOctet = 8;
using Octet = float[kOctet];

template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Packed {
  T elements[kOctet];

  __device__ static bool fits(const void* address, int count) {
    return count >= kOctet && reinterpret_cast<uintptr_t>(address) % alignof(Packed) == 0;
  }

  /// Reads at most `count` elements. The others become zeros.
  __device__ static Packed load(const T* from, int count) {
    if (fits(from, count)) return *reinterpret_cast<const Packed*>(from);
    Packed packed;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) packed.elements[i] = i < count ? from[i] : T{};
    return packed;
  }

  __device__ void widen(Octet& values) const {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = static_cast<float>(elements[i]);
  }
};

/// Calls `body(T{})` with the C++ type of `type`.
template <class Body>
__device__ inline void with_element(Element type, Body body) {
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
__device__ inline void store_octet(std::byte* to, Element type, int count, const Octet& values) {
  with_element(type, [&]<class T>(T) {
    Packed<T> packed;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) packed.elements[i] = narrow<T>(values[i]);
    if (Packed<T>::fits(to, count)) {
      *reinterpret_cast<Packed<T>*>(to) = packed;
      return;
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) reinterpret_cast<T*>(to)[i] = packed.elements[i];
    }
  });
}

}  // namespace qmill::attn
