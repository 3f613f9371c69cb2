#include <array>

#include "support/matmul_fixture.h"

namespace qmill::test {
namespace {

/// Each test spoils a valid call.
class MatmulRejects : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (!IsSkipped() && !HasFatalFailure()) prepare(/*tokens=*/100);
  }

  void prepare(int tokens) {
    const MatmulCase c{
        .weights = {{Format::kQ4_0, 6}}, .tokens = tokens, .cols = 64, .norm = true, .bias = true};
    call_.emplace(ctx(), MatmulProblem(c), kCudaAuto);
    workspace_.emplace(ctx(), matmul_workspace_bytes(ctx(), call_->args) + 1);
    reset();
  }

  /// Also makes the call valid again.
  void expect_error(const std::string& words) {
    EXPECT_THAT([&] { matmul(ctx(), args, workspace); }, Rejects(words));
    reset();
  }

  MatmulArgs args;
  std::array<Weight, MatmulArgs::kMaxWeights + 1> weights;
  Workspace workspace;

 private:
  void reset() {
    args = call_->args;
    weights.fill(args.weights[0]);
    args.weights = std::span(weights).first(1);
    workspace = workspace_->workspace();
  }

  std::optional<MatmulCall> call_;
  std::optional<GuardedBuffer> workspace_;
};

QMILL_TEST_ON_EVERY_DEVICE(MatmulRejects);

void* plus(void* pointer, int bytes) { return static_cast<std::byte*>(pointer) + bytes; }

TEST_P(MatmulRejects, BadWeights) {
  args.weights = {};
  expect_error("got 0 weights");
  args.weights = weights;
  expect_error("got 4 weights");
  args.weights = std::span(weights).first(2);
  weights[1].cols = 32;
  expect_error("64 and 32 columns");
  weights[0].format = Format::kQ4_K;
  expect_error("Q4_K needs a multiple of 256");
  weights[0].format = static_cast<Format>(99);
  expect_error("format 99 is not supported");
  weights[0].rows = -1;
  expect_error("impossible shape [-1, 64]");
  weights[0].data = nullptr;
  expect_error("the weight has no data");
  weights[0].data = plus(weights[0].data, 8);
  expect_error("aligned to 16");
  weights[0].device = Device::cuda(7);
  expect_error("the weight is on cuda:7");
}

TEST_P(MatmulRejects, BadTensors) {
  args.x.shape[1] = 32;
  expect_error("x is f16[100, 32]");
  args.x.dtype = DType::kI32;
  expect_error("x is i32");
  args.x = {};
  expect_error("x is f32[]");
  args.x.strides[1] = 2;
  expect_error("last axis of x has stride 2");
  args.x.data = plus(args.x.data, 1);
  expect_error("aligned to 2");
  args.x.device = Device::cuda(7);
  expect_error("x is on cuda:7");
  args.y.shape[0] = 99;
  expect_error("y is f32[99, 6]");
  args.y.data = nullptr;
  expect_error("y has no data");
  args.norm_weight.dtype = DType::kF16;
  expect_error("norm_weight is f16[64]");
  args.bias.shape[0] = 5;
  expect_error("bias is f32[5]");
}

TEST_P(MatmulRejects, OverlappingOutput) {
  args.y.strides[0] = 5;
  expect_error("y overlaps itself");
  args.y.data = args.x.data;
  expect_error("y overlaps x");
  args.y.data = plus(args.x.data, 64);
  args.y.strides[0] = 32;
  expect_error("y overlaps x");
}

TEST_P(MatmulRejects, NoNeighbouringColumns) {
  auto both = DeviceTensor::of(ctx(), DType::kF32, {100, 70}, std::vector<double>(7000));
  args.x = both.view().slice(1, 0, 64);
  args.y = both.view().slice(1, 64, 6);
  const GuardedBuffer scratch(ctx(), matmul_workspace_bytes(ctx(), args));
  EXPECT_NO_THROW(matmul(ctx(), args, scratch.workspace()));
}

TEST_P(MatmulRejects, BadOptions) {
  args.gate = Activation::kSilu;
  expect_error("y is f32[100, 6]");
  args.gate = Activation::kSilu;
  weights[0].rows = 5;
  expect_error("even number of rows, not 5");
  args.gate = Activation::kSilu;
  args.weights = std::span(weights).first(2);
  expect_error("a gate takes one weight");
  args.gate = static_cast<Activation>(9);
  expect_error("gate 9");
  args.norm_eps = -1;
  expect_error("norm_eps is -1");
  args.path = static_cast<MatmulPath>(9);
  expect_error("path 9");
  if (on_hopper()) return;
  args.path = MatmulPath::kWgmma;
  expect_error(device().is_cuda() ? "needs a Hopper GPU" : "not on the CPU");
}

TEST_P(MatmulRejects, BadWorkspace) {
  prepare(/*tokens=*/2000);  // Too many to stream, which takes no workspace.
  workspace.bytes -= 2;
  expect_error("the workspace has");
  workspace.data = plus(workspace.data, 1);
  expect_error("aligned to 256");
}

}  // namespace
}  // namespace qmill::test
