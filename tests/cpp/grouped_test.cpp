// GPTQ and AWQ weights. Activations are -1, 0 or 1, which 8 bits hold exactly, so the CPU's
// products are held to fp32's rounding alone, however its runs fall.
#include <cmath>
#include <deque>
#include <numeric>
#include <tuple>

#include "base/require.h"
#include "qmill/experts.h"
#include "qmill/matmul.h"
#include "support/device_test.h"
#include "support/device_weight.h"
#include "support/grouped_layer.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

using enum GroupedSpec::Order;
using enum Format;

constexpr std::array<GroupedSpec, 18> kSpecs = {{
    {kGptq, 4, 128, kPlain, 136, 896},
    {kGptq, 4, 128, kNoIndex, 72, 192},
    {kGptq, 4, 128, kShuffled, 72, 200},
    {kGptq, 4, 32, kShuffled},
    {kGptq, 4, -1, kPlain},
    {kGptq, 4, 12, kNoIndex, 8, 40},
    {kGptqV2, 4, 32, kNoIndex, 72, 352},
    {kGptqV2, 4, 96, kNoIndex},
    {kGptqV2, 4, 128, kShuffled, 72, 2304},
    {kGptqV2, 4, 64, kUneven},
    {kGptqV2, 4, 1024, kNoIndex},
    {kGptq, 8, 128, kNoIndex, 68, 640},
    {kGptq, 8, 32, kShuffled},
    {kGptqV2, 8, 64, kNoIndex},
    {kGptqV2, 8, -1, kNoIndex, 4, 4},
    {kAwq, 4, 128},
    {kAwq, 4, 64},
    {kAwq, 4, 16, kNoIndex, 24, 35},
}};

class GroupedFixture : public ContextTest {
 protected:
  struct Options {
    int64_t tokens = 1;
    DType type = DType::kF16;
    bool fused = false;  ///< With a norm, a bias and a residual.
    MatmulPath path = MatmulPath::kAuto;
  };

  Weight allocated(Weight weight) {
    weight.data = buffers_.emplace_back(ctx(), packed_bytes(weight)).data();
    synchronize(ctx());
    return weight;
  }

  Weight packed(GroupedLayer& layer) {
    const Weight weight = allocated(describe_weight(layer.tensors(), device()));
    pack_weight(ctx(), layer.tensors(), weight);
    return weight;
  }

  std::vector<double> expanded(const Weight& weight) {
    std::vector<double> ids(weight.rows);
    std::iota(ids.begin(), ids.end(), 0);
    const auto device_ids = DeviceTensor::of(ctx(), DType::kI32, {weight.rows}, ids);
    const DeviceTensor out(ctx(), DType::kF32, {weight.rows, weight.cols}, {1, 2});
    gather_rows(ctx(), weight, device_ids.view(), out.view());
    return out.download();
  }

  std::vector<double> ternary(int64_t count) {
    std::vector<double> values(count);
    for (double& value : values) value = static_cast<double>(random_.integer(-1, 1));
    return values;
  }

  /// One for each kernel of the device. Left to themselves, weights this small would all stream.
  std::vector<MatmulPath> paths() const {
    using enum MatmulPath;
    if (!device().is_cuda()) return {kAuto};
    if (!on_hopper()) return {kStream, kInt8};
    return {kStream, kInt8, kWgmma};
  }

