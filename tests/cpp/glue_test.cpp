#include "ops/glue.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

using testing::ElementsAre;

class Glue : public DeviceTest {
 protected:
  DeviceTensor integers(const std::vector<double>& values) {
    return DeviceTensor::of(ctx(), DType::kI32, {std::ssize(values)}, values);
  }
  std::vector<double> floats(int64_t count, double deviation = 1) {
    return rounded(DType::kF32, random_.normals(count, deviation));
  }

  Random random_{1};
};
QMILL_TEST_ON_EVERY_DEVICE(Glue);

TEST_P(Glue, SelectRowsCopiesRowsAndZeroesThoseOutside) {
  const auto x = DeviceTensor::of(ctx(), DType::kF32, {3, 2}, {1, 2, 3, 4, 5, 6}, {1, 3});
  const DeviceTensor rows = integers({2, -1, 0, 3, 2});
  const DeviceTensor out(ctx(), DType::kF32, {5, 2}, {.row_gap = 1});
  select_rows(ctx(), {x.view(), rows.view(), out.view()});
  EXPECT_THAT(out.download(), ElementsAre(5, 6, 0, 0, 1, 2, 0, 0, 5, 6));
}

TEST_P(Glue, GateMatchesReference) {
  for (const auto& [tokens, cols] : {std::pair<int64_t, int64_t>{3, 257}, {70000, 1}}) {
    std::vector<double> gate = floats(tokens * cols, 4);
    gate[0] = -1e4;
    gate[1] = 1e4;
    const std::vector<double> up = floats(tokens * cols);
    const auto gate_tensor = DeviceTensor::of(ctx(), DType::kF32, {tokens, cols}, gate, {1, 2});
    const auto up_tensor = DeviceTensor::of(ctx(), DType::kF32, {tokens, cols}, up);
    for (const auto& [type, activation] :
         {std::pair{DType::kF32, Activation::kGeluTanh}, {DType::kBF16, Activation::kSilu}}) {
      const DeviceTensor out(ctx(), type, {tokens, cols}, {.row_gap = 1});
      apply_gate(ctx(), {gate_tensor.view(), up_tensor.view(), out.view(), activation});
      const std::vector<double> got = out.download();
      for (size_t i = 0; i < got.size(); ++i) {
        const double z = gate[i];
        const double inner = std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z);
        const double share =
            activation == Activation::kSilu ? 1 / (1 + std::exp(-z)) : (1 + std::tanh(inner)) / 2;
        ASSERT_NEAR(got[i], share * z * up[i],
                    (share * unit_roundoff(type) + 0x1p-21) * std::abs(z * up[i]))
            << i;
      }
    }
  }
}

TEST_P(Glue, SigmoidGateMatchesReference) {
  for_random_cases(30, [&](Random& random, uint64_t) {
    const int64_t tokens = random.pick({1, 3, 70});
    const int64_t cols = random.pick({1, 255, 2049});
    const int64_t gates = random.coin() ? cols : 1;
    const DType type = random_float_type(random), gate_type = random_float_type(random);
    const std::vector<double> x = rounded(type, random.normals(tokens * cols));
    std::vector<double> gate = rounded(gate_type, random.normals(tokens * gates, 2));
    gate[0] = random.pick({-1024, 1, 1024});
    const auto tensor = DeviceTensor::of(ctx(), type, {tokens, cols}, x, {1, 2});
    const auto gate_tensor = DeviceTensor::of(ctx(), gate_type, {tokens, gates}, gate, {3, 1});
    sigmoid_gate(ctx(), {tensor.view(), gate_tensor.view()});
    const std::vector<double> got = tensor.download();
    for (int64_t i = 0; i < tokens * cols; ++i) {
      const double wanted = x[i] / (1 + std::exp(-gate[gates == 1 ? i / cols : i]));
      // The last term is the spacing of f16's subnormal numbers.
      ASSERT_NEAR(got[i], wanted, (unit_roundoff(type) + 0x1p-21) * std::abs(wanted) + 0x1p-24)
          << i;
    }
  });
}

