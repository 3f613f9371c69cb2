// Random products, and the check of their results against float64.
//
// A large matrix repeats a few dozen distinct rows in random order. The reference then stays cheap,
// and still every output is checked.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <span>
#include <string>
#include <vector>

#include "qmill/matmul.h"
#include "support/device_tensor.h"

namespace qmill::test {

struct WeightShape {
  Format format;
  int64_t rows;
};

struct MatmulCase {
  std::vector<WeightShape> weights{};
  int64_t tokens = 1;
  int64_t cols = 256;
  DType x_type = DType::kF16;
  DType y_type = DType::kF32;
  bool norm = false;
  float norm_eps = 1e-5F;
  bool bias = false;
  Activation gate = Activation::kNone;
  bool accumulate = false;
  Placement x_placement{};
  Placement y_placement{};
  int64_t vector_offset = 0;  ///< Of the norm's weight and the bias, from an aligned address.
  /// The sizes of the weights' values, which the distinct rows take in turn.
  std::vector<double> weight_scales = {0.05};
  double residual_scale = 1;
  /// Changes a distinct token's activations, which start as standard normal numbers.
  std::function<void(int64_t token, std::span<double> x)> edit_x{};
  uint64_t seed = 1;

  int64_t rows() const;
  int64_t outputs() const { return gate == Activation::kNone ? rows() : rows() / 2; }
};

std::ostream& operator<<(std::ostream& out, const MatmulCase& c);

/// A case's inputs on the host, as exactly the numbers that the device gets.
struct MatmulProblem {
  explicit MatmulProblem(const MatmulCase& c);

  /// The blocks of all rows of weight `index`.
  std::vector<std::byte> blocks(size_t index) const;
  /// Packs weight `index`, with its scales if it has any.
  void pack(Context& ctx, size_t index, const Weight& weight) const;
  /// [tokens, cols].
  std::vector<double> x() const;

  MatmulCase spec;
  std::vector<std::vector<std::byte>> distinct_blocks;  ///< For each weight.
  std::vector<std::vector<float>> distinct_scales;  ///< Likewise, for the formats that need them.
  std::vector<std::vector<int64_t>> row_sources;    ///< For each weight, each row's distinct row.
  std::vector<double> distinct_x;
  std::vector<int64_t> token_sources;
  std::vector<double> norm_weight;
  std::vector<double> bias;
  std::vector<double> residual;  ///< What y holds before a call that accumulates.
};

/// How a product rounds.
struct Arithmetic {
  /// `plan` is the product's description.
  Arithmetic(Device device, const std::string& plan)
      : fp16(device.is_cuda()),
        fp8(plan.find("in FP8") != std::string::npos),
        requantized(plan.find("requantize") != std::string::npos),
        int8(!requantized && plan.find("in int8") != std::string::npos),
        eight_bit(!fp16 || (!requantized && plan.find("int8") != std::string::npos)) {}

  bool fp16;         ///< Scales, weights and activations.
  bool fp8;          ///< All activations, and the sums.
  bool requantized;  ///< Weights and activations, to int8.
  bool int8;         ///< All activations, with one scale for each token.
  bool eight_bit;    ///< The activations that meet a block format.
};

/// Whether `y` is as close to the float64 result as `arithmetic` allows, in each
/// element and in each token's Euclidean norm.
testing::AssertionResult matches_reference(const MatmulProblem& problem, Arithmetic arithmetic,
                                           const std::vector<double>& y);

}  // namespace qmill::test
