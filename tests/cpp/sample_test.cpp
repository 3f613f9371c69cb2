#include "ops/sample.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <set>

#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/random.h"

namespace qmill::test {
namespace {

/// The probability of drawing each token, by sorting.
std::vector<double> distribution(const std::vector<double>& logits, const Sampling& s) {
  std::vector<double> kept = logits;
  std::ranges::sort(kept, std::greater<>());
  const double best = kept[0];
  const auto keep_from = [&](double floor) {
    std::erase_if(kept, [=](double logit) { return logit < floor; });
  };
  if (s.top_k > 0 && s.top_k < std::ssize(kept)) keep_from(kept[s.top_k - 1]);
  if (s.top_p < 1) {
    std::vector<double> reached;
    double sum = 0;
    for (const double logit : kept) reached.push_back(sum += std::exp(logit - best));
    keep_from(kept[std::ranges::lower_bound(reached, s.top_p * sum) - reached.begin()]);
  }
  keep_from(best + std::log(s.min_p));
  std::vector<double> p;
  for (const double logit : logits) {
    p.push_back(logit < kept.back() ? 0 : std::exp((logit - best) / s.temperature));
  }
  const double total = std::reduce(p.begin(), p.end());
  for (double& share : p) share /= total;
  return p;
}

class Sample : public DeviceTest {
 protected:
  /// A token for each of `settings`, whose draws count from 0. `logits` has a row for each, or
  /// one for all.
  std::vector<double> draw(const std::vector<double>& logits, int64_t vocab,
                           const std::vector<Sampling>& settings) {
    const int64_t rows = std::ssize(settings);
    std::vector<double> words;
    for (const Sampling& row : settings) {
      for (const int32_t word : std::bit_cast<std::array<int32_t, kSamplingWords>>(row)) {
        words.push_back(word);
      }
    }
    std::vector<double> counting(rows);
    std::iota(counting.begin(), counting.end(), 0);
    const auto x = DeviceTensor::of(ctx(), DType::kF32, {std::ssize(logits) / vocab, vocab}, logits,
                                    {.offset = 1, .row_gap = 3});
    const auto settings_tensor =
        DeviceTensor::of(ctx(), DType::kI32, {rows, kSamplingWords}, words);
    const auto positions = DeviceTensor::of(ctx(), DType::kI32, {rows}, counting);
    const DeviceTensor tokens(ctx(), DType::kI32, {rows});
    SampleArgs args{x.view(), settings_tensor.view(), positions.view(), tokens.view()};
    if (args.logits.shape[0] == 1) args.logits.strides[0] = 0;
    args.logits.shape[0] = rows;
    const GuardedBuffer workspace(ctx(), sample_workspace_bytes(ctx(), args));
    sample(ctx(), args, workspace.workspace());
    return tokens.download();
  }

