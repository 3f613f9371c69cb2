// The errors that the 8-bit wgmma kernel may add to a dot product of weights w and activations h.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <vector>

namespace qmill::test {

struct RoundingError {
  double bound = 0;
  double variance = 0;
};

inline double largest_magnitude(std::span<const double> values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

/// E4M3 has four significant bits, and a token's peak becomes at least 224. The tensor cores cut
/// each 32 products, and then their sum, to 13 bits after the point.
class Fp8Errors {
 public:
  /// With `scaled`, h is not the kernel's activations times a power of two.
  Fp8Errors(std::span<const double> h, bool scaled) : h_(h) {
    const double subnormal_step = largest_magnitude(h) / 224 * 0x1p-9;
    for (const double value : h) {
      int exponent = 0;
      const double digits = std::ldexp(std::frexp(value, &exponent), 4);
      const bool exact = !scaled && digits == std::round(digits) &&
                         (value == 0 || std::abs(value) >= 8 * subnormal_step);
      steps_.push_back(exact ? 0 : std::max(std::abs(value) / 8, subnormal_step));
    }
  }

  RoundingError with(std::span<const double> w) const {
    const double cut = (static_cast<double>(w.size()) / 32 + 32) * 0x1p-13;
    RoundingError error;
    for (size_t k = 0; k < w.size(); ++k) {
      error.bound += std::abs(w[k]) * (steps_[k] / 2 + cut * std::abs(h_[k]));
      error.variance += w[k] * w[k] * (steps_[k] * steps_[k] / 12 + std::pow(cut * h_[k], 2));
    }
    return error;
  }

 private:
  std::span<const double> h_;
  std::vector<double> steps_;
};

/// A row of either operand after an orthogonal Hadamard transform of each 64 columns.
struct Int8Row {
  explicit Int8Row(std::span<const double> row) {
    for (size_t column = 0; column < (row.size() + 63) / 64 * 64; ++column, ++count) {
      double value = 0;
      for (size_t k = column / 64 * 64; k < std::min(column / 64 * 64 + 64, row.size()); ++k)
        value += (std::popcount(k & column & 63) % 2 == 0 ? row[k] : -row[k]) / 8;
      step = std::max(step, std::abs(value) / 127);
      magnitudes += std::abs(value);
      squares += value * value;
    }
  }

  RoundingError with(const Int8Row& other) const {
    return {(step * other.magnitudes + other.step * magnitudes + count * step * other.step / 2) / 2,
            (step * step * other.squares + other.step * other.step * squares) / 12};
  }

  double count = 0, step = 0, magnitudes = 0, squares = 0;
};

}  // namespace qmill::test
