#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/experts.h"
#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;

class Route : public DeviceTest {
 protected:
  struct Result {
    std::vector<double> weights, ids;
  };

  Result run(const std::vector<double>& logits, int64_t experts, int64_t used, RouteArgs args = {},
             DType type = DType::kF32, decltype(&route) op = route) {
    const int64_t tokens = std::ssize(logits) / experts;
    const auto x = DeviceTensor::of(ctx(), type, {tokens, experts}, logits, {1, 3});
    const DeviceTensor weights(ctx(), DType::kF32, {tokens, used}, {.row_gap = 1});
    const DeviceTensor ids(ctx(), DType::kI32, {tokens, used}, {.row_gap = 2});
    op(ctx(), {x.view(), weights.view(), ids.view(), args.score, args.renormalize});
    return {weights.download(), ids.download()};
  }

  static Result reference(const double* logits, int64_t experts, int64_t used, RouteArgs args) {
    const bool softmax = args.score == RouteScore::kSoftmax;
    std::vector<int> order(experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int expert) { return std::pair(-logits[expert], expert); });
    std::vector<double> scores;
    for (const int e : order) {
      scores.push_back(softmax ? std::exp(logits[e]) : 1 / (1 + std::exp(-logits[e])));
    }
    const double sum =
        std::reduce(scores.begin(), scores.begin() + (args.renormalize ? used : experts));
    scores.resize(used);
    for (double& score : scores) score /= softmax || args.renormalize ? sum : 1;
    return {scores, {order.begin(), order.begin() + used}};
  }
};
QMILL_TEST_ON_EVERY_DEVICE(Route);

TEST_P(Route, ASharedExpertComesLastAndChangesNoOtherWeight) {
  for_random_cases(20, [&](Random& random, uint64_t) {
    const int64_t experts = random.pick({1, 8, 128, 256});
    const int64_t used = std::min(experts, random.pick<int64_t>({1, 8, 32}));
    const int64_t tokens = random.integer(1, 9);
    const RouteArgs args{.renormalize = random.coin()};
    const std::vector<double> logits =
        rounded(DType::kF32, random.normals(tokens * (experts + 1), 3));
    const Result got = run(logits, experts + 1, used + 1, args, DType::kF32, route_with_shared);
    for (int64_t token = 0; token < tokens; ++token) {
      const double* row = &logits[token * (experts + 1)];
      Result wanted = reference(row, experts, used, args);
      wanted.ids.push_back(static_cast<double>(experts));
      wanted.weights.push_back(1 / (1 + std::exp(-row[experts])));
      for (int64_t u = 0; u <= used; ++u) {
        ASSERT_EQ(got.ids[token * (used + 1) + u], wanted.ids[u]);
        ASSERT_NEAR(got.weights[token * (used + 1) + u], wanted.weights[u], 0x1p-20);
      }
    }
  });
}

TEST_P(Route, RandomCasesMatchReference) {
  for_random_cases(100, [&](Random& random, uint64_t) {
    const int64_t experts = random.pick({1, 8, 33, 128, 129, 500});
    const int64_t used = std::min(experts, random.pick<int64_t>({1, 2, 8, 32, 33, 70}));
    const int64_t tokens = random.integer(1, 9);
    // bf16 makes many ties.
    const DType type = random_float_type(random);
    const RouteArgs args{.score = random.pick({RouteScore::kSoftmax, RouteScore::kSigmoid}),
                         .renormalize = random.coin()};
    const std::vector<double> logits = rounded(type, random.normals(tokens * experts, 3));
    const Result got = run(logits, experts, used, args, type);
    for (int64_t t = 0; t < tokens; ++t) {
      const Result wanted = reference(&logits[t * experts], experts, used, args);
      for (int64_t u = 0; u < used; ++u) {
        ASSERT_EQ(got.ids[t * used + u], wanted.ids[u]);
        // The exponent, at most 32 in size, is rounded to fp32.
        ASSERT_NEAR(got.weights[t * used + u], wanted.weights[u], 0x1p-18 * wanted.weights[u]);
      }
    }
  });
}

TEST_P(Route, ExtremeLogitsNeitherOverflowNorVanish) {
  const auto halves = ElementsAre(DoubleNear(0.5, 1e-6), DoubleNear(0.5, 1e-6));
  EXPECT_THAT(run({1e30, -INFINITY, 1e30}, 3, 2, {.renormalize = false}).weights, halves);
  EXPECT_THAT(run({-500, -900, -500}, 3, 2, {.score = RouteScore::kSigmoid}).weights, halves);
  EXPECT_THAT(run({-0.0, 0.0, -0.0}, 3, 3).ids, ElementsAre(0, 1, 2));
}

TEST_P(Route, ANanReachesTheWeightsAndNotTheIds) {
  for (const RouteScore score : {RouteScore::kSoftmax, RouteScore::kSigmoid}) {
    const Result got = run({NAN, 1, -NAN, 2}, 4, 3, {.score = score});
    EXPECT_THAT(got.ids, ElementsAre(0, 2, 3));
    EXPECT_THAT(got.weights, testing::Each(testing::IsNan()));
  }
}

TEST_P(Route, TakesAnyNumberOfTokens) {
  EXPECT_THAT(run({}, 2, 1).ids, testing::IsEmpty());
  std::vector<double> logits(2 * 300000);
  logits.back() = 1;
  const std::vector<double> ids = run(logits, 2, 1).ids;
  EXPECT_EQ(std::ranges::count(ids, 0), 299999);
  EXPECT_EQ(ids.back(), 1);
  EXPECT_THAT([&] { run({1, 2}, 2, 3); }, Rejects("cannot choose 3 of 2 experts"));
}

}  // namespace
}  // namespace qmill::test
