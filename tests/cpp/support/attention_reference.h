// Attention in double precision, written from its definition.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <span>
#include <utility>
#include <vector>

namespace qmill::test {

using Head = std::vector<double>;

inline double largest_magnitude(std::span<const double> values) {
  const auto [low, high] = std::ranges::minmax(values);
  return std::max(-low, high);
}

inline Head normed(Head head, std::span<const double> weight, double eps) {
  double squares = 0;
  for (const double x : head) squares += x * x;
  for (size_t i = 0; i < weight.size(); ++i) {
    head[i] *= weight[i] / std::sqrt(squares / static_cast<double>(head.size()) + eps);
  }
  return head;
}

/// The channel that is `side` 0 or 1 of RoPE's pair `m`.
inline int channel_of(int m, int side, int width, bool adjacent_pairs) {
  return adjacent_pairs ? 2 * m + side : m + side * width / 2;
}

/// Multiplies pair m, as a complex number, by `turns[m]`.
inline Head turned(Head head, std::span<const std::complex<double>> turns, bool adjacent_pairs) {
  const int width = 2 * static_cast<int>(turns.size());
  for (int m = 0; m < width / 2; ++m) {
    double& x = head[channel_of(m, 0, width, adjacent_pairs)];
    double& y = head[channel_of(m, 1, width, adjacent_pairs)];
    const std::complex product = std::complex(x, y) * turns[m];
    x = product.real();
    y = product.imag();
  }
  return head;
}

inline Head rotated(Head head, double position, int width, double base, bool adjacent_pairs) {
  std::vector<std::complex<double>> turns(width / 2);
  for (int m = 0; m < width / 2; ++m)
    turns[m] = std::polar(1.0, position * std::pow(base, -2.0 * m / width));
  return turned(std::move(head), turns, adjacent_pairs);
}

/// `Rope::hadamard`, as a product with Sylvester's matrix.
inline Head mixed(const Head& head, int width, bool adjacent_pairs) {
  const int run = width & -width;  // In channels.
  const auto at = [&](int i) { return channel_of(i / 2, i % 2, width, adjacent_pairs); };
  Head result = head;
  for (int i = 0; i < width; ++i) {
    double sum = 0;
    for (int j = 0; j < run; ++j) {
      const double term = head[at(i / run * run + j)];
      sum += std::popcount<unsigned>(i & j) % 2 == 0 ? term : -term;
    }
    result[at(i)] = sum / std::sqrt(run);
  }
  return result;
}

/// One query's result, and how far it moves if each query channel and each weight is off by a
/// relative error of 1.
struct AttentionResult {
  Head out;
  Head worst_case;     ///< For each channel, with all errors aligned.
  double typical = 0;  ///< The Euclidean norm, with independent errors.
  double log_sum_exp = -INFINITY;
  double worst_log_sum_exp = 0;
};

/// `key(j)` and `value(j)` point to the channels of position j, and `score(j, scaled product)`
/// gives its score. `sink` is that of one more key, without a value.
template <class Key, class Value, class Score>
AttentionResult attend(const Head& query, int keys, double scale, size_t value_dim, Key key,
                       Value value, Score score, double sink) {
  std::vector<double> scores(keys), worst(keys, 1), variance(keys, 1);
  double max = sink;
  for (int j = 0; j < keys; ++j) {
    if ((scores[j] = score(j, 0)) == -INFINITY) continue;
    const auto* k = key(j);
    double product = 0;
    for (size_t i = 0; i < query.size(); ++i) {
      const double term = scale * query[i] * k[i];
      product += term;
      worst[j] += 2 * std::abs(term);  // A score moves its own weight and the sum of all.
      variance[j] += term * term;
    }
    const double bias_error = std::abs(scores[j]) / 8;  // A bias sees two roundings to fp32.
    worst[j] += 2 * bias_error;
    variance[j] += bias_error * bias_error;
    scores[j] = score(j, product);
    max = std::max(max, scores[j]);
  }
  AttentionResult result{Head(value_dim), Head(value_dim)};
  if (max == -INFINITY) return result;
  double sum = std::exp(sink - max);
  for (const double z : scores) sum += std::exp(z - max);
  result.log_sum_exp = max + std::log(sum);

  for (int j = 0; j < keys; ++j) {
    if (scores[j] == -INFINITY) continue;
    const double weight = std::exp(scores[j] - result.log_sum_exp);
    const auto* v = value(j);
    result.worst_log_sum_exp += worst[j] * weight;
    for (size_t i = 0; i < value_dim; ++i) {
      const double term = weight * v[i];
      result.out[i] += term;
      result.worst_case[i] += worst[j] * std::abs(term);
      result.typical += variance[j] * term * term;
    }
  }
  result.typical = std::sqrt(result.typical);
  return result;
}

}  // namespace qmill::test
