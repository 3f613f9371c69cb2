// Products on Hopper's 8-bit tensor cores.
#include <bit>
#include <cmath>
#include <span>

#include "formats/tiled/layout.h"
#include "plan/matmul_wgmma8.h"
#include "support/gpus.h"
#include "support/matmul_fixture.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

constexpr MatmulKernel kCuda8Bit = {.name = "cuda_8bit",
                                    .device = Device::cuda(),
                                    .path = MatmulPath::kWgmma,
                                    .precision = Precision::kInt8};

OperandType chosen(Precision allowed, std::vector<Format> formats, int64_t tokens, int64_t cols,
                   int experts = 0, const DeviceInfo& device = kH100) {
  std::vector<Weight> weights;
  for (const Format format : formats) weights.push_back({format, 4096, cols, Device::cuda()});
  return choose_operands({tokens, cols, weights, experts}, allowed, MatmulPath::kAuto, device);
}

TEST(MatmulPlan, OperandsAreRoundedOnlyAsFarAsAllowedAndWhereThatGains) {
  using enum OperandType;
  constexpr Precision kNative = Precision::kNative, kAny = Precision::kInt8;
  constexpr Format kRows = Format::kF8_E4M3, kBlocks = Format::kF8_E4M3_128, kI8 = Format::kI8,
                   kQ4 = Format::kQ4_K;
  EXPECT_EQ(chosen(Precision::k16Bit, {kRows}, 2048, 4096), k16Bit);
  EXPECT_EQ(chosen(kNative, {kRows, kBlocks}, 2048, 4096), kFp8);
  EXPECT_EQ(chosen(kNative, {kRows, kQ4}, 2048, 4096), k16Bit);
  EXPECT_EQ(chosen(kNative, {kRows}, 16, 4096), k16Bit);
  EXPECT_EQ(chosen(kNative, {kRows}, 2048, 4096, 128), k16Bit);
  EXPECT_EQ(chosen(kNative, {kRows}, 2048, 4096, 8), kFp8);
  EXPECT_EQ(chosen(kNative, {kRows}, 2048, 4032), k16Bit);
  EXPECT_EQ(chosen(kNative, {kBlocks}, 2048, 896), k16Bit);
  EXPECT_EQ(chosen(kNative, {kI8}, 2048, 4096, 8), kInt8);
  EXPECT_EQ(chosen(kNative, {kI8, kRows}, 2048, 4096), k16Bit);
  EXPECT_EQ(chosen(kAny, {kRows}, 2048, 4096), kFp8);
  EXPECT_EQ(chosen(kAny, {kI8}, 2048, 4096), kInt8);
  EXPECT_EQ(chosen(kAny, {kRows, kQ4}, 2048, 4096), kRequantized);
  EXPECT_EQ(chosen(kAny, {kQ4}, 128, 4096), k16Bit);
  EXPECT_EQ(chosen(kAny, {kQ4}, 16384, 4096, 8), k16Bit);
  EXPECT_EQ(chosen(kAny, {kI8}, 2048, 1 << 18), k16Bit);  // The sums could overflow.
  EXPECT_EQ(chosen(kAny, {kRows}, 2048, 4096, 0, kA100), k16Bit);
}

TEST(MatmulPlan, EightBitPlansFitTheirKernel) {
  for_random_cases(300, [](Random& random, uint64_t) {
    const Weight weight{random.pick({Format::kF8_E4M3, Format::kF8_E4M3_128}),
                        random.integer(1, 30000), 256 * random.integer(1, 64), Device::cuda()};
    const int64_t tokens = random.integer(65, 5000);
    const WgmmaPlan plan = plan_wgmma8({tokens, weight.cols, {&weight, 1}}, kH100);
    EXPECT_TRUE(WgmmaPlan::may_stage_results(plan.tile_tokens));
    EXPECT_LE(plan.tile_tokens, widest_wgmma_tile(tokens));
    EXPECT_EQ(plan.weight_stage_bytes,
              WgmmaPlan::kPanelSlabs * tiled::shape_of(weight.format).tile_bytes());
    EXPECT_GE(plan.activation_stages, 3);
    EXPECT_LE(plan.shared_bytes(), kH100.shared_bytes);
  });
}

/// Leaves numbers that E4M3 holds exactly, so that the bound is that of the sums alone.
void make_whole(int64_t /*token*/, std::span<double> x) {
  for (double& value : x) value = std::round(2 * value);
}

class Matmul8Bit : public MatmulFixture {
 protected:
  bool is_fp8() const { return format() == Format::kF8_E4M3 || format() == Format::kF8_E4M3_128; }
};

INSTANTIATE_TEST_SUITE_P(, Matmul8Bit,
                         testing::Combine(testing::Values(kCuda8Bit),
                                          testing::Values(Format::kF8_E4M3, Format::kF8_E4M3_128,
                                                          Format::kI8, Format::kQ4_K)),
                         MatmulFixture::name);

