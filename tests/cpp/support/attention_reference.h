// Attention in double precision, written from its definition. Free of GoogleTest, for benchmarks.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace qmill::test {

using Head = std::vector<double>;

inline Head normed(Head head, std::span<const double> weight, double eps) {
  double squares = 0;
  for (const double x : head) squares += x * x;
  for (size_t i = 0; i < weight.size(); ++i) {
    head[i] *= weight[i] / std::sqrt(squares / static_cast<double>(head.size()) + eps);
  }
  return head;
}

inline Head rotated(Head head, double position, int width, double base, bool adjacent_pairs) {
  for (int m = 0; m < width / 2; ++m) {
    const double angle = position * std::pow(base, -2.0 * m / width);
    double& x = head[adjacent_pairs ? 2 * m : m];
    double& y = head[adjacent_pairs ? 2 * m + 1 : m + width / 2];
    const double old_x = x;
    x = old_x * std::cos(angle) - y * std::sin(angle);
    y = y * std::cos(angle) + old_x * std::sin(angle);
  }
  return head;
}

/// One query's result, and how far it moves if each query channel and each weight is off by a
/// relative error of 1.
struct AttentionResult {
  Head out;
  Head worst_case;  ///< For each channel, with all errors aligned.
  double typical;   ///< The Euclidean norm, with independent errors.
};

/// `key(j)` and `value(j)` point to the channels of position j.
template <class Key, class Value>
AttentionResult attend(const Head& query, int keys, double scale, Key key, Value value) {
  const size_t dim = query.size();
  std::vector<double> weights(keys), worst(keys, 1), variance(keys, 1);
  for (int j = 0; j < keys; ++j) {
    const auto* k = key(j);
    for (size_t i = 0; i < dim; ++i) {
      const double term = scale * query[i] * k[i];
      weights[j] += term;
      worst[j] += 2 * std::abs(term);  // A score moves its own weight and the sum of all.
      variance[j] += term * term;
    }
  }
  const double max = std::ranges::max(weights);
  double sum = 0;
  for (double& weight : weights) sum += weight = std::exp(weight - max);

  AttentionResult result{Head(dim), Head(dim), 0};
  for (int j = 0; j < keys; ++j) {
    const auto* v = value(j);
    for (size_t i = 0; i < dim; ++i) {
      const double term = weights[j] / sum * v[i];
      result.out[i] += term;
      result.worst_case[i] += worst[j] * std::abs(term);
      result.typical += variance[j] * term * term;
    }
  }
  result.typical = std::sqrt(result.typical);
  return result;
}

}  // namespace qmill::test
