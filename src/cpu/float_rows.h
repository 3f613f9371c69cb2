// Moves consecutive elements between fp32 and a tensor of f32, f16 or bf16. `offset` counts
// elements.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "qmill/tensor.h"

namespace qmill::cpu {

inline void load_floats(const TensorView& from, int64_t offset, std::span<float> to) {
  const auto widen = [&](const auto* elements) {
    for (size_t i = 0; i < to.size(); ++i) to[i] = elements[i].to_float();
  };
  if (from.dtype == DType::kF16) {
    widen(static_cast<const Half*>(from.data) + offset);
  } else if (from.dtype == DType::kBF16) {
    widen(static_cast<const BFloat16*>(from.data) + offset);
  } else {
    std::copy_n(static_cast<const float*>(from.data) + offset, to.size(), to.data());
  }
}

inline void store_floats(std::span<const float> from, const TensorView& to, int64_t offset) {
  const auto narrow = [&]<class T>(T* elements) {
    for (size_t i = 0; i < from.size(); ++i) elements[i] = T::from_float(from[i]);
  };
  if (to.dtype == DType::kF16) {
    narrow(static_cast<Half*>(to.data) + offset);
  } else if (to.dtype == DType::kBF16) {
    narrow(static_cast<BFloat16*>(to.data) + offset);
  } else {
    std::ranges::copy(from, static_cast<float*>(to.data) + offset);
  }
}

}  // namespace qmill::cpu
