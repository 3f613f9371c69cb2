// The matmul's inner loops in each instruction set that this processor has. The file needs little
// else of the library, so that `make test-arm` can cross-compile it quickly.
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "cpu/matmul/kernels.h"
#include "support/random.h"

namespace qmill::test {
namespace {

using cpu::kPanelRows;
using cpu::PerRow;

constexpr int64_t kCols = 512;
constexpr int64_t kRuns = kCols / cpu::Run::kValues;

/// One panel of random weights, and their values as [rows, cols].
struct Panel {
  template <class F>
  Panel(F, Random& random) : values(kPanelRows * kCols) {
    constexpr int64_t kBlocks = kCols / F::kValues;
    constexpr size_t kBlockWords = kBlocks * sizeof(cpu::PanelBlock<F>) / sizeof(float);
    constexpr float kOuterScale = OuterScaledFormat<F> ? 0.75F : 1;
    words.resize(kBlockWords + count_outer_scales<F>(kCols) * kPanelRows, kOuterScale);
    const std::vector<std::byte> blocks = random_blocks<F>(kPanelRows, kCols, random);
    for (int row = 0; row < kPanelRows; ++row) {
      for (int64_t i = 0; i < kBlocks; ++i) {
        const auto block = load_block<F>(blocks.data(), row * kBlocks + i);
        reinterpret_cast<cpu::PanelBlock<F>*>(words.data())[i].set(row, block);
        decode_block<F>(block, &values[row * kCols + i * F::kValues]);
      }
    }
    for (float& value : values) value *= kOuterScale;
  }

  std::vector<float> words, values;
};

/// Tokens in both of the forms that kernels read, with the same values in each.
struct Tokens {
  Tokens(const cpu::MatmulKernels& kernels, int count, Random& random)
      : values(count * kCols), runs(count * kRuns), tile{count, kCols, values.data(), runs.data()} {
    for (float& value : values) value = static_cast<float>(random.normal());
    for (int t = 0; t < count; ++t) {
      kernels.quantize(&values[t * kCols], kRuns, &runs[t], count);
      for (int64_t col = 0; col < kCols; ++col) {
        const cpu::Run& run = runs[col / cpu::Run::kValues * count + t];
        const auto codes = std::bit_cast<std::array<int8_t, cpu::Run::kValues>>(run.quads);
        const float rounded = run.step * static_cast<float>(codes[col % cpu::Run::kValues]);
        EXPECT_NEAR(rounded, values[t * kCols + col], 0.5001 * run.step);
        values[t * kCols + col] = rounded;
      }
    }
  }

  std::vector<float> values;
  std::vector<cpu::Run> runs;
  cpu::TokenTile tile;
};

/// An offset may cancel much of a scaled code, so the bound follows a row's largest weight.
void expect_products(const Panel& panel, const Tokens& tokens, const PerRow<float>* sums) {
  for (int t = 0; t < tokens.tile.tokens; ++t) {
    for (int row = 0; row < kPanelRows; ++row) {
      double exact = 0, largest = 0, size = 0;
      for (int64_t col = 0; col < kCols; ++col) {
        const double w = panel.values[row * kCols + col], x = tokens.values[t * kCols + col];
        exact += w * x;
        largest = std::max(largest, std::abs(w));
        size += std::abs(x);
      }
      ASSERT_NEAR(sums[t][row], exact, 8 * 0x1p-24 * largest * size) << t << ", " << row;
    }
  }
}

TEST(CpuKernels, EveryInstructionSetMultipliesEveryFormat) {
  Random random(1);
  const auto check = [&](Format format, const Panel& panel) {
    for (int isa = 0; isa <= static_cast<int>(cpu::best_isa()); ++isa) {
      const cpu::MatmulKernels& kernels = cpu::matmul_kernels(static_cast<cpu::Isa>(isa));
      for (const int count : {1, 7, 8, 16, 17, 31, 32}) {
        SCOPED_TRACE(testing::Message() << kernels.name << ", format " << static_cast<int>(format));
        const Tokens tokens(kernels, count, random);
        std::vector<PerRow<float>> sums(count);
        kernels.panel_kernel(format)(panel.words.data(), tokens.tile, sums.data());
        expect_products(panel, tokens, sums.data());
      }
    }
  };
  for_each_format<format::All>([&]<class F>(F f) { check(F::kFormat, Panel(f, random)); });
}

TEST(CpuKernels, ATokensSumsDoNotDependOnItsTile) {
  Random random(2);
  const cpu::MatmulKernels& kernels = cpu::matmul_kernels(cpu::best_isa());
  for_each_format<format::All>([&]<class F>(F f) {
    const Panel panel(f, random);
    const int count = random.count(2, cpu::TokenTile::kMaxTokens), last = count - 1;
    const Tokens tokens(kernels, count, random);
    std::vector<cpu::Run> own;
    for (int64_t run = 0; run < kRuns; ++run) own.push_back(tokens.runs[run * count + last]);
    std::vector<PerRow<float>> together(count), alone(1);
    const cpu::PanelKernel kernel = kernels.panel_kernel(F::kFormat);
    kernel(panel.words.data(), tokens.tile, together.data());
    kernel(panel.words.data(), {1, kCols, &tokens.values[last * kCols], own.data()}, alone.data());
    EXPECT_EQ(alone[0], together[last]) << "format " << static_cast<int>(F::kFormat);
  });
}

TEST(CpuKernels, EveryInstructionSetGatesAsTheFormulasDo) {
  Random random(3);
  for (int isa = 0; isa <= static_cast<int>(cpu::best_isa()); ++isa) {
    for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
      for (const double deviation : {0.0, 1e-3, 1.0, 5.0, 100.0, 1e15}) {
        cpu::StripRows rows;
        for (float& value : rows) value = static_cast<float>(deviation * random.normal());
        rows[0] = NAN;
        cpu::StripRows gated = rows;
        cpu::matmul_kernels(static_cast<cpu::Isa>(isa)).gate(activation, gated);
        EXPECT_TRUE(std::isnan(gated[0]));
        for (size_t i = 1; i < rows.size() / 2; ++i) {
          const double z = rows[2 * i], product = z * rows[2 * i + 1];
          const double inner = std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z);
          const double share =
              activation == Activation::kSilu ? 1 / (1 + std::exp(-z)) : (1 + std::tanh(inner)) / 2;
          // The exponential's error reaches the share a quarter as large, beside four roundings.
          ASSERT_NEAR(gated[i], product * share, (1e-7 + 4 * 0x1p-24) * std::abs(product)) << z;
        }
      }
    }
  }
}

#ifdef QMILL_EXPECT_NEON
TEST(CpuKernels, NeonIsChosen) { EXPECT_EQ(cpu::best_isa(), cpu::Isa::kNeon); }
#endif

}  // namespace
}  // namespace qmill::test
