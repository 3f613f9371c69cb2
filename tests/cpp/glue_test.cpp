#include "ops/glue.h"

#include <cmath>

#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/random.h"

namespace qmill::test {
namespace {

using testing::ElementsAre;

class Glue : public DeviceTest {
 protected:
  DeviceTensor integers(const std::vector<double>& values) {
    return DeviceTensor::of(ctx(), DType::kI32, {std::ssize(values)}, values);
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

TEST_P(Glue, SiluGateMatchesReference) {
  for (const auto& [tokens, cols] : {std::pair<int64_t, int64_t>{3, 257}, {70000, 1}}) {
    std::vector<double> gate = rounded(DType::kF32, random_.normals(tokens * cols, 4));
    gate[0] = -1e4;
    gate[1] = 1e4;
    const std::vector<double> up = rounded(DType::kF32, random_.normals(tokens * cols));
    const auto gate_tensor = DeviceTensor::of(ctx(), DType::kF32, {tokens, cols}, gate, {1, 2});
    const auto up_tensor = DeviceTensor::of(ctx(), DType::kF32, {tokens, cols}, up);
    for (const DType type : {DType::kF32, DType::kBF16}) {
      const DeviceTensor out(ctx(), type, {tokens, cols}, {.row_gap = 1});
      silu_gate(ctx(), {gate_tensor.view(), up_tensor.view(), out.view()});
      const std::vector<double> got = out.download();
      for (size_t i = 0; i < got.size(); ++i) {
        const double wanted = gate[i] / (1 + std::exp(-gate[i])) * up[i];
        ASSERT_NEAR(got[i], wanted, (unit_roundoff(type) + 0x1p-21) * std::abs(wanted)) << i;
      }
    }
  }
}

TEST_P(Glue, AdvanceRecordsTokensInARingAndCounts) {
  const DeviceTensor tokens = integers({7, 8});
  const DeviceTensor lengths = integers({10, 20});
  const DeviceTensor step = integers({-1});  // About to wrap around.
  const auto history = DeviceTensor::of(ctx(), DType::kI32, {4, 2}, std::vector<double>(8), {0, 1});
  for (int i = 0; i < 2; ++i) {
    advance(ctx(), {tokens.view(), lengths.view(), step.view(), history.view()});
  }
  EXPECT_THAT(history.download(), ElementsAre(7, 8, 0, 0, 0, 0, 7, 8));
  EXPECT_THAT(lengths.download(), ElementsAre(12, 22));
  EXPECT_THAT(step.download(), ElementsAre(1));
}

}  // namespace
}  // namespace qmill::test
