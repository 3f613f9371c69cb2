#include "ops/logits.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "support/device_test.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

class Logits : public DeviceTest {
 protected:
  DeviceTensor integers(const std::vector<int64_t>& shape, const std::vector<double>& values) {
    return DeviceTensor::of(ctx(), DType::kI32, shape, values);
  }
};
QMILL_TEST_ON_EVERY_DEVICE(Logits);

TEST_P(Logits, AnEditPenalizesAndThenBiasesOneLogit) {
  const auto logits = DeviceTensor::of(ctx(), DType::kF32, {2, 3}, {4, -4, 1, 0, 6, 7}, {1, 2});
  std::vector<double> words;
  for (const LogitEdit& edit : {LogitEdit{0, 0, 2, 1},
                                {0, 1, 2, 1},
                                {1, 2, 1, -INFINITY},
                                {2, 0, 1, 9},
                                {0, 3, 1, 9},
                                {-1, 0, 1, 9}}) {
    for (const int32_t word : std::bit_cast<std::array<int32_t, kEditWords>>(edit))
      words.push_back(word);
  }
  edit_logits(ctx(), {logits.view(), integers({6, kEditWords}, words).view()});
  EXPECT_THAT(logits.download(), testing::ElementsAre(3, -7, 1, 0, 6, -INFINITY));
}

TEST_P(Logits, RandomMasksForbidTheTokensWhoseBitsAreClear) {
  for_random_cases(12, [&](Random& random, uint64_t) {
    const int64_t vocab = random.pick({1, 31, 32, 33, 1000, 8193, 20011});
    std::vector<double> expected = rounded(DType::kF32, random.normals(3 * vocab));
    const auto logits =
        DeviceTensor::of(ctx(), DType::kF32, {3, vocab}, expected, random_placement(random));
    std::vector<double> masks;
    for (const int row : {2, 3, 0}) {
      masks.push_back(row);
      for (int64_t first = 0; first < vocab; first += 32) {
        const auto bits = static_cast<int32_t>(random.bits());
        masks.push_back(bits);
        for (int64_t token = first; row < 3 && token < std::min(first + 32, vocab); ++token) {
          if ((bits >> (token - first) & 1) == 0) expected[row * vocab + token] = -INFINITY;
        }
      }
    }
    mask_logits(ctx(), {logits.view(), integers({3, 1 + mask_words(vocab)}, masks).view()});
    EXPECT_EQ(logits.download(), expected);
  });
}

TEST_P(Logits, RandomLogProbabilitiesMatchReference) {
  for_random_cases(12, [&](Random& random, uint64_t) {
    const int64_t vocab = random.pick({1, 20, 1024, 5000, 151936});
    const int64_t most = std::min<int64_t>(20, vocab);
    std::vector<double> x = rounded(random.pick({DType::kF32, DType::kBF16}),
                                    random.normals(3 * vocab, 4, random.pick({0, 1000})));
    if (vocab > 1024) x[7] = x[7 + 1024] = x[8] = std::ranges::max(x);  // A tie within one thread.
    if (vocab > 1) x[1] = -INFINITY;
    const std::vector<double> wanted = {static_cast<double>(most), -1, random.coin() ? 0.0 : 1.0};
    const std::vector<double> tokens = {static_cast<double>(vocab - 1), 0, 0};
    const auto logits =
        DeviceTensor::of(ctx(), DType::kF32, {3, vocab}, x, random_placement(random));
    const DeviceTensor logprobs(ctx(), DType::kF32, {3, 1 + most}),
        ids(ctx(), DType::kI32, {3, most});
    log_probabilities(ctx(), {logits.view(), integers({3}, tokens).view(),
                              integers({3}, wanted).view(), logprobs.view(), ids.view()});

    const std::vector<double> got = logprobs.download(), got_ids = ids.download();
    for (int64_t row = 0; row < 3; ++row) {
      const std::span own = std::span(x).subspan(row * vocab, vocab);
      std::vector<int> order(vocab);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](int token) { return std::pair(-own[token], token); });
      const double best = own[order[0]];
      double total = 0;
      for (const double logit : own) total += std::exp(logit - best);
      order.insert(order.begin(), static_cast<int>(tokens[row]));
      for (int64_t i = 0; i <= most; ++i) {
        const double value = got[row * (1 + most) + i];
        if (static_cast<double>(i) > wanted[row]) {
          EXPECT_TRUE(std::isnan(value));  // It was not written.
          continue;
        }
        const double expected = own[order[i]] - best - std::log(total);
        EXPECT_THAT(value, testing::DoubleNear(expected, 0x1p-19 * (1 + std::min(-expected, 1e3))));
        EXPECT_TRUE(i == 0 || got_ids[row * most + i - 1] == order[i]);
      }
    }
  });
}

TEST_P(Logits, ADamagedRowOrAnUnknownTokenHasNoLogProbability) {
  const auto logits = DeviceTensor::of(ctx(), DType::kF32, {3, 2}, {1, NAN, 1, INFINITY, 1, 2});
  const DeviceTensor logprobs(ctx(), DType::kF32, {3, 2}), ids(ctx(), DType::kI32, {3, 1});
  fill_bytes(ctx(), logprobs.view().data, 0, 6 * sizeof(float));
  log_probabilities(ctx(), {logits.view(), integers({3}, {0, 0, -1}).view(),
                            integers({3}, {0, 0, 0}).view(), logprobs.view(), ids.view()});
  const auto nan = testing::IsNan();
  EXPECT_THAT(logprobs.download(), testing::ElementsAre(nan, 0, nan, 0, nan, 0));
}

}  // namespace
}  // namespace qmill::test
