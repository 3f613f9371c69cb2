// A norm that only models use.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "base/host_device.h"
#include "base/rows.h"
#include "qmill/tensor.h"

namespace qmill {

/// residual = (residual + norm(norm(first) + norm(second))) * scale, where each RMS norm has its
/// own weights. One pass over a row finds all three divisors.
struct AddNormedSumArgs {
  TensorView first{};  ///< f32 [tokens, cols], as are the next two.
  TensorView second{};
  TensorView residual{};      ///< It overlaps no input.
  TensorView first_weight{};  ///< f32 [cols], as are the next two.
  TensorView second_weight{};
  TensorView weight{};
  float eps = 1e-5F;  ///< Positive.
  float scale = 1;

  /// Over a row: a^2, b^2, u^2, u v and v^2, where a and b are the inputs, and u and v are those
  /// times their weights.
  static constexpr int kMoments = 5;
  using Moments = double[kMoments];

  /// What u and v are multiplied by in the outer norm's result, before its weights.
  struct Factors {
    float first, second;
  };

  /// All that one result depends on, besides the factors.
  struct Column {
    float first, second, residual, first_weight, second_weight, weight;
  };

  /// The same in fewer registers: the outer norm's weight is folded into the other two.
  struct Terms {
    float first, second, residual, first_weight, second_weight;
  };

  static constexpr Terms terms_of(const Column& column) {
    return {column.first, column.second, column.residual, column.first_weight * column.weight,
            column.second_weight * column.weight};
  }

  constexpr Column load(int64_t token, int64_t col) const {
    return {row_of<float>(first, token)[col],    row_of<float>(second, token)[col],
            row_of<float>(residual, token)[col], row_of<float>(first_weight)[col],
            row_of<float>(second_weight)[col],   row_of<float>(weight)[col]};
  }

  static constexpr void add_moments(Moments& sums, const Column& column) {
    const double a = column.first, b = column.second;
    const double u = a * column.first_weight, v = b * column.second_weight;
    sums[0] += a * a;
    sums[1] += b * b;
    sums[2] += u * u;
    sums[3] += u * v;
    sums[4] += v * v;
  }

  QMILL_HOST_DEVICE Factors factors(const Moments& sums) const {
    const auto factor = [&](double squares) {
      return 1 / std::sqrt(squares / first.shape[1] + eps);
    };
    const double f = factor(sums[0]), g = factor(sums[1]);
    const double outer =
        factor(std::max(f * f * sums[2] + 2 * f * g * sums[3] + g * g * sums[4], 0.0));
    return {static_cast<float>(f * outer), static_cast<float>(g * outer)};
  }

  constexpr void store(Factors factors, const Terms& terms, int64_t token, int64_t col) const {
    const float sum = terms.first * factors.first * terms.first_weight +
                      terms.second * factors.second * terms.second_weight;
    row_of<float>(residual, token)[col] = (terms.residual + sum) * scale;
  }
};

}  // namespace qmill
