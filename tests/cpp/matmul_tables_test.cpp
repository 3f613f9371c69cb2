// The copies of codebooks and of level pairs in shared memory, which only large products get.
#include <set>
#include <vector>

#include "formats/tiled/layout.h"
#include "plan/matmul_stream.h"
#include "plan/matmul_wgmma.h"
#include "support/gpus.h"
#include "support/matmul_fixture.h"

namespace qmill::test {
namespace {

constexpr Format kFormats[] = {Format::kIQ4_NL, Format::kIQ4_XS,  Format::kMXFP4,  Format::kIQ3_XXS,
                               Format::kIQ3_S,  Format::kIQ2_XXS, Format::kIQ2_XS, Format::kIQ2_S,
                               Format::kIQ1_S,  Format::kIQ1_M};

/// On an H100, a streaming block has from 1 to 128 tiles of these.
constexpr int64_t kRows = 2112;
constexpr std::pair<int64_t, int64_t> kShapes[] = {
    {kRows, 256},  {kRows, 512},      {kRows, 1024},     {kRows, 2048},
    {kRows, 4096}, {4 * kRows, 2048}, {8 * kRows, 2048}, {8 * kRows, 4096}};

TEST(MatmulPlan, TheTableTestsReachEachNumberOfCopies) {
  const auto reached = [](Format format) {
    std::set<int> copies;
    for (const auto& [rows, cols] : kShapes) {
      const Weight weight{format, rows, cols, Device::cuda()};
      copies.insert(plan_stream({1, cols, {&weight, 1}}, MatmulPath::kStream, kH100)->table_copies);
    }
    return copies;
  };
  EXPECT_EQ(reached(Format::kIQ1_S), (std::set{1, 2, 4}));
  EXPECT_EQ(reached(Format::kIQ2_XXS), (std::set{1, 2, 4, 8}));
  EXPECT_EQ(reached(Format::kIQ3_S), (std::set{2, 4, 8, 16}));
  EXPECT_EQ(reached(Format::kIQ4_NL), (std::set{1, 32}));
  EXPECT_EQ(reached(Format::kQ4_K), std::set{1});
}

TEST(MatmulPlan, TheTableTestsGiveMixedFormatsCopies) {
  const auto copies = [](Format first, Format second) {
    const Weight weights[] = {{first, 1000, 4096, Device::cuda()},
                              {second, 8 * kRows, 4096, Device::cuda()}};
    return plan_stream({9, 4096, weights}, MatmulPath::kStream, kH100).value().table_copies;
  };
  EXPECT_EQ(copies(Format::kIQ4_NL, Format::kMXFP4), 32);
  EXPECT_EQ(copies(Format::kIQ4_NL, Format::kIQ3_XXS), 32);  // More than the second can use.
  EXPECT_EQ(copies(Format::kIQ3_S, Format::kIQ2_XXS), 16);   // Likewise.
}

TEST(MatmulPlan, ALargeCodebookTakesWholeMultiprocessors) {
  const auto plan = [](Format format, int64_t tokens, int64_t rows = 14336) {
    const Weight weight{format, rows, 4096, Device::cuda()};
    return plan_stream({tokens, weight.cols, {&weight, 1}}, MatmulPath::kAuto, kH100);
  };
  EXPECT_EQ(plan(Format::kIQ2_XXS, 1).value().shared_bytes, kH100.half_shared_bytes());
  EXPECT_EQ(plan(Format::kIQ2_S, 1).value().shared_bytes, kH100.shared_bytes);
  EXPECT_EQ(plan(Format::kIQ2_S, 1, 4096).value().shared_bytes, kH100.half_shared_bytes());
  // Beside 16 tokens, only a small one has room for a copy for each reader.
  EXPECT_EQ(plan(Format::kIQ2_XXS, 16).value().table_copies, 8);
  EXPECT_FALSE(plan(Format::kIQ2_S, 16));
  const Weight weight{Format::kIQ2_S, 14336, 4096, Device::cuda()};
  EXPECT_EQ(plan_wgmma({16, weight.cols, {&weight, 1}}, kH100).codebook_copies, 8);
}

TEST(MatmulPlan, LevelPairsTakeNoWarpsSlots) {
  const Weight weight{Format::kIQ4_NL, 14336, 4096, Device::cuda()};
  const auto plan = [&](int64_t tokens) {
    return plan_stream({tokens, weight.cols, {&weight, 1}}, MatmulPath::kAuto, kH100).value();
  };
  EXPECT_EQ(plan(1).warps, StreamPlan::kWarps);
  EXPECT_EQ(plan(1).shared.activations, plan(1).shared.tables);
  EXPECT_EQ(plan(2).shared_bytes, kH100.half_shared_bytes());
  EXPECT_EQ(plan(16).table_copies, tiled::kLanes);
}

class MatmulTables : public MatmulFixture {};

INSTANTIATE_TEST_SUITE_P(, MatmulTables,
                         testing::Combine(testing::Values(kCudaStream, kCudaWgmma),
                                          testing::ValuesIn(kFormats)),
                         MatmulFixture::name);

TEST_P(MatmulTables, EachNumberOfCopiesMatches) {
  for (const auto& [rows, cols] : kShapes) {
    for (const int64_t tokens : {1, 16})
      check({.weights = {{format(), rows}}, .tokens = tokens, .cols = cols});
  }
}

TEST_P(MatmulTables, FormatsThatShareABlockKeepTheirOwn) {
  for (const Format other : {Format::kIQ4_NL, Format::kIQ2_XXS, Format::kIQ3_S, Format::kQ4_K}) {
    check({.weights = {{other, 1000}, {format(), 8 * kRows}}, .tokens = 9, .cols = 4096});
    check({.weights = {{other, 1000}, {format(), 2 * kRows}, {other, 1000}},
           .tokens = 9,
           .cols = 4096});
  }
}

}  // namespace
}  // namespace qmill::test
