// FP8, int8 and NVFP4 weights with their outer scales.
#include "qmill/scaled.h"

#include <array>
#include <cmath>
#include <deque>

#include "formats/tiled/layout.h"
#include "formats/tiled/repack.h"
#include "support/matmul_fixture.h"
#include "support/random_cases.h"
#include "support/reference_decode.h"

namespace qmill::test {
namespace {

/// Random rows of blocks, with a scale for each `block_rows` x `block_cols`.
struct ScaledLayer {
  ScaledLayer(Random& random, Format own_format, int64_t row_count, int64_t col_count, int64_t down,
              int64_t across)
      : format(own_format),
        rows(row_count),
        cols(col_count),
        block_rows(down),
        block_cols(across),
        codes(random_blocks(format, rows, cols, random, 60)),
        scales(ceil_div(rows, down) * ceil_div(cols, across)),
        values(reference_decode(format, codes).values) {
    const double size = random.pick({1e-20, 1e-4, 1e3});
    for (float& scale : scales) scale = static_cast<float>(size * std::exp2(random.uniform(-6, 0)));
    for (int64_t i = 0; i < rows * cols; ++i)
      values[i] *= scales[i / cols / down * ceil_div(cols, across) + i % cols / across];
  }

  ScaledTensors tensors() {
    const auto matrix = [](auto& data, DType type, int64_t lines) {
      return TensorView::contiguous(data.data(), type, {}, {lines, std::ssize(data) / lines});
    };
    return {.format = format,
            .codes = matrix(codes, DType::kU8, rows),
            .scales = matrix(scales, DType::kF32, ceil_div(rows, block_rows)),
            .block_rows = block_rows,
            .block_cols = block_cols};
  }

  Format format;
  int64_t rows, cols, block_rows, block_cols;
  std::vector<std::byte> codes;
  std::vector<float> scales;
  std::vector<double> values;
};

class Scaled : public MatmulFixture {
 protected:
  /// Two that agree in all but their values.
  std::array<ScaledLayer, 2> random_layers(Random& random) const {
    const int64_t rows = random.pick({1, 17, 140});
    const int64_t cols = whole_blocks(random.pick({3, 129, 320, 449, 1088}));
    const int64_t down = random.pick({1, 128, 1000});
    const int64_t across = format() == Format::kF8_E4M3 ? random.pick({128, 128, 256, 2000}) : cols;
    return {ScaledLayer(random, format(), rows, cols, down, across),
            ScaledLayer(random, format(), rows, cols, down, across)};
  }

  Weight allocated(Weight weight) {
    weight.data = buffers_.emplace_back(ctx(), packed_bytes(weight)).data();
    synchronize(ctx());
    return weight;
  }

  void TearDown() override {
    buffers_.clear();
    MatmulFixture::TearDown();
  }

