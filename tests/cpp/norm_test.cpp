#include "qmill/norm.h"

#include <cmath>
#include <deque>
#include <functional>
#include <numeric>

#include "ops/norm.h"
#include "support/attention_reference.h"
#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

struct NormCase {
  int64_t tokens = 2;
  int64_t cols = 1000;
  double deviation = 1;
  DType x_type = DType::kF32;
  DType y_type = DType::kF32;
  bool in_place = false;
  bool accumulate = false;
  float eps = 0x1p-20F;
  float scale = 1;  ///< A power of two, which adds no rounding.
};

class RmsNorm : public DeviceTest {
 protected:
  void expect_matches(const NormCase& c, Random& random) {
    const std::vector<int64_t> shape = {c.tokens, c.cols};
    const auto x = rounded(c.x_type, random.normals(c.tokens * c.cols, c.deviation));
    const auto w = rounded(DType::kF32, random.normals(c.cols));
    const auto before = c.in_place ? x : rounded(c.y_type, random.normals(c.tokens * c.cols));
    const auto input = DeviceTensor::of(ctx(), c.x_type, shape, x, random_placement(random));
    const auto weight = DeviceTensor::of(ctx(), DType::kF32, {c.cols}, w);
    DeviceTensor other(ctx(), c.y_type, shape, random_placement(random));
    if (c.accumulate) other.upload(before);
    const DeviceTensor& output = c.in_place ? input : other;
    rms_norm(ctx(), {input.view(), weight.view(), output.view(), c.eps, c.accumulate, c.scale});

    const std::vector<double> got = output.download();
    const DType type = output.view().dtype;
    const double half_a_subnormal = type == DType::kF16 ? 0x1p-25 : 0;
    for (int64_t row = 0; row < std::ssize(x); row += c.cols) {
      const double squares = std::inner_product(&x[row], &x[row] + c.cols, &x[row], 0.0);
      for (int64_t i = row; i < row + c.cols; ++i) {
        const double term = c.scale * x[i] * w[i - row] / std::sqrt(squares / c.cols + c.eps);
        const double base = c.accumulate ? c.scale * before[i] : 0;
        // Up to four roundings to fp32, and then one to a 16-bit type.
        const double rounding = type == DType::kF32 ? 0 : unit_roundoff(type);
        const double bound = (0x1p-22 + rounding) * (std::abs(base) + std::abs(term));
        ASSERT_NEAR(got[i], base + term, bound + half_a_subnormal) << i;
      }
    }
  }
};
QMILL_TEST_ON_EVERY_DEVICE(RmsNorm);

TEST_P(RmsNorm, RandomCasesMatchReference) {
  for_random_cases(60, [&](Random& random, uint64_t) {
    expect_matches({.tokens = random.pick({1, 3, 140}),
                    .cols = random.pick({1, 31, 256, 513, 5376, 7001}),
                    .deviation = random.pick({1e-3, 1.0, 300.0}),
                    .x_type = random_float_type(random),
                    .y_type = random_float_type(random),
                    .in_place = random.coin(),
                    .accumulate = random.coin(),
                    .eps = random.pick({1e-6F, 0.5F}),
                    .scale = random.pick({1.0F, -0.25F})},
                   random);
  });
}

TEST_P(RmsNorm, RandomSumsOfTwoNormedInputsMatchReference) {
  for_random_cases(20, [&](Random& random, uint64_t) {
    const int64_t tokens = random.pick({0, 1, 3, 140}), cols = random.pick({31, 513, 2816, 3700});
    const float eps = random.pick({1e-6F, 0.5F}), scale = 0.3F;
    std::vector<std::vector<double>> x, w;  // The first input, the second, and the residual.
    std::deque<DeviceTensor> rows, weights;
    for (int i = 0; i < 3; ++i) {
      x.push_back(
          rounded(DType::kF32, random.normals(tokens * cols, random.pick({1e-3, 1.0, 1e25}))));
      w.push_back(rounded(DType::kF32, random.normals(cols)));
      rows.push_back(
          DeviceTensor::of(ctx(), DType::kF32, {tokens, cols}, x[i], random_placement(random)));
      weights.push_back(DeviceTensor::of(ctx(), DType::kF32, {cols}, w[i]));
    }
    add_normed_sum(ctx(), {rows[0].view(), rows[1].view(), rows[2].view(), weights[0].view(),
                           weights[1].view(), weights[2].view(), eps, scale});

    const std::vector<double> got = rows[2].download();
    for (int64_t row = 0; row < tokens * cols; row += cols) {
      const auto branch = [&](int i) { return normed({&x[i][row], &x[i][row] + cols}, w[i], eps); };
      const Head first = branch(0), second = branch(1);
      Head sum(cols);
      std::ranges::transform(first, second, sum.begin(), std::plus());
      const Head term = normed(sum, w[2], eps);
      for (int64_t i = 0; i < cols; ++i) {
        const double base = x[2][row + i];
        const double size = (std::abs(first[i]) + std::abs(second[i])) * std::abs(term[i] / sum[i]);
        // Up to seven roundings to fp32.
        ASSERT_NEAR(got[row + i], (base + term[i]) * scale,
                    0x1p-21 * scale * (std::abs(base) + size));
      }
    }
  });
}

TEST_P(RmsNorm, NoSquareOverflowsOrVanishes) {
  Random random(1);
  for (const DType type : {DType::kF32, DType::kBF16}) {
    for (const double deviation : {0.0, 1e-20, 1e30}) {
      expect_matches({.deviation = deviation, .x_type = type, .eps = 0x1p-126F}, random);
    }
  }
}

TEST_P(RmsNorm, NoRowsAndSeventyThousandMatch) {
  Random random(1);
  for (const int64_t tokens : {0, 70000}) expect_matches({.tokens = tokens, .cols = 2}, random);
}

TEST_P(RmsNorm, RejectsWrongArgumentsByName) {
  const DeviceTensor rows(ctx(), DType::kF32, {3, 8}), weights(ctx(), DType::kF32, {8});
  const TensorView x = rows.view().slice(0, 0, 2);
  const TensorView& w = weights.view();
  const auto call = [&](const RmsNormArgs& args) {
    return [this, args] { rms_norm(ctx(), args); };
  };
  EXPECT_THAT(call({w, w, w}), Rejects("rms_norm: x is f32[8]"));
  EXPECT_THAT(call({x, w.slice(0, 0, 7), x}), Rejects("weight is f32[7]"));
  EXPECT_THAT(call({x, w, rows.view()}), Rejects("y is f32[3, 8]"));
  EXPECT_THAT(call({x, w, rows.view().slice(0, 1, 2)}), Rejects("y overlaps x"));
  const TensorView first_row = TensorView::contiguous(x.data, x.dtype, x.device, {8});
  EXPECT_THAT(call({x, first_row, x}), Rejects("y overlaps weight"));
  for (const float eps : {0.0F, -1.0F, NAN}) EXPECT_THAT(call({x, w, x, eps}), Rejects("eps is"));
}

}  // namespace
}  // namespace qmill::test
