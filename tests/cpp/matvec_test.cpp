// The kernel for one token: its plans on the host, and products long enough to go round its rings.
#include "plan/matvec.h"

#include <cmath>

#include "formats/list.h"
#include "formats/tiled/shape.h"
#include "plan/matmul_stream.h"
#include "support/gpus.h"
#include "support/matmul_fixture.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

testing::AssertionResult covers_and_fits(const MatvecPlan& plan, const MatmulShape& shape,
                                         const DeviceInfo& device) {
  const int summed = plan.summed.value(), run = plan.run_tiles.value();
  const int64_t outputs = int64_t{plan.outputs - 1} * plan.group_blocks.value() + plan.full_blocks;
  const int tiles = plan.outputs * summed * plan.slab_tiles.value();
  const int used_bytes = plan.shared.tile_scales + 4 * summed * plan.slab_tiles.value();
  if (outputs * summed * plan.groups != shape.tokens * shape.row_groups(tiled::kSlabRows))
    return testing::AssertionFailure() << "the blocks miss some slabs of " << plan;
  if (plan.warps * run < tiles || plan.warps > MatvecPlan::kWarps ||
      run > MatvecPlan::kMaxRunTiles || plan.outputs * summed > MatvecPlan::kMaxStrips) {
    return testing::AssertionFailure() << "the warps cannot take the tiles of " << plan;
  }
  if (used_bytes > plan.shared_bytes || plan.shared_bytes > device.shared_bytes)
    return testing::AssertionFailure() << "shared memory cannot hold " << plan;
  return testing::AssertionSuccess();
}

TEST(MatvecPlan, CoversTheProductAndFitsTheGpu) {
  constexpr int kExperts = 256;
  for (const DeviceInfo& device : kGpus) {
    int planned = 0;
    for (uint64_t seed = 0; seed < 2000; ++seed) {
      Random random(seed);
      const Weight weight{formats()[random.bits() % formats().size()].format,
                          random.integer(1, 9000), 256 * random.integer(1, random.pick({4, 32})),
                          Device::cuda()};
      const int used = random.count(1, 40);
      const ExpertUses uses =
          random.pick<ExpertUses>({{used, 1}, {used, used}, {used, used, true}});
      const bool dense = random.coin();
      const MatmulShape shape{dense ? 1 : used * random.integer(1, kExperts / used),
                              weight.cols,
                              {&weight, 1},
                              dense ? 0 : kExperts};
      const auto plan = plan_matvec(shape, dense ? ExpertUses{} : uses, MatmulPath::kAuto, device);
      if (!plan) continue;
      ++planned;
      ASSERT_TRUE(covers_and_fits(*plan, shape, device)) << "seed " << seed;
    }
    EXPECT_GT(planned, 1000);
  }
}

// A block with half of the work could end before the next kernel may start. Its multiprocessor
// would then get two blocks of that kernel and of each one after it.
TEST(MatvecPlan, TheNextKernelStartsBeforeTheSmallestBlockEnds) {
  const auto held_share = [](int64_t rows) {
    const Weight weight{Format::kIQ4_XS, rows, 14336, Device::cuda()};
    const MatvecPlan plan =
        plan_matvec({1, weight.cols, {&weight, 1}}, {}, MatmulPath::kAuto, kH100).value();
    return 1.0 * plan.hold_tiles / plan.run_tiles.value();
  };
  const int64_t wave = int64_t{kH100.multiprocessors} * tiled::kSlabRows;
  EXPECT_LT(held_share(2 * wave - tiled::kSlabRows), 0.4);
  EXPECT_GT(held_share(2 * wave), 0.5);
}

TEST(MatvecPlan, LeavesToTheStreamingKernelWhatNeedsAWholeMultiprocessor) {
  const Weight down{Format::kQ4_K, 8192, 28672, Device::cuda()};  // Llama 3 70B's.
  const MatmulShape shape{1, down.cols, {&down, 1}};
  EXPECT_FALSE(plan_matvec(shape, {}, MatmulPath::kAuto, kH100));
  EXPECT_EQ(plan_stream(shape, MatmulPath::kAuto, kH100).value().shared_bytes,
            kH100.half_shared_bytes());
}

// Such a product needs no workspace, and a workspace must also serve fewer tokens.
TEST(MatvecPlan, ExpertsThatFitDoSoWithAnyNumberOfTokens) {
  constexpr int kExperts = 128, kUsed = 8;
  for (const DeviceInfo& device : kGpus) {
    for (const int rows : {768, 2000, 14336, 50000}) {
      for (int64_t cols = 256; cols < 100000; cols += 1024) {
        const Weight weight{Format::kQ4_K, rows, cols, Device::cuda()};
        const auto fits = [&](int64_t slots) {
          return plan_matvec({slots, cols, {&weight, 1}, kExperts}, {kUsed}, MatmulPath::kAuto,
                             device)
              .has_value();
        };
        for (int64_t slots = kUsed; slots < kExperts; slots += kUsed)
          ASSERT_EQ(fits(slots), fits(kExperts)) << slots << " slots of " << rows << " x " << cols;
        EXPECT_TRUE(fits(kUsed) || cols > 14336) << rows << " x " << cols;
      }
    }
  }
}

class Matvec : public MatmulFixture {};

INSTANTIATE_TEST_SUITE_P(, Matvec,
                         testing::Combine(testing::Values(kCudaStream),
                                          testing::Values(Format::kQ4_K)),
                         MatmulFixture::name);

// The kernel adds up the codes' products and the offsets' apart, and here those nearly cancel.
TEST_P(Matvec, ActivationsOfOneSignMatchInEveryFormat) {
  const auto positive = [](int64_t /*token*/, std::span<double> x) {
    for (double& value : x) value = std::exp(2 * value);
  };
  const auto level = [](int64_t /*token*/, std::span<double> x) {
    for (double& value : x) value += 100;
  };
  for (const FormatInfo& info : formats()) {
    check({.weights = {{info.format, 48}}, .cols = 8192, .edit_x = positive});
    check({.weights = {{info.format, 48}}, .cols = 8192, .edit_x = level});
  }
}

TEST_P(Matvec, RandomCasesMatch) {
  for_random_cases(100, [&](Random& random, uint64_t seed) {
    MatmulCase c{.cols = random.integer(1, random.pick({700, 5000, 10000})),
                 .x_type = random_float_type(random),
                 .y_type = random_float_type(random),
                 .norm = random.coin(),
                 .bias = random.integer(0, 3) == 0,
                 .gate = random.pick({Activation::kNone, Activation::kNone, Activation::kSilu,
                                      Activation::kGeluTanh}),
                 .accumulate = random.integer(0, 2) == 0,
                 .x_placement = random_placement(random),
                 .y_placement = random_placement(random),
                 .seed = seed};
    const bool gated = c.gate != Activation::kNone;
    // On Turing, two of the large codebooks would not fit together.
    const FormatInfo& any = formats()[random.bits() % formats().size()];
    const int64_t step = gated || random.coin() ? 2 : 1;
    for (int64_t left = gated ? 1 : random.integer(1, 3); left > 0; --left)
      c.weights.push_back(
          {left == 2 ? format() : any.format, step * random.integer(1, random.pick({100, 6000}))});
    c.cols = round_up(c.cols, c.weights.size() > 1 ? tiled::kTileCols : any.block_values);
    check(c);
  });
}

}  // namespace
}  // namespace qmill::test
