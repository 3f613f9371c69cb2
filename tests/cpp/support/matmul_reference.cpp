// The float64 product, and the errors that each back end's arithmetic allows.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/require.h"
#include "formats/list.h"
#include "support/eight_bit_errors.h"
#include "support/matmul_problem.h"
#include "support/reference_decode.h"

namespace qmill::test {
namespace {

constexpr double kHalfRoundoff = 0x1p-11;
constexpr double kFloatRoundoff = 0x1p-24;
/// With fewer outputs, a token's norm can be small by chance.
constexpr int64_t kMinOutputsForNorm = 32;

struct Estimate {
  double value = 0;
  double bound = 0;  ///< Of the error, in the worst case.
  double noise = 0;  ///< The standard deviation of the error that 8-bit activations add.
};

std::vector<double> normalized(const MatmulProblem& problem, int64_t token) {
  const MatmulCase& c = problem.spec;
  const double* x = &problem.distinct_x[token * c.cols];
  std::vector<double> h(x, x + c.cols);
  if (!c.norm) return h;
  double squares = 0;
  for (const double value : h) squares += value * value;
  if (squares == 0) return h;
  const double rms = std::sqrt(squares / static_cast<double>(c.cols) + c.norm_eps);
  for (int64_t k = 0; k < c.cols; ++k) h[k] *= problem.norm_weight[k] / rms;
  return h;
}

/// For each activation, the step between the 8-bit codes of its run.
std::vector<double> steps_of(std::span<const double> h, size_t run) {
  std::vector<double> steps(h.size());
  for (size_t first = 0; first < h.size(); first += run)
    std::fill_n(&steps[first], run, largest_magnitude(h.subspan(first, run)) / 127);
  return steps;
}

DecodedWeights distinct_weights(const MatmulProblem& problem, size_t index) {
  const Format format = problem.spec.weights[index].format;
  DecodedWeights w = reference_decode(format, problem.distinct_blocks[index]);
  if (!needs_scales(format)) return w;
  const int64_t cols = problem.spec.cols, run = format == Format::kI8 ? cols : 128;
  for (int64_t i = 0; i < std::ssize(w.values); ++i) {
    const double scale =
        problem.distinct_scales[index][i / cols * ceil_div(cols, run) + i % cols / run];
    w.values[i] *= scale;
    w.magnitudes[i] *= scale;
  }
  return w;
}

/// The products [distinct token][distinct row] of one weight.
std::vector<std::vector<Estimate>> distinct_products(const MatmulProblem& problem, size_t index,
                                                     Arithmetic arithmetic) {
  const int64_t cols = problem.spec.cols;
  const Format format = problem.spec.weights[index].format;
  const DecodedWeights w = distinct_weights(problem, index);
  const bool eight_bit = arithmetic.int8 || (arithmetic.eight_bit && has_blocks(format));
  // A GPU rounds an activation, a weight's scale and the weight to fp16. All sums are fp32.
  const double roundoff =
      (arithmetic.fp16 ? 3 * kHalfRoundoff : 0) + static_cast<double>(cols + 8) * kFloatRoundoff;

  std::vector<Int8Row> int8_rows;
  for (size_t row = 0; arithmetic.requantized && row < w.values.size(); row += cols)
    int8_rows.emplace_back(std::span(w.values).subspan(row, cols));

  std::vector<std::vector<Estimate>> products(problem.distinct_x.size() / cols);
  for (size_t token = 0; token < products.size(); ++token) {
    const std::vector<double> h = normalized(problem, static_cast<int64_t>(token));
    const std::vector<double> steps =
        eight_bit ? steps_of(h, arithmetic.int8 ? cols : 32) : std::vector<double>(cols);
    const Fp8Errors fp8_token{std::span(h).first(arithmetic.fp8 ? cols : 0), problem.spec.norm};
    const Int8Row int8_token{std::span(h).first(arithmetic.requantized ? cols : 0)};
    for (size_t row = 0; row < w.values.size(); row += cols) {
      double sum = 0, magnitude = 0, half_steps = 0, variance = 0;
      for (int64_t k = 0; k < cols; ++k) {
        const double step = std::abs(w.values[row + k]) * steps[k];
        sum += w.values[row + k] * h[k];
        magnitude += w.magnitudes[row + k] * std::abs(h[k]);
        half_steps += step / 2;
        variance += step * step;
      }
      RoundingError error{half_steps, variance / 12};
      if (arithmetic.fp8) error = fp8_token.with(std::span(w.values).subspan(row, cols));
      if (arithmetic.requantized) error = int8_token.with(int8_rows[row / cols]);
      products[token].push_back(
          {sum, roundoff * magnitude + error.bound, std::sqrt(error.variance)});
    }
  }
  return products;
}

Estimate gated(Activation activation, const Estimate& gate, const Estimate& up) {
  constexpr double kMaxSlope = 1.13;  // Of either activation.
  const double z = gate.value;
  const double inner = std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z);
  const double a =
      activation == Activation::kSilu ? z / (1 + std::exp(-z)) : z * (1 + std::tanh(inner)) / 2;
  // The activation's exponential is good to a few units of fp32.
  const double a_bound = kMaxSlope * gate.bound + 8 * kFloatRoundoff * std::abs(z);
  return {a * up.value, a_bound * (std::abs(up.value) + up.bound) + std::abs(a) * up.bound,
          kMaxSlope * gate.noise * std::abs(up.value) + std::abs(a) * up.noise};
}

void add(Estimate& sum, double term) {
  sum.value += term;
  sum.bound += 2 * kFloatRoundoff * (std::abs(term) + std::abs(sum.value));
}

/// The outputs of each distinct token, before the residual.
std::vector<std::vector<Estimate>> distinct_outputs(const MatmulProblem& problem,
                                                    Arithmetic arithmetic) {
  const MatmulCase& c = problem.spec;
  std::vector<std::vector<Estimate>> outputs(problem.distinct_x.size() / c.cols);
  for (size_t index = 0; index < c.weights.size(); ++index) {
    const auto products = distinct_products(problem, index, arithmetic);
    for (size_t token = 0; token < outputs.size(); ++token) {
      for (const int64_t source : problem.row_sources[index]) {
        outputs[token].push_back(products[token][source]);
      }
    }
  }
  for (std::vector<Estimate>& z : outputs) {
    for (size_t row = 0; row < problem.bias.size(); ++row) add(z[row], problem.bias[row]);
    if (c.gate == Activation::kNone) continue;
    for (size_t i = 0; i < z.size() / 2; ++i) z[i] = gated(c.gate, z[2 * i], z[2 * i + 1]);
    z.resize(z.size() / 2);
  }
  return outputs;
}

/// Where the wrong elements lie, which tells which tile is at fault.
struct WrongElements {
  void add(int64_t token, int64_t output, double got, double wanted, double bound) {
    if (count++ == 0) {
      first = concat("y[", token, ", ", output, "] is ", got, ", not ", wanted, " +- ", bound);
      first_token = token;
    }
    last_token = token;
    low_output = std::min(low_output, output);
    high_output = std::max(high_output, output);
  }

