// Eight neighbouring elements of any type, in registers.
#pragma once

#include <cstdint>
#include <cstring>

namespace qmill::cuda {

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

}  // namespace qmill::cuda
