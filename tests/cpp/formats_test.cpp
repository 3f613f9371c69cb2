// The checksums pin the formats to the `gguf` package (0.19.0): they are of what its `dequantize`
// and `quantize` give for the same inputs. For F8_E4M3, Q1_0 and Q2_0, which that release lacks,
// they are from the package in llama.cpp's sources.
#include <cmath>
#include <limits>
#include <map>

#include "ops/quantize.h"
#include "support/device_test.h"
#include "support/device_weight.h"
#include "support/random.h"
#include "support/reference_decode.h"

namespace qmill::test {
namespace {

/// More than two tasks' worth, and not a whole number of them.
constexpr int kValues = 20480;

/// FNV-1a.
uint32_t checksum(std::span<const std::byte> bytes) {
  uint32_t hash = 0x811C9DC5;
  for (const std::byte byte : bytes) hash = (hash ^ std::to_integer<uint32_t>(byte)) * 0x01000193;
  return hash;
}

class Formats : public ContextTest {
 protected:
  void SetUp() override { use(Device::cpu()); }

  std::vector<float> decoded(Format format, std::span<const std::byte> blocks) {
    std::vector<float> values(kValues);
    dequantize(ctx(), format, blocks, values);
    return values;
  }

  std::vector<std::byte> quantized(const std::vector<float>& values, Format format) {
    std::vector<std::byte> blocks(row_bytes(format, std::ssize(values)));
    quantize(ctx(), Format::kF32, std::as_bytes(std::span(values)), format, blocks);
    return blocks;
  }
};

TEST_F(Formats, AreFoundByIdAndByNameInAnyCase) {
  for (const FormatInfo& info : formats()) EXPECT_EQ(format_info(info.name).format, info.format);
  EXPECT_EQ(format_info("q4_k").block_bytes, 144);
  EXPECT_EQ(format_info(Format::kQ6_K).name, "Q6_K");
  EXPECT_THAT([] { format_info("Q4"); }, Rejects("'Q4' is not supported: qmill reads F32, F16"));
  EXPECT_THAT([] { format_info(static_cast<Format>(4)); }, Rejects("format 4 is not supported"));
}

TEST_F(Formats, RandomBytesDecodeToTheBitsThatGgufGives) {
  const std::map<Format, uint32_t> expected = {
      {Format::kF32, 0xA633A840},     {Format::kF16, 0xAB6F2652},
      {Format::kBF16, 0x2BC282A4},    {Format::kQ4_0, 0x9E05D4EE},
      {Format::kQ4_1, 0x3E6BA8E0},    {Format::kQ5_0, 0x7BA22654},
      {Format::kQ5_1, 0x62BA8409},    {Format::kQ8_0, 0x6066A789},
      {Format::kQ2_K, 0xBDC5B6C3},    {Format::kQ3_K, 0x828C1120},
      {Format::kQ4_K, 0x56C66FF5},    {Format::kQ5_K, 0x7AF656A1},
      {Format::kQ6_K, 0xEE3CF4C7},    {Format::kIQ4_NL, 0x2B82A6AC},
      {Format::kIQ4_XS, 0xC2900AD0},  {Format::kMXFP4, 0x90496F56},
      {Format::kIQ3_XXS, 0x5AD2846B}, {Format::kIQ3_S, 0x74ED703F},
      {Format::kIQ2_XXS, 0x5D9A142C}, {Format::kIQ2_XS, 0x6345CEBF},
      {Format::kIQ2_S, 0x1B8A0A33},   {Format::kIQ1_S, 0xEB9ED940},
      {Format::kIQ1_M, 0x5B3E52F4},   {Format::kF8_E4M3, 0x9E2956C0},
      {Format::kNVFP4, 0x0CE29C42},   {Format::kQ1_0, 0xF67971C5},
      {Format::kQ2_0, 0x5D660F4A},    {Format::kTQ2_0, 0x76AF39EF},
      {Format::kTQ1_0, 0x34B135E6},
  };
  for (const Format format : all_formats()) {
    Random random(1);
    std::vector<std::byte> blocks(row_bytes(format, kValues));
    for (std::byte& byte : blocks) byte = static_cast<std::byte>(random.bits());
    std::vector<float> values = decoded(format, blocks);
    for (float& value : values) {
      if (std::isnan(value)) value = std::numeric_limits<float>::quiet_NaN();
    }
    EXPECT_EQ(checksum(std::as_bytes(std::span(values))), expected.at(format)) << format;
  }
}

TEST_F(Formats, DecodeAsTheReferenceDoes) {
  Random random(3);
  for (const Format format : all_formats()) {
    const auto blocks = random_blocks(format, 1, kValues, random, 0.05);
    const std::vector<float> values = decoded(format, blocks);
    const std::vector<double> exact = reference_decode(format, blocks).values;
    double squares = 0;
    for (int i = 0; i < kValues; ++i) {
      ASSERT_EQ(values[i], static_cast<float>(exact[i])) << format << ", value " << i;
      squares += exact[i] * exact[i];
    }
    EXPECT_NEAR(std::sqrt(squares / kValues), 0.05, 0.02) << "the size of random " << format;
  }
}

TEST_F(Formats, QuantizingGivesTheBytesThatGgufGives) {
  // Integers of 16 bits down to one, so that ties abound, scaled down until they are subnormal.
  Random random(2);
  std::vector<float> values(kValues);
  for (int i = 0; i < kValues; ++i) {
    const int integer = (static_cast<uint16_t>(random.bits()) - 32768) >> (i / 32 % 16);
    values[i] = std::ldexp(static_cast<float>(integer), -7 * (i / 512 % 20));
  }
  const std::map<Format, uint32_t> expected = {
      {Format::kF32, 0x56103D54},  {Format::kF16, 0x47235050},  {Format::kBF16, 0x8CC6CA23},
      {Format::kQ4_0, 0xD7169CEA}, {Format::kQ4_1, 0x12174097}, {Format::kQ5_0, 0xE9200DCF},
      {Format::kQ5_1, 0x53255C9F}, {Format::kQ8_0, 0x67F20481},
  };
  for (const auto& [format, sum] : expected)
    EXPECT_EQ(checksum(quantized(values, format)), sum) << format;
}

TEST_F(Formats, SixteenBitSourcesQuantizeAsTheirValuesDo) {
  Random random(4);
  for (const Format from : {Format::kF16, Format::kBF16}) {
    const auto source = random_blocks(from, 1, kValues, random);
    std::vector<std::byte> blocks(row_bytes(Format::kQ5_1, kValues));
    quantize(ctx(), from, source, Format::kQ5_1, blocks);
    EXPECT_TRUE(blocks == quantized(decoded(from, source), Format::kQ5_1)) << from;
  }
}

TEST_F(Formats, ZerosQuantizeToZeros) {
  const std::vector<float> zeros(kValues);
  for (const Format format : {Format::kQ4_0, Format::kQ5_1, Format::kQ8_0}) {
    EXPECT_TRUE(decoded(format, quantized(zeros, format)) == zeros) << format;
  }
}

TEST_F(Formats, QuantizingRefusesWhatItCannotStore) {
  std::vector<float> values(kValues);
  EXPECT_THAT([&] { quantized(values, Format::kQ4_K); },
              Rejects("cannot quantize to Q4_K: choose"));
  for (const Format format : {Format::kF16, Format::kQ4_0, Format::kQ4_1, Format::kQ8_0}) {
    for (const float bad : {NAN, -INFINITY}) {
      values.back() = bad;
      EXPECT_THAT([&] { quantized(values, format); }, Rejects("a NaN or an infinity")) << format;
    }
    values.back() = 3e38F;
    values[kValues - 2] = -3e38F;
    EXPECT_THAT([&] { quantized(values, format); }, Rejects("too large")) << format;
  }
  values.resize(33);
  EXPECT_THAT([&] { quantized(values, Format::kQ8_0); }, Rejects("the source has 33 values"));
}

}  // namespace
}  // namespace qmill::test