  int64_t count = 0;
  std::string first;
  int64_t first_token = 0, last_token = 0, low_output = INT64_MAX, high_output = 0;
};

}  // namespace

testing::AssertionResult matches_reference(const MatmulProblem& problem, Arithmetic arithmetic,
                                           const std::vector<double>& y) {
  const MatmulCase& c = problem.spec;
  const int64_t width = c.outputs();
  const double y_roundoff = unit_roundoff(c.y_type);
  const double y_underflow = c.y_type == DType::kF16 ? 0x1p-25 : 0x1p-126;
  const auto outputs = distinct_outputs(problem, arithmetic);

  WrongElements wrong;
  std::string wrong_norm;
  for (int64_t token = 0; token < c.tokens; ++token) {
    double errors = 0, values = 0, noise = 0;  // Sums of squares.
    for (int64_t i = 0; i < width; ++i) {
      Estimate e = outputs[problem.token_sources[token]][i];
      if (c.accumulate) add(e, problem.residual[token * width + i]);
      const double got = y[token * width + i];
      const double error = std::abs(got - e.value);
      const double size = std::abs(e.value) + e.bound;
      const double bound = size == 0 ? 0 : e.bound + y_roundoff * size + y_underflow;
      if (!(error <= bound)) wrong.add(token, i, got, e.value, bound);
      errors += error * error;
      values += e.value * e.value;
      noise += e.noise * e.noise;
    }
    const double allowed = (4 * kHalfRoundoff + y_roundoff) * std::sqrt(values) +
                           3 * std::sqrt(noise) + y_underflow * std::sqrt(width);
    if (width >= kMinOutputsForNorm && std::sqrt(errors) > allowed && wrong_norm.empty()) {
      wrong_norm = concat("token ", token, " is off by ", std::sqrt(errors / values),
                          " of its norm, and may be by ", allowed / std::sqrt(values));
    }
  }
  if (wrong.count > 0) {
    return testing::AssertionFailure()
           << wrong.first << "; " << wrong.count << " wrong in tokens " << wrong.first_token << "-"
           << wrong.last_token << ", outputs " << wrong.low_output << "-" << wrong.high_output;
  }
  return wrong_norm.empty() ? testing::AssertionSuccess()
                            : testing::AssertionFailure() << wrong_norm;
}

}  // namespace qmill::test
