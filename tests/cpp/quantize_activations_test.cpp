#include <cmath>

#include "qmill/matmul.h"
#include "support/matmul_fixture.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

class QuantizeActivations : public DeviceTest {
 protected:
  /// Quantizes a call's activations, with its norm, and makes the call take them.
  GuardedBuffer quantize(MatmulArgs& args) {
    const int64_t row_bytes = quantized_row_bytes(device(), args.x.shape[1]);
    GuardedBuffer rows(ctx(), args.x.shape[0] * row_bytes);
    const auto out =
        TensorView::contiguous(rows.data(), DType::kU8, device(), {args.x.shape[0], row_bytes});
    quantize_activations(ctx(), {args.x, out, args.norm_weight, args.norm_eps});
    args.x = out;
    args.norm_weight = {};
    return rows;
  }

  void multiply(const MatmulArgs& args) {
    const GuardedBuffer workspace(ctx(), matmul_workspace_bytes(ctx(), args));
    matmul(ctx(), args, workspace.workspace());
  }

  void check(const MatmulCase& c) {
    const MatmulProblem problem(c);
    MatmulCall call(ctx(), problem, kernel());
    const GuardedBuffer rows = quantize(call.args);
    multiply(call.args);
    EXPECT_TRUE(matches_reference(problem, call.arithmetic(), call.y.download())) << c;
  }

  MatmulKernel kernel() const { return device().is_cuda() ? kCudaAuto : kCpuBest; }
};
QMILL_TEST_ON_EVERY_DEVICE(QuantizeActivations);

TEST_P(QuantizeActivations, RandomProductsShareThem) {
  for_random_cases(20, [&](Random& random, uint64_t seed) {
    check({.weights = {{Format::kQ4_1, 40}, {Format::kQ8_0, 130}},
           .tokens = random.pick({0, 1, 9, 70}),
           .cols = 32 * random.integer(1, random.pick({5, 600})),
           .x_type = random_float_type(random),
           .norm = random.coin(),
           .bias = true,
           .x_placement = random_placement(random),
           .seed = seed});
  });
}

TEST_P(QuantizeActivations, SeventyThousandTokensMatch) {
  check({.weights = {{Format::kQ8_0, 5}}, .tokens = 70000, .cols = 32});
}

TEST_P(QuantizeActivations, RoundHalfAwayFromZero) {
  // The identity in Q8_0, whose blocks are an fp16 scale and 32 signed bytes.
  std::vector<std::byte> identity(size_t{32} * 34);
  for (size_t row = 0; row < 32; ++row) {
    identity[34 * row + 1] = std::byte{0x3C};
    identity[34 * row + 2 + row] = std::byte{1};
  }
  const DeviceWeight weight(ctx(), Format::kQ8_0, 32, 32, identity);
  std::vector<double> x = {254, 1, -1, 3, -3, 5, 0.9, -253};
  std::vector<double> wanted = {254, 2, -2, 4, -4, 6, 0, -254};
  x.resize(32);
  wanted.resize(32);
  const auto device_x = DeviceTensor::of(ctx(), DType::kF32, {1, 32}, x);
  const DeviceTensor y(ctx(), DType::kF16, {1, 32});
  MatmulArgs args{.x = device_x.view(), .weights = {&weight.weight(), 1}, .y = y.view()};
  const GuardedBuffer rows = quantize(args);
  multiply(args);
  EXPECT_EQ(y.download(), wanted);
}

TEST_P(QuantizeActivations, WhatCannotTakeThemIsNamed) {
  const MatmulProblem problem({.weights = {{Format::kQ4_0, 8}}, .cols = 64, .norm = true});
  MatmulCall call(ctx(), problem, kernel());
  const TensorView norm_weight = call.args.norm_weight;
  const GuardedBuffer rows = quantize(call.args);
  const auto with_weight = [&](Format format, int64_t cols) {
    const Weight weight{format, 8, cols, device()};
    MatmulArgs args = call.args;
    args.weights = {&weight, 1};
    matmul_workspace_bytes(ctx(), args);
  };
  EXPECT_THAT([&] { with_weight(Format::kF16, 64); }, Rejects("F16 weights take floats"));
  EXPECT_THAT([&] { with_weight(Format::kQ4_0, 32); }, Rejects("matmul: x"));
  call.args.norm_weight = norm_weight;
  EXPECT_THAT([&] { multiply(call.args); }, Rejects("the norm belongs to quantize_activations"));
  EXPECT_THAT([&] { quantized_row_bytes(device(), 40); }, Rejects("40 columns"));
}

}  // namespace
}  // namespace qmill::test