  void check_product(std::span<GroupedLayer> layers, const Options& o) {
    std::vector<Weight> weights;
    std::vector<double> w;
    std::vector<double> sizes;
    for (GroupedLayer& layer : layers) {
      weights.push_back(packed(layer));
      w.insert(w.end(), layer.values.begin(), layer.values.end());
      sizes.insert(sizes.end(), layer.magnitudes.begin(), layer.magnitudes.end());
    }
    const int64_t cols = weights[0].cols;
    const int64_t rows = std::ssize(w) / cols;
    const std::vector<double> x = ternary(o.tokens * cols);
    const std::vector<double> norm = ternary(cols);
    const std::vector<double> bias = ternary(rows);
    const std::vector<double> residual = ternary(o.tokens * rows);
    const auto device_x = DeviceTensor::of(ctx(), o.type, {o.tokens, cols}, x, {0, 8});
    const auto device_norm = DeviceTensor::of(ctx(), DType::kF32, {cols}, norm);
    const auto device_bias = DeviceTensor::of(ctx(), DType::kF32, {rows}, bias);
    const auto y = DeviceTensor::of(ctx(), DType::kF32, {o.tokens, rows}, residual);
    const MatmulArgs args{.x = device_x.view(),
                          .weights = weights,
                          .y = y.view(),
                          .norm_weight = o.fused ? device_norm.view() : TensorView{},
                          .norm_eps = 0.25F,
                          .bias = o.fused ? device_bias.view() : TensorView{},
                          .accumulate = o.fused,
                          .path = o.path};
    const GuardedBuffer workspace(ctx(), matmul_workspace_bytes(ctx(), args));
    matmul(ctx(), args, workspace.workspace());
    const std::vector<double> got = y.download();

    // A GPU rounds an activation, a zero point's offset and the weight to fp16. All sums are fp32.
    const double roundoff =
        (device().is_cuda() ? 3 * 0x1p-11 : 0) + static_cast<double>(cols + 8) * 0x1p-24;
    for (int64_t t = 0; t < o.tokens; ++t) {
      const double* token = &x[t * cols];
      const double rms = std::sqrt(std::inner_product(token, token + cols, token, 0.0) /
                                       static_cast<double>(cols) +
                                   args.norm_eps);
      for (int64_t n = 0; n < rows; ++n) {
        double sum = o.fused ? bias[n] + residual[t * rows + n] : 0;
        double size = o.fused ? 2 : 0;
        for (int64_t k = 0; k < cols; ++k) {
          const double h = o.fused ? token[k] * norm[k] / rms : token[k];
          sum += h * w[n * cols + k];
          size += std::abs(h) * sizes[n * cols + k];
        }
        ASSERT_NEAR(got[t * rows + n], sum, roundoff * size)
            << "y[" << t << ", " << n << "] of " << describe_matmul(ctx(), args);
      }
    }
  }

  void TearDown() override {
    buffers_.clear();
    ContextTest::TearDown();
  }

  std::deque<GuardedBuffer> buffers_;

 private:
  Random random_{5};
};

class Grouped : public GroupedFixture,
                public testing::WithParamInterface<std::tuple<Device, GroupedSpec>> {
 protected:
  void SetUp() override { use(std::get<0>(GetParam())); }
  static const GroupedSpec& spec() { return std::get<1>(GetParam()); }
};

INSTANTIATE_TEST_SUITE_P(, Grouped,
                         testing::Combine(testing::Values(Device::cpu(), Device::cuda()),
                                          testing::ValuesIn(kSpecs)),
                         [](const auto& test) {
                           return concat(device_name(std::get<0>(test.param)), "_",
                                         std::get<1>(test.param));
                         });

TEST_P(Grouped, ExpandingIsExact) {
  GroupedLayer layer(spec());
  EXPECT_TRUE(expanded(packed(layer)) == layer.values);
}

TEST_P(Grouped, UnpackingGivesBackAnyBytes) {
  GroupedLayer layer(spec());
  Random random(2);
  for (uint16_t& scale : layer.scales) scale = static_cast<uint16_t>(random.bits());  // NaNs too.
  GroupedLayer unpacked(spec(), 9);
  std::ranges::fill(unpacked.g_idx, -1);
  unpack_weight(ctx(), packed(layer), unpacked.tensors());
  EXPECT_TRUE(unpacked.qweight == layer.qweight);
  EXPECT_TRUE(unpacked.qzeros == layer.qzeros);
  EXPECT_TRUE(unpacked.scales == layer.scales);
  EXPECT_TRUE(spec().order == kNoIndex || unpacked.g_idx == layer.g_idx);
}

TEST_P(Grouped, ProductsMatch) {
  std::array layers = {GroupedLayer(spec())};
  for (const MatmulPath path : paths()) {
    for (const int64_t tokens : {1, 7, 17, 40, 70, 130})
      check_product(layers, {tokens, tokens % 2 == 0 ? DType::kF16 : DType::kBF16, false, path});
    for (const int64_t tokens : {2, 33}) check_product(layers, {tokens, DType::kF32, true, path});
  }
}

TEST_P(Grouped, GatedPackingInterleavesRows) {
  GroupedLayer gate(spec(), 1);
  GroupedLayer up(spec(), 2);
  ASSERT_TRUE(can_pack_gated(gate.tensors(), up.tensors()));
  Weight weight = describe_weight(gate.tensors(), device());
  weight.rows *= 2;
  weight = allocated(weight);
  pack_gated_weight(ctx(), gate.tensors(), up.tensors(), weight);
  std::vector<double> expected;
  for (int64_t row = 0; row < weight.rows; ++row) {
    const auto start = (row % 2 == 0 ? gate : up).values.begin() + row / 2 * weight.cols;
    expected.insert(expected.end(), start, start + weight.cols);
  }
  EXPECT_TRUE(expanded(weight) == expected);
}

