#include <algorithm>
#include <tuple>

#include "base/integer.h"
#include "base/require.h"
#include "support/device_test.h"
#include "support/device_weight.h"
#include "support/random.h"
#include "support/reference_decode.h"

namespace qmill::test {
namespace {

/// Replaces the bytes that ggml never writes, which are refused or come back as others of the same
/// value.
void make_canonical(Format format, std::span<std::byte> blocks) {
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (format == Format::kNVFP4 && i % 36 < 4 && blocks[i] == std::byte{0x7F}) blocks[i] = {};
    if (format == Format::kF8_E4M3 && (blocks[i] | std::byte{0x80}) == std::byte{0xFF})
      blocks[i] = {};
    if (format != Format::kTQ1_0 || i % 54 >= 52) continue;
    const int numbers = i % 54 < 48 ? 243 : 81;
    blocks[i] =
        static_cast<std::byte>(ceil_div(std::to_integer<int>(blocks[i]) % numbers * 256, numbers));
  }
}

class Weights : public ContextTest, public testing::WithParamInterface<std::tuple<Device, Format>> {
 protected:
  void SetUp() override { use(std::get<0>(GetParam())); }

  Format format() const { return std::get<1>(GetParam()); }
  int64_t whole_blocks(int64_t cols) const {
    return round_up(cols, format_info(format()).block_values);
  }

  void expect_unpacks_to(const Weight& weight, const std::vector<std::byte>& blocks) {
    std::vector<std::byte> unpacked(blocks.size());
    unpack_weight(ctx(), weight, unpacked);
    const auto differs = std::ranges::mismatch(blocks, unpacked).in1;
    EXPECT_TRUE(differs == blocks.end())
        << "[" << weight.rows << ", " << weight.cols << "]: byte " << differs - blocks.begin();
  }

  Random random{7};
};

INSTANTIATE_TEST_SUITE_P(, Weights,
                         testing::Combine(testing::Values(Device::cpu(), Device::cuda()),
                                          testing::ValuesIn(all_formats())),
                         [](const auto& test) {
                           return concat(device_name(std::get<0>(test.param)), "_",
                                         std::get<1>(test.param));
                         });

TEST_P(Weights, UnpackingGivesBackAnyBytes) {
  for (const auto& [rows, wanted] : {std::pair{0, 1}, {1, 1}, {17, 160}, {128, 512}, {131, 577}}) {
    const int64_t cols = whole_blocks(wanted);
    std::vector<std::byte> blocks(rows * row_bytes(format(), cols));
    for (std::byte& byte : blocks) byte = static_cast<std::byte>(random.bits());  // NaN scales too.
    make_canonical(format(), blocks);
    expect_unpacks_to(DeviceWeight(ctx(), format(), rows, cols, blocks).weight(), blocks);
  }
}

TEST_P(Weights, SourceNeedsNoAlignmentAndBufferMayMove) {
  const auto blocks = random_blocks(format(), 20, 256, random);
  std::vector<std::byte> shifted(blocks.size() + 1);
  std::ranges::copy(blocks, shifted.begin() + 1);
  DeviceWeight original(ctx(), format(), 20, 256, std::span(shifted).subspan(1));
  DeviceWeight copy(ctx(), format(), 20, 256);
  copy.buffer().upload(original.buffer().download());
  expect_unpacks_to(copy.weight(), blocks);
}

TEST_P(Weights, GatedPackingInterleavesRows) {
  const auto gate = random_blocks(format(), 67, 256, random);
  const auto up = random_blocks(format(), 67, 256, random);
  const DeviceWeight both(ctx(), format(), 134, 256);
  pack_gated_weight(ctx(), gate, up, both.weight());
  std::vector<std::byte> expected;
  const auto stride = static_cast<int64_t>(row_bytes(format(), 256));
  for (int64_t row = 0; row < 134; ++row) {
    const auto start = (row % 2 == 0 ? gate : up).begin() + row / 2 * stride;
    expected.insert(expected.end(), start, start + stride);
  }
  expect_unpacks_to(both.weight(), expected);
}

TEST_P(Weights, GatherIsExactAndGivesZerosForUnknownIds) {
  constexpr int64_t kRows = 131;
  const int64_t cols = whole_blocks(545);
  std::vector<std::byte> blocks;
  for (int64_t row = 0; row < kRows; ++row) {
    const auto drawn = random_blocks(format(), 1, cols, random, random.pick({1e-5, 0.05, 300.0}));
    blocks.insert(blocks.end(), drawn.begin(), drawn.end());
  }
  const DeviceWeight weight(ctx(), format(), kRows, cols, blocks);
  const std::vector<double> values = reference_decode(format(), blocks).values;
  std::vector<double> ids = {130, -1, 131, 130, INT32_MAX, INT32_MIN, 128, 127};
  for (int id = 0; id < 17; ++id) ids.push_back(id);
  const int64_t count = std::ssize(ids);
  const auto device_ids = DeviceTensor::of(ctx(), DType::kI32, {count}, ids);

  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    const DeviceTensor out(ctx(), type, {count, cols}, {1, 2});
    gather_rows(ctx(), weight.weight(), device_ids.view(), out.view());
    const std::vector<double> got = out.download();
    for (int64_t i = 0; i < count * cols; ++i) {
      const auto id = static_cast<int64_t>(ids[i / cols]);
      const double wanted = id >= 0 && id < kRows ? rounded(type, values[id * cols + i % cols]) : 0;
      ASSERT_EQ(got[i], wanted) << type << ", id " << id << ", column " << i % cols;
    }
  }
}

