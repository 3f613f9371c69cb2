#include "qmill/norm.h"

#include <cmath>
#include <limits>

#include "base/require.h"
#include "cpu/norm.h"
#include "cuda/norm/norm.h"
#include "ops/checks.h"
#include "ops/norm.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

void check_numbers(const char* op, float eps, int64_t tokens) {
  require(std::isnormal(eps) && eps > 0, op, ": eps is ", eps, ", and must be positive");
  require(tokens <= std::numeric_limits<int32_t>::max(), op, ": there are ", tokens,
          " rows, and there must be fewer than 2^31");
}

}  // namespace

void rms_norm(Context& ctx, const RmsNormArgs& args) {
  const Checks checks("rms_norm", ctx);
  checks.tensor("x", args.x, kFloatTypes, {Checks::kAny, Checks::kAny});
  const int64_t tokens = args.x.shape[0];
  const int64_t cols = args.x.shape[1];
  checks.tensor("weight", args.weight, {DType::kF32}, {cols});
  checks.output("y", args.y, kFloatTypes, {tokens, cols});
  checks.apart_or_same({"y", args.y}, {"x", args.x});
  checks.apart({"y", args.y}, {{"weight", args.weight}});
  check_numbers("rms_norm", args.eps, tokens);
  if (args.y.elements() == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::rms_norm(pool, args); },
      [&](auto& gpu) { cuda::rms_norm(gpu, args); });
}

void add_normed_sum(Context& ctx, const AddNormedSumArgs& args) {
  const Checks checks("add_normed_sum", ctx);
  checks.output("residual", args.residual, {DType::kF32}, {Checks::kAny, Checks::kAny});
  const int64_t tokens = args.residual.shape[0];
  const int64_t cols = args.residual.shape[1];
  checks.tensor("first", args.first, {DType::kF32}, {tokens, cols});
  checks.tensor("second", args.second, {DType::kF32}, {tokens, cols});
  checks.tensor("first_weight", args.first_weight, {DType::kF32}, {cols});
  checks.tensor("second_weight", args.second_weight, {DType::kF32}, {cols});
  checks.tensor("weight", args.weight, {DType::kF32}, {cols});
  check_numbers("add_normed_sum", args.eps, tokens);
  if (args.residual.elements() == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::add_normed_sum(pool, args); },
      [&](auto& gpu) { cuda::add_normed_sum(gpu, args); });
}

}  // namespace qmill