class GroupedCalls : public GroupedFixture, public testing::WithParamInterface<Device> {
 protected:
  void SetUp() override { use(GetParam()); }
};
QMILL_TEST_ON_EVERY_DEVICE(GroupedCalls);

TEST_P(GroupedCalls, OneProductTakesWeightsInAnyOrderOfColumns) {
  const GroupedLayer plain({kAwq, 4, 64});
  const GroupedLayer shuffled({kGptq, 4, 32, kShuffled, 40});
  const GroupedLayer uneven({kGptqV2, 8, 128, kUneven, 20});
  for (std::array layers :
       {std::array{plain, shuffled, uneven}, {uneven, plain, plain}, {plain, plain, shuffled}}) {
    for (const MatmulPath path : paths()) {
      for (const int64_t tokens : {1, 20}) check_product(layers, {tokens, DType::kF32, true, path});
    }
  }
}

TEST_P(GroupedCalls, RandomLayersExpandAndMultiplyOnEveryPath) {
  for_random_cases(30, [&](Random& random, uint64_t seed) {
    GroupedSpec spec{.format = random.pick({kGptq, kGptqV2, kAwq}),
                     .group_size = random.pick({-1, 32, 64, 128, random.count(1, 200)}),
                     .rows = 8 * random.integer(1, 20),
                     .cols = random.pick({128, 32, 8}) * random.integer(1, 9)};
    if (spec.format != kAwq) {
      spec.bits = random.pick({4, 8});
      spec.order = random.pick({kNoIndex, kPlain, kShuffled});
    }
    SCOPED_TRACE(spec);
    std::array layers = {GroupedLayer(spec, seed)};
    EXPECT_TRUE(expanded(packed(layers[0])) == layers[0].values);
    Options options{random.integer(0, random.pick({9, 70})), random_float_type(random),
                    random.coin()};
    const std::vector<MatmulPath> choices = paths();
    options.path = choices[random.bits() % choices.size()];
    check_product(layers, options);
    buffers_.clear();
  });
}

TEST_P(GroupedCalls, BothZeroConventionsGiveTheSameWeight) {
  GroupedLayer first({kGptq});
  GroupedLayer second({kGptqV2});
  std::ranges::fill(first.qzeros, 0x77777777);
  std::ranges::fill(second.qzeros, 0x88888888);
  EXPECT_TRUE(expanded(packed(first)) == expanded(packed(second)));
}

TEST_P(GroupedCalls, PackingAddsLittle) {
  for (const auto& [bits, group_size] :
       {std::pair{4, 32}, {4, 64}, {4, 128}, {4, -1}, {8, 32}, {8, 128}, {8, -1}}) {
    GroupedLayer layer({kGptq, bits, group_size, kNoIndex, 16, 4096});
    const size_t stored =
        4 * (layer.qweight.size() + layer.qzeros.size()) + 2 * layer.scales.size();
    EXPECT_LE(100 * packed_bytes(describe_weight(layer.tensors(), device())), 106 * stored)
        << layer.spec;
  }
}

TEST_P(GroupedCalls, ExpertsTakeWeightsWhoseColumnsAreInOrder) {
  GroupedLayer layer({kAwq});
  const ExpertWeights experts{packed(layer), 1};
  std::vector<double> one_hot(layer.spec.cols);
  one_hot[200] = 1;
  const auto x = DeviceTensor::of(ctx(), DType::kF32, {1, 1, layer.spec.cols}, one_hot);
  const auto ids = DeviceTensor::of(ctx(), DType::kI32, {1, 1}, {0});
  const DeviceTensor y(ctx(), DType::kF32, {1, 1, layer.spec.rows});
  ExpertMatmulArgs args{x.view(), experts, ids.view(), y.view()};
  const GuardedBuffer workspace(ctx(), expert_matmul_workspace_bytes(ctx(), args));
  expert_matmul(ctx(), args, workspace.workspace());
  const std::vector<double> got = y.download();
  for (int64_t n = 0; n < layer.spec.rows; ++n) {
    const int64_t at = n * layer.spec.cols + 200;
    ASSERT_NEAR(got[n], layer.values[at], 3 * 0x1p-11 * layer.magnitudes[at]);
  }

  GroupedLayer shuffled({kGptq, 4, 128, kShuffled});
  args.experts.first = packed(shuffled);
  EXPECT_THAT([&] { expert_matmul(ctx(), args, workspace.workspace()); }, Rejects("act-order"));
}

