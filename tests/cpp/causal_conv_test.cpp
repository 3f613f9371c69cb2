#include <cmath>
#include <vector>

#include "qmill/recurrence.h"
#include "support/device_test.h"
#include "support/random_cases.h"
#include "support/recurrent_batch.h"

namespace qmill::test {
namespace {

class CausalConv : public DeviceTest {
 protected:
  void check(const BatchShape& batch, int width, bool with_bias, Random random = Random(1),
             bool silu = false) {
    SCOPED_TRACE(testing::Message() << batch << "; width " << width);
    const int64_t channels = batch.channels, kept = width - 1;
    const auto x = batch.random_tokens(random, channels);
    const auto weight = rounded(batch.dtype, random.normals(channels * width));
    const auto bias = rounded(batch.dtype, random.normals(with_bias ? channels : 0));
    const auto before = batch.random_states(random, kept * channels);

    Expected outputs{std::vector(x.size(), kUnwritten)}, after{before};
    const std::vector<int64_t> first_rows = batch.first_rows();
    for (int b = 0; b < batch.size(); ++b) {
      for (int c = 0; c < channels && !batch.skipped(b); ++c) {
        const auto at = [&](int64_t t) { return (first_rows[b] + t) * channels + c; };
        const auto slot = [&](int64_t j) { return (batch.slot(b) * kept + j) * channels + c; };
        const auto input = [&](int64_t t) {
          return t >= 0 ? x[at(t)] : batch.resumes(b) ? before[slot(t + kept)] : 0;
        };
        for (int t = 0; t < batch.lengths[b]; ++t) {
          double sum = with_bias ? bias[c] : 0, size = std::abs(sum);
          for (int j = 0; j < width; ++j) {
            const double term = weight[c * width + j] * input(t - kept + j);
            sum += term;
            size += std::abs(term);
          }
          // SiLU has a slope of at most 1.1, and adds a few roundings of its own.
          const int roundings = width + 1 + (silu ? 8 : 0);
          if (silu) sum /= 1 + std::exp(-sum);
          outputs.set(at(t), sum, roundings * 0x1p-24 * size, batch.dtype);
        }
        for (int j = 0; j < kept; ++j) after.values[slot(j)] = input(batch.kept(b) - kept + j);
      }
    }

    BatchTensors tensors(ctx(), batch);
    const DeviceTensor out(ctx(), batch.dtype, batch.shape(channels), batch.placement);
    const auto state = DeviceTensor::of(ctx(), DType::kF32, {batch.slot_count(), kept, channels},
                                        before, batch.placement);
    causal_conv(ctx(), {.sequences = tensors.sequences(),
                        .x = tensors.add(batch.shape(channels), x),
                        .weight = tensors.add({channels, width}, weight),
                        .bias = tensors.add({channels}, bias),
                        .state = state.view(),
                        .out = out.view(),
                        .silu = silu,
                        .drafts = tensors.integers(batch.drafts)});
    EXPECT_EQ(outputs.first_miss(out.download()), -1);
    EXPECT_EQ(after.first_miss(state.download()), -1);
  }
};
QMILL_TEST_ON_EVERY_DEVICE(CausalConv);

TEST_P(CausalConv, SiluAndDraftsMatchReference) {
  for_random_cases(60, [&](Random& random, uint64_t seed) {
    BatchShape batch = BatchShape::random(random);
    if (random.coin()) batch.draw_drafts(random);
    check(batch, random.pick({1, 4, 4, 8}), random.coin(), Random(seed), true);
  });
}

TEST_P(CausalConv, RandomCallsMatchReference) {
  for_random_cases(160, [&](Random& random, uint64_t seed) {
    const BatchShape batch = BatchShape::random(random);
    check(batch, static_cast<int>(1 + seed % CausalConvArgs::kMaxWidth), random.coin(), random);
  });
}

TEST_P(CausalConv, NoTokensAndSeventyThousandMatchReference) {
  for (const BatchShape& batch : BatchShape::extremes()) check(batch, 4, true);
}

TEST_P(CausalConv, SequencesShorterThanTheStateOrNearARunsEndMatchReference) {
  for (const int resumed : {0, 1}) {
    check({.lengths = {0, 1, 2, 3, 15, 16, 17, 18, 33},
           .packed = true,
           .resumed = std::vector(9, resumed),
           .dtype = DType::kBF16},
          4, true);
  }
}

TEST_P(CausalConv, BadArgumentsAreNamed) {
  const DeviceTensor x(ctx(), DType::kF32, {1, 5, 8}), out(ctx(), DType::kF32, {1, 5, 8});
  const DeviceTensor weight(ctx(), DType::kF32, {8, 9}), state(ctx(), DType::kF32, {1, 3, 8});
  const auto call = [&](int width, const DeviceTensor& to) {
    causal_conv(ctx(), {.x = x.view(),
                        .weight = weight.view().slice(1, 0, width),
                        .state = state.view(),
                        .out = to.view()});
  };
  EXPECT_THAT([&] { call(9, out); }, Rejects("width must be from 1 to 8"));
  EXPECT_THAT([&] { call(3, out); }, Rejects("state is f32[1, 3, 8]"));
  EXPECT_THAT([&] { call(4, x); }, Rejects("out overlaps x"));
}

}  // namespace
}  // namespace qmill::test
