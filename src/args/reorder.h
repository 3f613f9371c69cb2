#pragma once

#include <cstdint>

#include "qmill/tensor.h"

namespace qmill {

/// Puts a product's inputs in the order of its weight's columns. A negative column gives a zero.
///
///     out[:, i] = x[:, columns[i]]
///     norm_out[i] = norm_weight[columns[i]] * norm_factor
struct ReorderArgs {
  TensorView x{};  ///< [tokens, any].
  const int32_t* columns = nullptr;
  TensorView out{};                    ///< [tokens, a multiple of 32], contiguous, of x's type.
  const float* norm_weight = nullptr;  ///< Optional.
  float norm_factor = 1;
  float* norm_out = nullptr;
};

}  // namespace qmill