TEST_P(Matmul8Bit, TileEdgesMatch) {
  for (const int64_t tokens : {65, 129, 257}) {
    for (const int64_t cols : {256, 512, 768, 1280}) {
      check({.weights = {{format(), 145}}, .tokens = tokens, .cols = cols, .edit_x = make_whole});
    }
  }
}

TEST_P(Matmul8Bit, WideAndSplitTilesMatch) {
  for (const auto& [rows, tokens, cols] :
       {std::tuple{9216, 1024, 4096}, {8720, 520, 768}, {7168, 560, 4096}, {4352, 4200, 2048}}) {
    check({.weights = {{format(), rows}},
           .tokens = tokens,
           .cols = cols,
           .y_type = DType::kF16,
           .gate = tokens == 560 ? Activation::kSilu : Activation::kNone,
           .edit_x = make_whole});
  }
}

TEST_P(Matmul8Bit, RandomOptionsMatch) {
  for_random_cases(30, [&](Random& random, uint64_t seed) {
    const auto type = [&] { return random.pick({DType::kF32, DType::kF16, DType::kBF16}); };
    MatmulCase c{.weights = {{format(), 2 * random.integer(1, 400)}},
                 .tokens = random.integer(65, 600),
                 .cols = whole_blocks(128 * random.integer(2, 12)),
                 .x_type = type(),
                 .y_type = type(),
                 .norm = random.coin(),
                 .bias = random.coin(),
                 .accumulate = random.coin(),
                 .x_placement = {random.pick({0, 1}), random.pick({0, 3})},
                 .seed = seed};
    if (random.coin()) {
      c.gate = Activation::kSilu;
    } else if (random.coin()) {
      const Format other = format() == Format::kQ4_K ? Format::kQ6_K : Format::kF8_E4M3;
      c.weights.push_back({format() == Format::kI8 ? format() : other, 70});
    }
    check(c);
  });
}

TEST_P(Matmul8Bit, OutliersAndTokensOfAnySizeMatch) {
  check({.weights = {{format(), 200}},
         .tokens = 100,
         .cols = 1024,
         .x_type = DType::kF32,
         .weight_scales = {0.05, 1e-3, 8},
         .edit_x = [](int64_t token, std::span<double> x) {
           constexpr double kSizes[] = {1, 0, 0x1p-40, 0x1p40};
           x[token * 37 % x.size()] *= 300;
           for (double& value : x) value *= kSizes[token % 4];
         }});
}

TEST_P(Matmul8Bit, RepeatsGiveTheSameBitsAndANanSpoilsOnlyItsToken) {
  const MatmulProblem problem({.weights = {{format(), 1000}}, .tokens = 300, .cols = 2048});
  MatmulCall call(ctx(), problem, kernel());
  EXPECT_THAT(describe_matmul(ctx(), call.args),
              testing::HasSubstr(is_fp8() ? "wgmma in FP8" : "wgmma in int8"));
  call.enqueue();
  const std::vector<double> first = call.y.download();
  std::vector<double> x = problem.x();
  x[5] = NAN;
  x[2048 + 5] = INFINITY;
  call.x.upload(x);
  for (int repeat = 0; repeat < 3; ++repeat) call.enqueue();
  const std::vector<double> y = call.y.download();
  EXPECT_TRUE(std::all_of(y.begin(), y.begin() + 2000, [](double v) { return std::isnan(v); }));
  EXPECT_TRUE(std::equal(y.begin() + 2000, y.end(), first.begin() + 2000));
}

TEST_P(Matmul8Bit, EightBitWeightsKeepTheirPathBesideOthers) {
  MatmulKernel native = kernel();
  native.precision = Precision::kNative;
  const MatmulProblem problem({.weights = {{format(), 300}, {Format::kF16, 40}, {format(), 130}},
                               .tokens = 200,
                               .cols = 512,
                               .edit_x = make_whole});
  MatmulCall call(ctx(), problem, native);
  EXPECT_EQ(call.arithmetic().fp8, is_fp8());
  EXPECT_EQ(call.arithmetic().int8, format() == Format::kI8);
  call.enqueue();
  EXPECT_TRUE(matches_reference(problem, call.arithmetic(), call.y.download()));
}

class MatmulRequantized : public MatmulFixture {};

INSTANTIATE_TEST_SUITE_P(, MatmulRequantized,
                         testing::Combine(testing::Values(kCuda8Bit),
                                          testing::ValuesIn(all_formats())),
                         MatmulFixture::name);

TEST_P(MatmulRequantized, ShortTilesAndOddStepsMatch) {
  for (const int64_t cols : {64, 288, 2496})
    check({.weights = {{format(), 70}}, .tokens = 70, .cols = whole_blocks(cols)});
}

}  // namespace
}  // namespace qmill::test
