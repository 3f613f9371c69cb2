// What depends on the format: unpacking, the edges of tiles, work splits and the range of scales.
#include <utility>

#include "runtime/context_state.h"
#include "support/matmul_fixture.h"

namespace qmill::test {
namespace {

class MatmulFormats : public MatmulFixture {
 protected:
  /// On Turing, IQ1's codebook takes half of a streaming block's shared memory. That leaves no room
  /// for the longest rows, or for a second such codebook.
  bool crowded() const {
    return kernel().path == MatmulPath::kStream && ctx().state().cuda->info().turing &&
           (format() == Format::kIQ1_S || format() == Format::kIQ1_M);
  }
};

INSTANTIATE_TEST_SUITE_P(, MatmulFormats,
                         testing::Combine(testing::Values(kCpuBest, kCpuPortable, kCudaStream,
                                                          kCudaWgmma, kCudaInt8),
                                          testing::ValuesIn(all_formats())),
                         MatmulFixture::name);

TEST_P(MatmulFormats, WholeTilesMatch) {
  for (const int64_t tokens : {1, 8, 16, 32, 64, 128, 256}) {
    check({.weights = {{format(), 128}}, .tokens = tokens, .cols = 512});
  }
}

TEST_P(MatmulFormats, PartialTilesMatch) {
  for (const auto& [tokens, rows] :
       {std::pair{7, 1}, {9, 15}, {17, 17}, {33, 127}, {65, 129}, {129, 47}, {257, 257}}) {
    check({.weights = {{format(), rows}}, .tokens = tokens, .cols = 256});
  }
}

TEST_P(MatmulFormats, RowsMayEndOnAnyBlock) {
  int64_t last = 0;
  for (const int64_t wanted : {1, 63, 65, 160, 224, 257, 576, 1280}) {
    const int64_t cols = whole_blocks(wanted);
    if (std::exchange(last, cols) == cols) continue;
    for (const int64_t tokens : {1, 9}) {
      check({.weights = {{format(), 33}}, .tokens = tokens, .cols = cols});
    }
  }
}

TEST_P(MatmulFormats, FewLongRowsMatch) {
  for (const int64_t tokens : {2, 8}) {
    check({.weights = {{format(), 18}}, .tokens = tokens, .cols = crowded() ? 13056 : 14336});
  }
  check({.weights = {{format(), 140}}, .tokens = 40, .cols = whole_blocks(4096 + 32)});
}

// Every ring goes round many times, with the weights in L2 and all multiprocessors busy.
TEST_P(MatmulFormats, LongFullGridsMatch) {
  if (kernel().path != MatmulPath::kWgmma) GTEST_SKIP() << "for the wgmma kernel's rings";
  check({.weights = {{format(), 2048}}, .tokens = 2048, .cols = 2048, .y_type = DType::kF16});
}

TEST_P(MatmulFormats, ManyRowsMatch) {
  check({.weights = {{format(), 2500}}, .tokens = 3, .cols = 768, .norm = true});
}

TEST_P(MatmulFormats, OneProductTakesFormatsWithOtherCodebooks) {
  check({.weights = {{Format::kIQ2_XS, 20}, {format(), 33}, {Format::kIQ3_S, 17}},
         .tokens = 2,
         .cols = 512});
  const Format other = crowded() ? Format::kIQ2_S : Format::kIQ1_M;
  check({.weights = {{format(), 33}, {format(), 16}, {other, 17}}, .tokens = 9, .cols = 512});
}

TEST_P(MatmulFormats, TinyAndSubnormalScalesKeepTheirPrecision) {
  for (const double scale : {1e-3, 1e-4, 3e-6}) {
    check({.weights = {{format(), 48}}, .tokens = 5, .weight_scales = {scale}});
  }
}

TEST_P(MatmulFormats, RowsOfVeryDifferentSizeEachMatch) {
  check({.weights = {{format(), 64}}, .tokens = 5, .weight_scales = {1e-4, 100, 0, 1, 1e-2}});
}

TEST_P(MatmulFormats, WeightsBeyondTheRangeOfFp16Match) {
  const double scale = format() == Format::kF16 ? 1e4 : 2e4;  // Block formats' values pass 65504.
  check({.weights = {{format(), 48}}, .tokens = 5, .weight_scales = {scale}});
  if (format() == Format::kF32 || format() == Format::kBF16) {
    check({.weights = {{format(), 48}}, .tokens = 5, .weight_scales = {1e10, 1e-10}});
  }
}

// The wgmma kernel multiplies these by BF16 weights without converting either.
TEST_P(MatmulFormats, Bf16ActivationsMatch) {
  std::vector<double> scales = {1e-3, 1, 50};
  if (format() == Format::kBF16) scales = {1e10, 1, 1e-10};
  for (const int64_t tokens : {9, 30, 64, 130}) {
    check({.weights = {{format(), 40}, {format(), 130}},
           .tokens = tokens,
           .cols = whole_blocks(328),
           .x_type = DType::kBF16,
           .weight_scales = scales});
  }
}

TEST_P(MatmulFormats, EqualLargeActivationsOverflowNoSum) {
  for (const int64_t tokens : {1, 64}) {
    check({.weights = {{format(), 48}},
           .tokens = tokens,
           .cols = 512,
           .edit_x = [](int64_t, std::span<double> x) { std::fill_n(&x[64], 32, 3000); }});
  }
}

}  // namespace
}  // namespace qmill::test
