// What only large products reach in the wgmma kernel: wide tiles, clusters, results that leave
// through the stages of the activations, and bf16 operands at every width.
#include <span>
#include <vector>

#include "base/float16.h"
#include "base/integer.h"
#include "plan/matmul_wgmma.h"
#include "support/gpus.h"
#include "support/matmul_fixture.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

/// A shape, and the plan that it has on an H100.
struct WideShape {
  int64_t rows;
  int64_t tokens;
  int64_t cols;
  int tile_tokens;
  int cluster;
  bool split;
};

/// In the last five, some tiles of 256 are multiplied at a width of 192, 64 or 128.
constexpr WideShape kShapes[] = {
    {16896, 30, 512, 32, 1, false},   {16896, 60, 512, 64, 1, false},
    {16896, 120, 512, 128, 2, false}, {8720, 620, 768, 128, 1, false},
    {9216, 1024, 4096, 256, 2, true}, {9104, 1024, 4096, 256, 2, true},
    {9088, 1024, 4096, 256, 1, true}, {69888, 1030, 256, 128, 2, false},
    {16896, 180, 512, 256, 2, false}, {8720, 520, 768, 256, 1, false},
    {7168, 560, 4096, 256, 2, true},  {4352, 4100, 2048, 256, 2, true},
    {4352, 4200, 2048, 256, 2, true}};

TEST(MatmulPlan, TheWideTestsReachEachKindOfTile) {
  for (const Format format : {Format::kQ4_K, Format::kBF16}) {
    for (const WideShape& shape : kShapes) {
      const Weight weight{format, shape.rows, shape.cols, Device::cuda()};
      const WgmmaPlan plan = plan_wgmma({shape.tokens, shape.cols, {&weight, 1}}, kH100);
      SCOPED_TRACE(testing::Message() << format << ", " << shape.rows << " rows: " << plan);
      EXPECT_EQ(plan.tile_tokens, shape.tile_tokens);
      EXPECT_EQ(plan.cluster, shape.cluster);
      EXPECT_EQ(plan.schedule.split_tiles() > 0, shape.split);
    }
  }
}

class MatmulWide : public MatmulFixture {};

INSTANTIATE_TEST_SUITE_P(, MatmulWide,
                         testing::Combine(testing::Values(kCudaWgmma),
                                          testing::Values(Format::kQ4_K, Format::kBF16)),
                         MatmulFixture::name);

TEST_P(MatmulWide, SixteenBitResultsMatch) {
  for (const WideShape& shape : kShapes) {
    for (const bool gated : {false, true}) {
      check({.weights = {{format(), shape.rows}},
             .tokens = shape.tokens,
             .cols = shape.cols,
             .x_type = DType::kBF16,
             .y_type = shape.cluster == 1 ? DType::kF16 : DType::kBF16,
             .norm = gated && shape.split,
             .bias = gated,
             .gate = gated ? Activation::kSilu : Activation::kNone,
             .y_placement = {8, 24}});
    }
  }
}

TEST_P(MatmulWide, NoTileReachesTheNextWeightsResults) {
  for (const int64_t second : {128, 136}) {
    for (const Format last : {format(), Format::kQ6_K}) {
      check({.weights = {{format(), 4096}, {format(), second}, {last, 1000}},
             .tokens = 1500,
             .cols = 1024,
             .y_type = DType::kF16});
    }
  }
}

TEST_P(MatmulWide, RandomCasesMatch) {
  for_random_cases(
      8,
      [&](Random& random, uint64_t seed) {
        MatmulCase c{.seed = seed};
        c.gate = random.pick({Activation::kNone, Activation::kSilu});
        for (int left = c.gate == Activation::kNone ? random.count(1, 2) : 1; left > 0; --left) {
          const int multiple = random.pick({8, 256});
          c.weights.push_back({format(), round_up(random.integer(3000, 7000), multiple)});
        }
        c.tokens = random.integer(400, 1100);
        c.cols = 256 * random.integer(2, 12);
        c.x_type = random.pick({DType::kF16, DType::kBF16});
        c.y_type = random.pick({DType::kF16, DType::kBF16});
        c.bias = random.coin();
        c.y_placement = {8 * random.integer(0, 3), 8 * random.integer(0, 3)};
        check(c);
      },
      static_cast<uint64_t>(format()) * 1000000);
}

// Scaled into fp16, all but a token's first value would vanish.
TEST_P(MatmulWide, Bf16OperandsAreNotRounded) {
  if (format() != Format::kBF16) GTEST_SKIP() << "only BF16 weights keep their type";
  constexpr int kCols = 64;
  std::vector<BFloat16> row(kCols, BFloat16::from_float(1));
  row[0] = BFloat16::from_float(0);
  const DeviceWeight weight(ctx(), format(), 1, kCols, std::as_bytes(std::span(row)));
  std::vector<double> token(kCols, 1);
  token[0] = 0x1p60;
  const auto x = DeviceTensor::of(ctx(), DType::kBF16, {1, kCols}, token);
  const DeviceTensor y(ctx(), DType::kF32, {1, 1});
  const MatmulArgs args{
      .x = x.view(), .weights = {&weight.weight(), 1}, .y = y.view(), .path = MatmulPath::kWgmma};
  const GuardedBuffer workspace(ctx(), matmul_workspace_bytes(ctx(), args));
  matmul(ctx(), args, workspace.workspace());
  EXPECT_EQ(y.download()[0], kCols - 1);
}

}  // namespace
}  // namespace qmill::test
