// Moves eight neighbouring elements of any type between memory and fp32, in one piece where they
// are all there and aligned.
#pragma once

#include <cuda_fp8.h>

#include <algorithm>
#include <cstring>

#include "cuda/attention/elements.cuh"
#include "plan/attention/conversion.h"

namespace qmill::attn {

inline constexpr int kOctet = 8;
using Octet = float[kOctet];

/// An octet as it is stored. It stays in whole words until it is widened, so that nothing waits for
/// one load before the next is issued.
template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Packed {
  uint32_t words[kOctet * sizeof(T) / 4];

  __device__ static bool fits(const void* address, int count) {
    return count >= kOctet && reinterpret_cast<uintptr_t>(address) % alignof(Packed) == 0;
  }

  /// The octet whose elements are `element(i)`.
  template <class Element>
  __device__ static Packed of(Element element) {
    T elements[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) elements[i] = element(i);
    Packed packed;
    memcpy(packed.words, elements, sizeof(elements));
    return packed;
  }

  /// Reads at most `count` elements. The others become zeros.
  __device__ static Packed load(const T* from, int count) {
    if (fits(from, count)) return *reinterpret_cast<const Packed*>(from);
    return of([&](int i) { return i < count ? from[i] : T{}; });
  }

  /// Writes at most `count` elements.
  __device__ void store(T* to, int count) const {
    if (fits(to, count)) {
      *reinterpret_cast<Packed*>(to) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) to[i] = (*this)[i];
    }
  }

  __device__ T operator[](int i) const {
    const uint32_t bits = words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
    T element;
    memcpy(static_cast<void*>(&element), &bits, sizeof(T));
    return element;
  }

  __device__ void widen(Octet& values) const {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = static_cast<float>((*this)[i]);
  }
};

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
