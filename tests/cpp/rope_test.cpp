#include "qmill/rope.h"

#include <cmath>

#include "support/attention_rules.h"
#include "support/device_rope.h"
#include "support/device_test.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

struct RotateCase {
  std::vector<double> positions;
  int heads = 1;
  int head_dim = 128;
  int width = 128;
  RopePairing pairing = RopePairing::kHalves;
  float amplitude = 1;
  DType x_type = DType::kF32;
  DType y_type = DType::kF32;
  Placement placement{};
  bool in_place = false;  ///< Then y has x's type.
  bool hadamard = false;
};

class Rotate : public DeviceTest {
 protected:
  void check(const RotateCase& c, Random random = Random(1)) {
    const int64_t tokens = std::ssize(c.positions);
    const std::vector<int64_t> shape = {tokens, c.heads, c.head_dim};
    const auto values = rounded(c.x_type, random.normals(tokens * c.heads * c.head_dim));
    const auto x = DeviceTensor::of(ctx(), c.x_type, shape, values, c.placement);
    const DeviceTensor apart(ctx(), c.y_type, shape, c.placement);
    const DeviceTensor& y = c.in_place ? x : apart;
    const auto positions =
        DeviceTensor::of(ctx(), DType::kI32, {tokens, 1}, c.positions, c.placement);
    const DeviceTensor frequencies = device_frequencies(ctx(), c.width);
    const Rope rope{frequencies.view(), c.pairing, c.amplitude, {}, c.hadamard};
    const Graph graph(ctx(), [&] { rotate(ctx(), {x.view(), y.view(), positions.view(), rope}); });
    graph.replay(ctx());

    const std::vector<double> got = y.download();
    for (int64_t head = 0; head < tokens * c.heads; ++head) {
      const auto first = values.begin() + head * c.head_dim;
      const Head before(first, first + c.head_dim);
      const double position = c.positions[head / c.heads];
      const bool adjacent = c.pairing == RopePairing::kAdjacent;
      Head after = rotated(before, position, c.width, kRopeBase, adjacent);
      if (c.hadamard) after = mixed(after, c.width, adjacent);
      const double slack = 2 * kFloatError * c.amplitude * largest_magnitude(before);
      for (int i = 0; i < c.head_dim; ++i) {
        const double wanted = after[i] * (i < c.width ? c.amplitude : 1);
        ASSERT_NEAR(got[head * c.head_dim + i], wanted,
                    rounding_error(y.view().dtype, wanted) + slack)
            << "position " << position << ", channel " << i << " of " << x.view();
      }
    }
  }
};
QMILL_TEST_ON_EVERY_DEVICE(Rotate);

TEST_P(Rotate, AnglesAreAccurateAtAnyPosition) {
  check({.positions = {0, 1, 257, 131071, 1000000, -1000000, INT32_MAX}});
}

TEST_P(Rotate, TheHadamardTransformTakesEveryWidth) {
  for (int width = 2; width <= kMaxHeadDim; width += 2) {
    check({.positions = {5}, .head_dim = kMaxHeadDim, .width = width, .hadamard = true});
  }
}

TEST_P(Rotate, NoTokensAndSeventyThousandMatch) {
  for (const size_t tokens : {0, 70000}) {
    check({.positions = std::vector(tokens, 9.0), .head_dim = 2, .width = 2});
  }
  check({.positions = {9}, .heads = 70000, .head_dim = 2, .width = 2});
}

TEST_P(Rotate, AnOutputThatIsOnlyPartlyTheInputIsRefused) {
  const DeviceTensor both(ctx(), DType::kF32, {3, 1, 8}), positions(ctx(), DType::kI32, {2, 1});
  const DeviceTensor frequencies = device_frequencies(ctx(), 8);
  const RotateArgs args{both.view().slice(0, 0, 2),
                        both.view().slice(0, 1, 2),
                        positions.view(),
                        {frequencies.view()}};
  EXPECT_THAT([&] { rotate(ctx(), args); }, Rejects("rotate: y overlaps x"));
}

TEST_P(Rotate, RandomCallsMatch) {
  for_random_cases(60, [&](Random& random, uint64_t) {
    RotateCase c{.positions = std::vector<double>(random.integer(1, 20)),
                 .heads = random.count(1, 9),
                 .head_dim = random.pick({64, 128, random.count(2, kMaxHeadDim)}),
                 .pairing = random.pick({RopePairing::kHalves, RopePairing::kAdjacent}),
                 .amplitude = random.pick({1.0F, 1.25F}),
                 .x_type = random_float_type(random),
                 .y_type = random_float_type(random),
                 .placement = random_placement(random),
                 .in_place = random.coin(),
                 .hadamard = random.coin()};
    c.width = 2 * random.pick({c.head_dim / 2, random.count(1, c.head_dim / 2)});
    for (double& position : c.positions) position = random.count(0, random.pick({99, 1 << 20}));
    check(c, random);
  });
}

}  // namespace
}  // namespace qmill::test