TEST_P(GroupedCalls, BadTensorsAreNamed) {
  GroupedLayer layer({kGptq, 4, 128, kShuffled});
  const auto expect_refused = [&](const auto& spoil, const char* message) {
    GroupedTensors tensors = layer.tensors();
    spoil(tensors);
    EXPECT_THAT([&] { describe_weight(tensors, device()); }, Rejects(message));
  };
  expect_refused([](auto& t) { t.format = kQ4_0; }, "format is Q4_0");
  expect_refused([](auto& t) { t.bits = 3; }, "bits is 3");
  expect_refused([](auto& t) { t.bits = 8; }, "scales has 3 groups, and 192 inputs");
  expect_refused([](auto& t) { t.group_size = 0; }, "group_size is 0");
  expect_refused([](auto& t) { t.group_size = 64; }, "group_size 64 make 6");
  expect_refused([](auto& t) { t.format = kAwq; }, "AWQ has no g_idx");
  expect_refused([](auto& t) { t.qweight.shape[0] = 0; }, "impossible shape");
  expect_refused([](auto& t) { t.qweight.shape[1] = 70; }, "a multiple of 8");
  expect_refused([](auto& t) { t.qzeros = {}; }, "qzeros is");
  expect_refused([](auto& t) { t.scales.dtype = DType::kU8; }, "scales is u8");
  expect_refused([](auto& t) { t.g_idx.shape[0] = 8; }, "g_idx is i32[8]");
  for (const int group : {-1, 3}) {
    expect_refused([&](auto&) { layer.g_idx[5] = group; }, "g_idx[5] is");
  }
}

TEST_P(GroupedCalls, ScalesInBf16AreKeptExactlyOrRefused) {
  GroupedLayer layer({kAwq});
  GroupedTensors tensors = layer.tensors();
  tensors.scales.dtype = DType::kBF16;
  const Weight weight = packed(layer);
  Random random(3);
  const auto draw = [&](int least_exponent, int most_exponent) {
    for (uint16_t& scale : layer.scales) {
      scale = static_cast<uint16_t>(
          random.integer((127 + least_exponent) << 7, ((127 + most_exponent) << 7) - 1));
    }
  };
  draw(-17, 16);
  pack_weight(ctx(), tensors, weight);
  const std::vector<uint16_t> drawn = layer.scales;
  std::ranges::fill(layer.scales, 0);
  unpack_weight(ctx(), weight, tensors);
  EXPECT_TRUE(layer.scales == drawn);
  for (const int exponent : {16, -18}) {
    draw(exponent, exponent + 1);
    EXPECT_THAT([&] { pack_weight(ctx(), tensors, weight); }, Rejects("the largest scale is"));
  }
}

TEST_P(GroupedCalls, AWeightMustFitItsTensors) {
  GroupedLayer plain({kGptq, 4, 128, kPlain});
  GroupedLayer shuffled({kGptq, 4, 128, kShuffled});
  Weight weight = packed(plain);
  EXPECT_THAT([&] { pack_weight(ctx(), shuffled.tensors(), weight); },
              Rejects("not what describe_weight gives"));
  EXPECT_FALSE(can_pack_gated(plain.tensors(), shuffled.tensors()));
  EXPECT_THAT([&] { pack_gated_weight(ctx(), plain.tensors(), shuffled.tensors(), weight); },
              Rejects("gate and up differ"));
  EXPECT_THAT([&] { pack_gated_weight(ctx(), plain.tensors(), plain.tensors(), weight); },
              Rejects("twice the rows"));
  EXPECT_THAT([&] { unpack_weight(ctx(), weight, GroupedLayer({kAwq}).tensors()); },
              Rejects("the weight is GPTQ [72, 384]"));
  EXPECT_THAT(
      [&] {
        unpack_weight(ctx(), weight, GroupedLayer({kGptq, 4, 64}).tensors());
      },
      Rejects("group_size 64, the weight 4 and 128"));
  EXPECT_THAT([&] { pack_weight(ctx(), std::span<const std::byte>{}, weight); },
              Rejects("GPTQ has no GGUF blocks"));
  weight.grouping = {};
  EXPECT_THAT([&] { packed_bytes(weight); }, Rejects("did not come from describe_weight"));
}

}  // namespace
}  // namespace qmill::test
