#include "support/matmul_fixture.h"

#include "base/integer.h"
#include "base/require.h"
#include "cpu/matmul/matmul.h"
#include "formats/list.h"
#include "runtime/context_state.h"

namespace qmill::test {

MatmulCall::MatmulCall(Context& ctx, const MatmulProblem& problem, const MatmulKernel& kernel)
    : x(DeviceTensor::of(ctx, problem.spec.x_type, {problem.spec.tokens, problem.spec.cols},
                         problem.x(), problem.spec.x_placement)),
      y(ctx, problem.spec.y_type, {problem.spec.tokens, problem.spec.outputs()},
        problem.spec.y_placement),
      ctx_(ctx),
      portable_(kernel.portable) {
  const MatmulCase& c = problem.spec;
  for (size_t i = 0; i < c.weights.size(); ++i) {
    buffers_.emplace_back(ctx, c.weights[i].format, c.weights[i].rows, c.cols);
    problem.pack(ctx, i, weights_.emplace_back(buffers_.back().weight()));
  }
  const auto upload = [&](std::optional<DeviceTensor>& tensor, const std::vector<double>& values) {
    if (values.empty()) return TensorView{};
    tensor.emplace(
        DeviceTensor::of(ctx, DType::kF32, {std::ssize(values)}, values, {c.vector_offset}));
    return tensor->view();
  };
  if (c.accumulate) y.upload(problem.residual);
  args = {.x = x.view(),
          .weights = weights_,
          .y = y.view(),
          .norm_weight = upload(norm_weight_, problem.norm_weight),
          .norm_eps = c.norm_eps,
          .bias = upload(bias_, problem.bias),
          .gate = c.gate,
          .accumulate = c.accumulate,
          .path = kernel.path,
          .precision = kernel.precision};
  workspace_.emplace(ctx, matmul_workspace_bytes(ctx, args));
}

void MatmulCall::enqueue() {
  if (portable_) {
    cpu::matmul(*ctx_.state().pool, args, workspace_->workspace(), cpu::Isa::kPortable);
  } else {
    matmul(ctx_, args, workspace_->workspace());
  }
}

std::string MatmulFixture::name(const testing::TestParamInfo<ParamType>& info) {
  return concat(std::get<0>(info.param).name, "_", std::get<1>(info.param));
}

void MatmulFixture::SetUp() {
  use(kernel().device);
  if (IsSkipped() || HasFatalFailure()) return;
  if (kernel().path == MatmulPath::kWgmma && !on_hopper()) GTEST_SKIP() << "no wgmma";
}

int64_t MatmulFixture::whole_blocks(int64_t cols) const {
  return round_up(cols, visit_format(format(), []<class F>(F) { return F::kValues; }));
}

void MatmulFixture::check(const MatmulCase& c) {
  constexpr int kMaxReports = 3;
  if (failures_ == kMaxReports) return;
  std::string plan;
  std::string fault;
  try {
    const MatmulProblem problem(c);
    MatmulCall call(ctx(), problem, kernel());
    plan = describe_matmul(ctx(), call.args);
    call.enqueue();
    fault = matches_reference(problem, call.arithmetic(), call.y.download()).message();
  } catch (const Error& error) {
    fault = error.what();
  }
  if (fault.empty() && HasFailure() && failures_ == 0) fault = "see above";
  if (fault.empty()) return;
  ++failures_;
  ADD_FAILURE() << c << " (" << plan << "): " << fault;
}

}  // namespace qmill::test
