#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <numeric>

#include "qmill/matmul.h"
#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/device_weight.h"
#include "support/random_cases.h"
#include "support/reference_decode.h"

namespace qmill::test {
namespace {

constexpr int64_t kRows = 132;
constexpr int64_t kCols = 320;

/// A random F16 weight, and its values.
struct Matrix {
  Matrix(Context& ctx, int64_t rows, int64_t cols, Random& random)
      : blocks(random_blocks(Format::kF16, rows, cols, random, 1 / std::sqrt(cols))),
        values(reference_decode(Format::kF16, blocks).values),
        packed(ctx, Format::kF16, rows, cols, blocks) {}

  std::vector<double> times(const std::vector<double>& x) const {
    std::vector<double> y(values.size() / x.size());
    for (size_t i = 0; i < values.size(); ++i) y[i / x.size()] += values[i] * x[i % x.size()];
    return y;
  }

  std::vector<std::byte> blocks;
  std::vector<double> values;
  DeviceWeight packed;
};

class LoraTest : public DeviceTest {};
QMILL_TEST_ON_EVERY_DEVICE(LoraTest);

TEST_P(LoraTest, RandomAdaptersApplyAfterTheNormAndBeforeTheGate) {
  for_random_cases(12, [&](Random& random, uint64_t) {
    const Matrix w(ctx(), kRows, kCols, random);
    const auto norm = rounded(DType::kF32, random.normals(kCols, 0.5, 1));
    const auto bias = rounded(DType::kF32, random.normals(kRows));
    const auto device_norm = DeviceTensor::of(ctx(), DType::kF32, {kCols}, norm);
    const auto device_bias = DeviceTensor::of(ctx(), DType::kF32, {kRows}, bias);
    const int tokens = random.count(0, random.pick({3, 70, 1200}));
    const int rank = random.pick({1, 16, random.count(2, 300)});
    const Matrix a(ctx(), rank, kCols, random);
    const Matrix b(ctx(), kRows, rank, random);
    const Lora lora{a.packed.weight(), b.packed.weight()};
    const auto x = rounded(DType::kBF16, random.normals(tokens * kCols, 3));
    const auto device_x = DeviceTensor::of(ctx(), DType::kBF16, {tokens, kCols}, x);
    const DeviceTensor y(ctx(), DType::kF32, {tokens, kRows / 2});
    const MatmulArgs args{.x = device_x.view(),
                          .weights = {&w.packed.weight(), 1},
                          .y = y.view(),
                          .norm_weight = device_norm.view(),
                          .norm_eps = 0,
                          .bias = device_bias.view(),
                          .lora = &lora,
                          .gate = Activation::kSilu};
    const GuardedBuffer workspace(ctx(), matmul_workspace_bytes(ctx(), args));
    matmul(ctx(), args, workspace.workspace());
    const std::vector<double> got = y.download();

    for (int64_t token = 0; token < tokens; ++token) {
      std::vector<double> h(&x[token * kCols], &x[token * kCols] + kCols);
      const double rms = std::sqrt(std::inner_product(h.begin(), h.end(), h.begin(), 0.0) / kCols);
      for (int64_t k = 0; k < kCols; ++k) h[k] *= norm[k] / rms;
      std::vector<double> z = w.times(h);
      const std::vector<double> update = b.times(a.times(h));
      for (int64_t i = 0; i < kRows; ++i) z[i] += update[i] + bias[i];
      double errors = 0, values = 0;
      for (int64_t i = 0; i < kRows / 2; ++i) {
        const double wanted = z[2 * i] / (1 + std::exp(-z[2 * i])) * z[2 * i + 1];
        errors += std::pow(got[token * kRows / 2 + i] - wanted, 2);
        values += wanted * wanted;
      }
      ASSERT_LE(std::sqrt(errors / values), 4 * 0x1p-11) << "rank " << rank << ", token " << token;
    }
  });
}

// A GPU takes few tokens through the adapter in the product's own launch, whose blocks signal each
// other. Each call must leave that ready for the next.
TEST_P(LoraTest, RandomStackedWeightsShareOneAdapterCallAfterCall) {
  for_random_cases(8, [&](Random& random, uint64_t) {
    const int cols = random.pick({200, 1024, 4096});
    const int first_rows = random.pick({16, 37, 2208});
    const int rows = first_rows + random.count(1, 100);
    const int tokens = random.count(1, 8);
    const int rank = random.pick({16, 48, random.count(1, 200)});
    const Matrix first(ctx(), first_rows, cols, random);
    const Matrix second(ctx(), rows - first_rows, cols, random);
    const Matrix a(ctx(), rank, cols, random);
    const Matrix b(ctx(), rows, rank, random);
    const std::array weights{first.packed.weight(), second.packed.weight()};
    const Lora lora{a.packed.weight(), b.packed.weight()};
    const DType type = random_float_type(random);
    const auto x = rounded(type, random.normals(int64_t{tokens} * cols));
    const auto device_x = DeviceTensor::of(ctx(), type, {tokens, cols}, x);
    const auto y = DeviceTensor::of(ctx(), DType::kF32, {tokens, rows},
                                    std::vector<double>(int64_t{tokens} * rows));
    const MatmulArgs args{
        .x = device_x.view(), .weights = weights, .y = y.view(), .lora = &lora, .accumulate = true};
    if (device().is_cuda() && first_rows % 16 == 0 && rank <= 48 && cols <= 1024) {
      EXPECT_THAT(describe_matmul(ctx(), args), testing::HasSubstr("for the adapter"));
    }
    constexpr int kCalls = 3;
    for (int call = 0; call < kCalls; ++call) {
      const GuardedBuffer workspace(ctx(), matmul_workspace_bytes(ctx(), args));
      matmul(ctx(), args, workspace.workspace());
    }
    const std::vector<double> got = y.download();

    for (int64_t token = 0; token < tokens; ++token) {
      const std::vector<double> h(&x[token * cols], &x[token * cols] + cols);
      std::vector<double> z = first.times(h);
      std::ranges::copy(second.times(h), std::back_inserter(z));
      const std::vector<double> update = b.times(a.times(h));
      double errors = 0, values = 0;
      for (int64_t i = 0; i < rows; ++i) {
        const double wanted = kCalls * (z[i] + update[i]);
        errors += std::pow(got[token * rows + i] - wanted, 2);
        values += wanted * wanted;
      }
      ASSERT_LE(std::sqrt(errors / values), 4 * 0x1p-11) << describe_matmul(ctx(), args);
    }
  });
}

TEST_P(LoraTest, WrongShapesAreNamed) {
  const Weight weight{Format::kF16, kRows, kCols, device()};
  const Lora lora{{Format::kF16, 4, kCols, device()}, {Format::kF16, kRows, 5, device()}};
  const MatmulArgs args{.x = TensorView::contiguous(nullptr, DType::kF32, device(), {1, kCols}),
                        .weights = {&weight, 1},
                        .y = TensorView::contiguous(nullptr, DType::kF32, device(), {1, kRows}),
                        .lora = &lora};
  EXPECT_THAT([&] { matmul_workspace_bytes(ctx(), args); },
              Rejects("lora has a [4, 320] and b [132, 5]"));
}

}  // namespace
}  // namespace qmill::test
