#include "qmill/norm.h"

#include <cmath>
#include <limits>

#include "base/require.h"
#include "cpu/norm.h"
#include "cuda/norm/norm.h"
#include "ops/checks.h"
#include "runtime/dispatch.h"

namespace qmill {

void rms_norm(Context& ctx, const RmsNormArgs& args) {
  const Checks checks("rms_norm", ctx);
  checks.tensor("x", args.x, kFloatTypes, {Checks::kAny, Checks::kAny});
  const int64_t tokens = args.x.shape[0];
  const int64_t cols = args.x.shape[1];
  checks.tensor("weight", args.weight, {DType::kF32}, {cols});
  checks.output("y", args.y, kFloatTypes, {tokens, cols});
  checks.apart_or_same({"y", args.y}, {"x", args.x});
  checks.apart({"y", args.y}, {{"weight", args.weight}});
  require(std::isnormal(args.eps) && args.eps > 0, "rms_norm: eps is ", args.eps,
          ", and must be positive");
  require(tokens <= std::numeric_limits<int32_t>::max(), "rms_norm: x has ", tokens,
          " rows, and must have fewer than 2^31");
  if (args.y.elements() == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::rms_norm(pool, args); },
      [&](auto& gpu) { cuda::rms_norm(gpu, args); });
}

}  // namespace qmill