TEST_P(Glue, ScaleQueriesFollowsEachTokensPosition) {
  const auto scaled = [&](int64_t tokens, const std::vector<double>& lengths,
                          const TensorView& row_starts) {
    const auto x =
        DeviceTensor::of(ctx(), DType::kF32, {tokens, 1}, std::vector<double>(tokens, 2), {1, 2});
    scale_queries(ctx(), {x.view(), integers(lengths).view(), row_starts, 0.5F, 10});
    return x.download();
  };
  const auto after = [](int intervals) {
    return testing::DoubleNear(2 + std::log(1 + intervals), 0x1p-20);
  };
  EXPECT_THAT(scaled(5, {10, 11, 0, 31}, {}), ElementsAre(2, after(1), 2, after(3), 2));
  EXPECT_THAT(scaled(6, {11, 50, 21}, integers({0, 2, 2, 5}).view()),
              ElementsAre(2, after(1), after(1), after(1), after(2), 2));
}

TEST_P(Glue, NoRowsAndSeventyThousandMatch) {
  for (const int64_t rows : {0, 70000}) {
    const std::vector<double> x = floats(rows);
    std::vector<double> reversed(rows), expected;
    std::iota(reversed.rbegin(), reversed.rend(), 0);
    for (const double row : reversed) expected.push_back(2 * x[static_cast<size_t>(row)]);
    const auto input = DeviceTensor::of(ctx(), DType::kF32, {rows, 1}, x);
    const DeviceTensor y(ctx(), DType::kF32, {rows, 1});
    select_rows(ctx(), {input.view(), integers(reversed).view(), y.view()});
    rescale(ctx(), {y.view(), 2, 0});
    EXPECT_EQ(y.download(), expected);
  }
}

TEST_P(Glue, RescaleMultipliesAndThenCaps) {
  const std::vector<double> x = floats(2 * 5000, 20);
  for (const float cap : {0.0F, 30.0F}) {
    const auto tensor = DeviceTensor::of(ctx(), DType::kF32, {2, 5000}, x, {1, 2});
    rescale(ctx(), {tensor.view(), 3, cap});
    const std::vector<double> got = tensor.download();
    for (size_t i = 0; i < x.size(); ++i) {
      const double wanted = cap == 0 ? 3 * x[i] : cap * std::tanh(3 * x[i] / cap);
      ASSERT_NEAR(got[i], wanted, 0x1p-21 * std::abs(wanted));
    }
  }
}

TEST_P(Glue, PatchSetsAndCopiesWordsWithinTheTable) {
  const DeviceTensor table = integers({10, 11, 12, 13});
  const auto patches =
      DeviceTensor::of(ctx(), DType::kI32, {5, 2}, {2, -7, ~0, 3, 4, 9, ~1, 4, ~4, 3});
  patch(ctx(), {table.view(), patches.view()});
  EXPECT_THAT(table.download(), ElementsAre(13, 11, -7, 13));
}

TEST_P(Glue, RecordTokensReadiesTheNextStepAndSkipsPadding) {
  const DeviceTensor ids = integers({1, 1, 1}), lengths = integers({10, 0, 30});
  const DeviceTensor draws = integers({-1, 0, 5}), turns = integers({1, 0, 0});
  const DeviceTensor latest = integers({0, 0, 0});
  const auto history = DeviceTensor::of(ctx(), DType::kI32, {2, 3}, std::vector<double>(6), {0, 1});
  record_tokens(ctx(), {integers({7, 8, 9}).view(), integers({2, -1, 0}).view(), ids.view(),
                        lengths.view(), draws.view(), turns.view(), latest.view(), history.view()});
  EXPECT_THAT(history.download(), ElementsAre(0, 0, 9, 7, 0, 0));
  EXPECT_THAT(latest.download(), ElementsAre(9, 0, 7));
  EXPECT_THAT(ids.download(), ElementsAre(7, 1, 9));
  EXPECT_THAT(lengths.download(), ElementsAre(11, 0, 31));
  EXPECT_THAT(draws.download(), ElementsAre(0, 0, 6));
  EXPECT_THAT(turns.download(), ElementsAre(0, 0, 1));
}

}  // namespace
}  // namespace qmill::test
