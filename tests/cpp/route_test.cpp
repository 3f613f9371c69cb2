#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "qmill/experts.h"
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
             DType type = DType::kF32) {
    const int64_t tokens = std::ssize(logits) / experts;
    const auto x = DeviceTensor::of(ctx(), type, {tokens, experts}, logits, {1, 3});
    const DeviceTensor weights(ctx(), DType::kF32, {tokens, used}, {.row_gap = 1});
    const DeviceTensor ids(ctx(), DType::kI32, {tokens, used}, {.row_gap = 2});
    args.logits = x.view();
    args.weights = weights.view();
    args.ids = ids.view();
    route(ctx(), args);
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

TEST_P(Route, RandomBiasesScalesAndSharedExpertsMatchReference) {
  for_random_cases(100, [&](Random& random, uint64_t) {
    const int64_t routed = random.pick({1, 8, 127, 128, 256, 512, 600});
    const int64_t choices = std::min(routed, random.pick<int64_t>({1, 8, 32, 40}));
    const int64_t tokens = random.integer(1, 9);
    RouteArgs args{.score = random.pick({RouteScore::kSoftmax, RouteScore::kSigmoid}),
                   .renormalize = random.coin(),
                   .shared = random.coin()};
    const int64_t experts = routed + args.shared, used = choices + args.shared;
    std::optional<DeviceTensor> bias_tensor, scale_tensor;
    const auto maybe = [&](std::optional<DeviceTensor>& tensor, TensorView& view, double neutral) {
      if (random.coin()) return std::vector(experts, neutral);
      tensor.emplace(
          DeviceTensor::of(ctx(), DType::kF32, {experts}, random.normals(experts), {.offset = 1}));
      view = tensor->view();
      return tensor->download();
    };
    const std::vector<double> bias = maybe(bias_tensor, args.bias, 0);
    const std::vector<double> scales = maybe(scale_tensor, args.scales, 1);
    const DType type = random_float_type(random);
    std::vector<double> logits = rounded(type, random.normals(tokens * experts, 3));
    const Result got = run(logits, experts, used, args, type);

    for (int64_t i = 0; i < tokens * experts; ++i) logits[i] += bias[i % experts];
    logits = rounded(DType::kF32, logits);
    for (int64_t token = 0; token < tokens; ++token) {
      const double* row = &logits[token * experts];
      Result wanted = reference(row, routed, choices, args);
      if (args.shared) {
        wanted.ids.push_back(static_cast<double>(routed));
        wanted.weights.push_back(1 / (1 + std::exp(-row[routed])));
      }
      for (int64_t u = 0; u < used; ++u) {
        const double weight = wanted.weights[u] * scales[static_cast<size_t>(wanted.ids[u])];
        ASSERT_EQ(got.ids[token * used + u], wanted.ids[u]);
        ASSERT_NEAR(got.weights[token * used + u], weight, 0x1p-18 * std::abs(weight));
      }
    }
  });
}

TEST_P(Route, NamesAWrongOption) {
  const DeviceTensor three(ctx(), DType::kF32, {3});
  EXPECT_THAT([&] { run({1, 2}, 2, 1, {.bias = three.view()}); }, Rejects("bias is f32[3]"));
  EXPECT_THAT([&] { run({1, 2}, 2, 1, {.scales = three.view()}); }, Rejects("scales is f32[3]"));
  EXPECT_THAT([&] { run({1, 2}, 2, 1, {.shared = true}); }, Rejects("a choice and the shared"));
}

TEST_P(Route, RandomCasesMatchReference) {
  for_random_cases(100, [&](Random& random, uint64_t) {
    const int64_t experts = random.pick({1, 8, 33, 128, 129, 256, 257, 512, 513, 1100});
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