TEST_P(Weights, PackingAddsLittle) {
  const Weight weight{format(), 4096, 4096, device()};
  const Format like = format() == Format::kTQ1_0 ? Format::kTQ2_0 : format();
  EXPECT_LE(packed_bytes(weight), 1.06 * 4096 * row_bytes(like, 4096));
}

class WeightCalls : public DeviceTest {};
QMILL_TEST_ON_EVERY_DEVICE(WeightCalls);

TEST_P(WeightCalls, GatherTakesAnyNumberOfIds) {
  Random random(1);
  const auto blocks = random_blocks(Format::kF32, 3, 2, random);
  const DeviceWeight weight(ctx(), Format::kF32, 3, 2, blocks);
  const std::vector<double> values = reference_decode(Format::kF32, blocks).values;
  for (const int64_t count : {0, 70000}) {
    std::vector<double> ids;
    std::vector<double> expected;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = random.integer(0, 2);
      ids.push_back(static_cast<double>(id));
      expected.insert(expected.end(), {values[2 * id], values[2 * id + 1]});
    }
    const auto device_ids = DeviceTensor::of(ctx(), DType::kI32, {count}, ids);
    const DeviceTensor out(ctx(), DType::kF32, {count, 2});
    gather_rows(ctx(), weight.weight(), device_ids.view(), out.view());
    EXPECT_TRUE(out.download() == expected);
  }
}

TEST_P(WeightCalls, EveryMxfp4ExponentExpandsExactly) {
  // Row e has the exponents e and 255 - e, and the codes of 0.5 and -0.5, which never overflow.
  std::vector<std::byte> blocks(256 * 34, std::byte{0x91});
  std::vector<double> ids;
  for (int e = 0; e < 256; ++e) {
    blocks[34 * e] = static_cast<std::byte>(e);
    blocks[34 * e + 17] = static_cast<std::byte>(255 - e);
    ids.push_back(e);
  }
  const DeviceWeight weight(ctx(), Format::kMXFP4, 256, 64, blocks);
  const auto device_ids = DeviceTensor::of(ctx(), DType::kI32, {256}, ids);
  const DeviceTensor out(ctx(), DType::kF32, {256, 64});
  gather_rows(ctx(), weight.weight(), device_ids.view(), out.view());
  EXPECT_TRUE(out.download() == reference_decode(Format::kMXFP4, blocks).values);
}

TEST_P(WeightCalls, BadArgumentsAreNamed) {
  const DeviceWeight owner(ctx(), Format::kQ4_0, 2, 32);
  Weight weight = owner.weight();
  std::vector<std::byte> row(18);
  std::vector<std::byte> rows(36);
  EXPECT_THAT([&] { pack_weight(ctx(), row, weight); },
              Rejects("has 18 bytes, and Q4_0 [2, 32] has 36"));
  EXPECT_THAT([&] { unpack_weight(ctx(), weight, row); }, Rejects("blocks has 18 bytes"));
  EXPECT_THAT([&] { pack_gated_weight(ctx(), row, rows, weight); }, Rejects("up has 36 bytes"));

  const DeviceTensor ids(ctx(), DType::kI32, {3});
  const DeviceTensor out(ctx(), DType::kF16, {2, 32});
  EXPECT_THAT([&] { gather_rows(ctx(), weight, ids.view(), out.view()); },
              Rejects("out is f16[2, 32]"));
  EXPECT_THAT([&] { gather_rows(ctx(), weight, out.view(), out.view()); }, Rejects("ids is f16"));

  weight.rows = 1;
  EXPECT_THAT([&] { pack_gated_weight(ctx(), row, row, weight); }, Rejects("even number of rows"));
  weight.cols = 48;
  EXPECT_THAT([&] { packed_bytes(weight); }, Rejects("Q4_0 needs a multiple of 32"));
  weight.cols = INT64_MAX;
  EXPECT_THAT([&] { packed_bytes(weight); }, Rejects("impossible shape"));
}

}  // namespace
}  // namespace qmill::test