 private:
  std::deque<GuardedBuffer> buffers_;
};

INSTANTIATE_TEST_SUITE_P(
    , Scaled,
    testing::Combine(testing::Values(kCpuBest, kCudaStream, kCudaWgmma, kCudaInt8),
                     testing::Values(Format::kF8_E4M3, Format::kI8, Format::kNVFP4)),
    MatmulFixture::name);

// Activations are -1, 0 or 1, which 8 bits hold exactly.
TEST_P(Scaled, RandomProductsOfInterleavedLayersMatch) {
  for_random_cases(30, [&](Random& random, uint64_t /*seed*/) {
    auto layers = random_layers(random);
    Weight weight = describe_weight(layers[0].tensors(), device());
    weight.rows *= 2;
    weight = allocated(weight);
    pack_gated_weight(ctx(), layers[0].tensors(), layers[1].tensors(), weight);
    const int64_t tokens = random.pick({1, 8, 13, 30, 64, 100, 260});
    std::vector<double> x(tokens * weight.cols);
    for (double& value : x) value = static_cast<double>(random.integer(-1, 1));
    const auto inputs = DeviceTensor::of(ctx(), DType::kF16, {tokens, weight.cols}, x);
    const DeviceTensor y(ctx(), DType::kF32, {tokens, weight.rows});
    const MatmulArgs args{
        .x = inputs.view(), .weights = {&weight, 1}, .y = y.view(), .path = kernel().path};
    const GuardedBuffer workspace(ctx(), matmul_workspace_bytes(ctx(), args));
    matmul(ctx(), args, workspace.workspace());
    const std::vector<double> got = y.download();

    // A GPU rounds a block's scale and the weight to fp16. All sums are fp32.
    const double roundoff =
        (device().is_cuda() ? 0x1p-10 : 0) + static_cast<double>(weight.cols + 8) * 0x1p-24;
    for (int64_t i = 0; i < std::ssize(got); ++i) {
      const int64_t row = i % weight.rows;
      double sum = 0, size = 0;
      for (int64_t k = 0; k < weight.cols; ++k) {
        const double term = layers[row % 2].values[row / 2 * weight.cols + k] *
                            x[i / weight.rows * weight.cols + k];
        sum += term;
        size += std::abs(term);
      }
      ASSERT_NEAR(got[i], sum, roundoff * size) << i << " of " << describe_matmul(ctx(), args);
    }
  });
}

TEST_P(Scaled, RandomLayersUnpackToTheirTensors) {
  for_random_cases(20, [&](Random& random, uint64_t /*seed*/) {
    auto [layer, other] = random_layers(random);
    const Weight weight = allocated(describe_weight(layer.tensors(), device()));
    pack_weight(ctx(), layer.tensors(), weight);
    unpack_weight(ctx(), weight, other.tensors());
    EXPECT_TRUE(other.codes == layer.codes && other.scales == layer.scales);
  });
}

TEST_P(Scaled, BadTensorsAreNamed) {
  Random random(1);
  ScaledLayer layer(random, format(), 4, 256, 1, 64);
  EXPECT_THAT([&] { describe_weight(layer.tensors(), device()); },
              Rejects("with a scale for each 64 columns is not implemented"));
  layer = ScaledLayer(random, format(), 4, 256, 1, 256);
  ScaledTensors tensors = layer.tensors();
  const Weight weight = allocated(describe_weight(tensors, device()));
  EXPECT_THAT([&] { pack_gated_weight(ctx(), tensors, tensors, weight); },
              Rejects("[4, 256], and the tensors make"));
  tensors.scales.shape[0] = 3;
  EXPECT_THAT([&] { pack_weight(ctx(), tensors, weight); }, Rejects("the scales are [3, 1]"));
  tensors.codes.strides[0] *= 2;
  EXPECT_THAT([&] { unpack_weight(ctx(), weight, tensors); }, Rejects("codes must be contiguous"));
}

// A GPU's layout, read on the host.
TEST(TiledLayout, HoldsScaledValuesAndGivesBackTheirBytes) {
  Random random(2);
  using Formats = std::tuple<format::F8_E4M3, format::F8_E4M3_128, format::I8, format::NVFP4>;
  for_each_format<Formats>([&]<class F>(F) {
    using Layout = tiled::Layout<typename F::Encoding>;
    constexpr int kRows = 15, kCols = 576;
    const Format stored = F::kFormat == Format::kF8_E4M3_128 ? Format::kF8_E4M3 : F::kFormat;
    ScaledLayer layer(random, stored, kRows, kCols, 1, kOuterScaleCols<typename F::Encoding>);
    ScaledLayer back(random, stored, kRows, kCols, 1, layer.block_cols);
    std::vector<std::byte*> from, to;
    for (int row = 0; row < kRows; ++row) {
      from.push_back(&layer.codes[row * row_bytes(stored, kCols)]);
      to.push_back(&back.codes[row * row_bytes(stored, kCols)]);
    }
    std::vector<uint16_t> slab(Layout::kShape.slab_bytes(kCols) / 2);
    std::array<float, tiled::kSlabRows> row_scales{};
    tiled::pack_slab(F::kFormat, kCols, from, layer.scales.data(), slab.data(), row_scales.data());
    for (int i = 0; i < kRows * kCols; ++i) {
      const int row = i / kCols, column = i % kCols;
      const uint16_t* tile = &slab[column / tiled::kTileCols * Layout::kShape.tile_bytes() / 2];
      ASSERT_EQ(Layout::value(tile, row, column % tiled::kTileCols, row_scales[row]),
                static_cast<float>(layer.values[i]))
          << F::kFormat << ", value " << i;
    }
    tiled::unpack_slab(F::kFormat, kCols, slab.data(), row_scales.data(), to, back.scales.data());
    EXPECT_TRUE(back.codes == layer.codes && back.scales == layer.scales) << F::kFormat;
  });
}

}  // namespace
}  // namespace qmill::test
