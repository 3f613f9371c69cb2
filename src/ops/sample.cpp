#include "ops/sample.h"

#include <cmath>

#include "base/require.h"
#include "cpu/sample.h"
#include "cuda/sample/sample.h"
#include "ops/checks.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

constexpr int64_t kMaxVocab = 1 << 24;

void check(const Checks& checks, const SampleArgs& args) {
  checks.tensor("logits", args.logits, {DType::kF32}, {Checks::kAny, Checks::kAny});
  require(args.logits.shape[1] > 0 && args.logits.shape[1] <= kMaxVocab, "sample: logits is ",
          args.logits, ", and must have 1 to ", kMaxVocab, " columns");
  checks.tensor("settings", args.settings, {DType::kI32}, {args.rows(), kSamplingWords});
  checks.tensor("draws", args.draws, {DType::kI32}, {args.rows()});
  checks.output("tokens", args.tokens, {DType::kI32}, {args.rows()});
}

}  // namespace

void check_sampling(const Sampling& sampling) {
  require(sampling.top_k >= 0, "top_k is ", sampling.top_k, ", and must not be negative");
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top_p is ", sampling.top_p,
          ", and must be from 0 to 1");
  require(sampling.min_p >= 0 && sampling.min_p <= 1, "min_p is ", sampling.min_p,
          ", and must be from 0 to 1");
  require(sampling.temperature >= 0 && std::isfinite(sampling.temperature), "temperature is ",
          sampling.temperature, ", and must be finite and not negative");
}

size_t sample_workspace_bytes(const Context& ctx, const SampleArgs& args) {
  check(Checks("sample", ctx, Checks::Scope::kShapes), args);
  return dispatch(
      ctx, [&](auto& pool) { return cpu::sample_workspace_bytes(pool, args); },
      [&](auto&) { return cuda::sample_workspace_bytes(args); });
}

void sample(Context& ctx, const SampleArgs& args, Workspace workspace) {
  const Checks checks("sample", ctx);
  check(checks, args);
  checks.workspace(workspace, sample_workspace_bytes(ctx, args));
  if (args.rows() == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::sample(pool, args, workspace); },
      [&](auto& gpu) { cuda::sample(gpu, args, workspace); });
}

}  // namespace qmill