  Random random_{1};
};
QMILL_TEST_ON_EVERY_DEVICE(Sample);

TEST_P(Sample, GreedyTakesTheLowestIdAmongTheBest) {
  for (const int64_t vocab : {1, 31, 33, 1025, 32769, 151936}) {
    std::vector<double> logits = random_.normals(4 * vocab, 1, -20);
    const std::vector<double> best = {0, static_cast<double>(vocab - 1), std::floor(vocab / 2.0),
                                      std::floor(vocab / 3.0)};
    for (int row = 0; row < 4; ++row) {
      logits[row * vocab + static_cast<int64_t>(best[row])] = logits[(row + 1) * vocab - 1] = -5;
    }
    EXPECT_EQ(draw(logits, vocab, std::vector<Sampling>(4)), best) << vocab;
  }
}

TEST_P(Sample, MarksARowThatIsDamagedOrAllowsNothing) {
  EXPECT_THAT(
      draw({1, NAN, 1, INFINITY, 1, 2, -INFINITY, -INFINITY}, 2, {{}, {.temperature = 1}, {}, {}}),
      testing::ElementsAre(kNoToken, kNoToken, 1, kNoToken));
}

TEST_P(Sample, NeverDrawsATokenOfMinusInfinity) {
  std::vector<double> logits(5000, -INFINITY);
  logits[77] = logits[4000] = -3;
  for (const Sampling& s : {Sampling{.temperature = 5},
                            {.top_k = 40, .temperature = 0.5F},
                            {.top_p = 0.99F, .temperature = 1}}) {
    const std::vector<double> tokens = draw(logits, 5000, std::vector(50, s));
    EXPECT_THAT(std::set(tokens.begin(), tokens.end()), testing::ElementsAre(77, 4000));
  }
}

TEST_P(Sample, FrequenciesMatchTheFilteredDistribution) {
  constexpr int kDraws = 20000;  // More than one launch takes.
  std::vector<double> logits = rounded(DType::kF32, random_.normals(70, 1.5));
  logits[3] = logits[40] = logits[69] = 2;  // A tie, which filters keep or drop whole.
  for (const Sampling& s : {Sampling{.temperature = 1},
                            {.temperature = 0.4F, .seed = 5},
                            {.top_k = 6, .temperature = 3},
                            {.top_p = 0.7F, .temperature = 2},
                            {.min_p = 0.1F, .temperature = 1},
                            {.top_k = 20, .top_p = 0.9F, .min_p = 0.02F, .temperature = 0.8F}}) {
    const std::vector<double> tokens = draw(logits, 70, std::vector(kDraws, s));
    const std::vector<double> p = distribution(logits, s);
    for (int token = 0; token < 70; ++token) {
      const double expected = kDraws * p[token];
      const double allowed = expected == 0 ? 0 : 5 * std::sqrt(expected) + 2;
      EXPECT_NEAR(std::ranges::count(tokens, token), expected, allowed) << token;
    }
  }
}

TEST_P(Sample, FiltersKeepExactlyTheirTokensInALargeVocabulary) {
  for (const int64_t vocab : {5000, 128256}) {
    const std::vector<double> logits = rounded(DType::kF32, random_.normals(vocab, 5));
    // So hot that the tokens which remain are equally likely, and each is drawn.
    for (Sampling s : {Sampling{.top_k = 12},
                       {.top_p = 0.2F},
                       {.top_p = 0},
                       {.min_p = 0.6F},
                       {.top_k = 2000, .top_p = 0.2F},
                       {.top_k = 40, .top_p = 0.5F, .min_p = 0.5F}}) {
      s.temperature = 1e30F;
      const std::vector<double> p = distribution(logits, s);
      std::vector<double> kept;
      for (int token = 0; token < vocab; ++token) {
        if (p[token] > 0) kept.push_back(token);
      }
      std::vector<double> drawn = draw(logits, vocab, std::vector(12 * kept.size(), s));
      std::ranges::sort(drawn);
      drawn.erase(std::unique(drawn.begin(), drawn.end()), drawn.end());
      EXPECT_EQ(drawn, kept) << vocab << " " << s.top_k << " " << s.top_p << " " << s.min_p;
    }
  }
}

// A GPU treats up to 256 remaining tokens in another way than more.
TEST_P(Sample, TopKKeepsAnyNumberOfTies) {
  constexpr int kVocab = 40000, kStride = 131;
  const Sampling settings{.top_k = 5, .top_p = 0.9F, .temperature = 1e30F};
  for (const int ties : {5, 255, 256, 257, 300}) {
    std::vector<double> logits = rounded(DType::kF32, random_.normals(kVocab));
    std::set<double> kept;
    for (int token = 7; token < ties * kStride; token += kStride) {
      logits[token] = 9;
      kept.insert(token);
    }
    const std::vector<double> drawn = draw(logits, kVocab, std::vector(16 * ties, settings));
    EXPECT_EQ(std::set(drawn.begin(), drawn.end()), kept) << ties;
  }
}

TEST_P(Sample, TheSeedSelectsTheDraws) {
  const std::vector<double> logits = random_.normals(3000);
  const auto draws = [&](uint64_t seed) {
    return draw(logits, 3000, std::vector(16, Sampling{.temperature = 1, .seed = seed}));
  };
  EXPECT_EQ(draws(7), draws(7));
  EXPECT_NE(draws(7), draws(7 + (uint64_t{1} << 32)));
}

TEST_P(Sample, ATinyTemperatureIsGreedy) {
  EXPECT_THAT(draw({1e30, 3e38, -3e38}, 3, {{.temperature = 1e-30F}}), testing::ElementsAre(1));
}

TEST(Sampling, RejectsSettingsOutOfRange) {
  EXPECT_THAT([] { check_sampling({.top_k = -1}); }, Rejects("top_k is -1"));
  EXPECT_THAT([] { check_sampling({.top_p = 1.5F}); }, Rejects("top_p is 1.5"));
  EXPECT_THAT([] { check_sampling({.min_p = NAN}); }, Rejects("min_p is nan"));
  EXPECT_THAT([] { check_sampling({.temperature = INFINITY}); }, Rejects("temperature is inf"));
}

}  // namespace
}  // namespace qmill::test
