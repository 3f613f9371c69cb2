// Products with a few rows of float weights, as a router has.
#include "support/matmul_fixture.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

class MatmulDots : public MatmulFixture {};

INSTANTIATE_TEST_SUITE_P(, MatmulDots,
                         testing::Combine(testing::Values(kCudaAuto),
                                          testing::Values(Format::kF32, Format::kF16,
                                                          Format::kBF16)),
                         MatmulFixture::name);

TEST_P(MatmulDots, ARouterTakesThem) {
  const MatmulProblem problem({.weights = {{format(), 256}, {format(), 1}}, .cols = 2048});
  const MatmulCall call(ctx(), problem, kernel());
  EXPECT_TRUE(describe_matmul(ctx(), call.args).starts_with("dot products"));
}

TEST_P(MatmulDots, TakeAFewRowsThatFollowQuantizedOnes) {
  for (const int64_t tokens : {1, 4, 11}) {
    const MatmulCase c{.weights = {{Format::kQ6_K, 1001}, {Format::kQ4_K, 400}, {format(), 33}},
                       .tokens = tokens,
                       .cols = 1024,
                       .x_type = DType::kF32,
                       .norm = true,
                       .bias = true};
    const MatmulCall call(ctx(), MatmulProblem(c), kernel());
    EXPECT_TRUE(tokens > 8 || describe_matmul(ctx(), call.args).starts_with("dot products"));
    check(c);
  }
}

TEST_P(MatmulDots, RandomCasesMatchReference) {
  for_random_cases(40, [&](Random& random, uint64_t seed) {
    const auto type = [&] { return random.pick({DType::kF32, DType::kF16, DType::kBF16}); };
    MatmulCase c{.weights = {{format(), random.pick({1, 2, 17, 32, 128})}},
                 .tokens = random.pick({1, 1, 2, 3, 5, 13}),
                 .cols = random.pick({1, 63, 2048, 2817, 8192}),
                 .x_type = type(),
                 .y_type = type(),
                 .norm = random.coin(),
                 .bias = random.coin(),
                 .accumulate = random.coin(),
                 .x_placement = random_placement(random),
                 .y_placement = random_placement(random),
                 .seed = seed};
    if (random.coin()) {
      c.weights.push_back({format(), random.integer(1, 3)});
    } else if (c.rows() % 2 == 0 && random.coin()) {
      c.gate = Activation::kSilu;
    }
    check(c);
  });
}

}  // namespace
}  // namespace qmill::test
