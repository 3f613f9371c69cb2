#include "ops/glue.h"

#include "base/require.h"
#include "cpu/glue.h"
#include "cuda/glue/glue.h"
#include "ops/checks.h"
#include "runtime/context_state.h"

namespace qmill {

void select_rows(Context& ctx, const SelectRowsArgs& args) {
  const Checks checks("select_rows", ctx);
  checks.tensor("x", args.x, {DType::kF32}, {Checks::kAny, Checks::kAny});
  checks.tensor("rows", args.rows, {DType::kI32}, {Checks::kAny});
  checks.output("out", args.out, {DType::kF32}, {args.rows.shape[0], args.x.shape[1]});
  if (args.out.elements() == 0) return;
  if (!ctx.device().is_cuda()) {
    cpu::select_rows(args);
  } else if constexpr (kHasCuda) {
    cuda::select_rows(*ctx.state().cuda, args);
  }
}

void apply_gate(Context& ctx, const GateArgs& args) {
  const Checks checks("apply_gate", ctx);
  checks.tensor("gate", args.gate, {DType::kF32}, {Checks::kAny, Checks::kAny});
  const auto shape = {args.gate.shape[0], args.gate.shape[1]};
  checks.tensor("up", args.up, {DType::kF32}, shape);
  checks.output("out", args.out, {DType::kF32, DType::kBF16}, shape);
  require(args.activation != Activation::kNone, "apply_gate: there is no activation");
  if (args.out.elements() == 0) return;
  if (!ctx.device().is_cuda()) {
    cpu::apply_gate(*ctx.state().pool, args);
  } else if constexpr (kHasCuda) {
    cuda::apply_gate(*ctx.state().cuda, args);
  }
}

void rescale(Context& ctx, const RescaleArgs& args) {
  Checks("rescale", ctx).output("x", args.x, {DType::kF32}, {Checks::kAny, Checks::kAny});
  if (args.x.elements() == 0) return;
  if (!ctx.device().is_cuda()) {
    cpu::rescale(*ctx.state().pool, args);
  } else if constexpr (kHasCuda) {
    cuda::rescale(*ctx.state().cuda, args);
  }
}

void advance(Context& ctx, const AdvanceArgs& args) {
  const Checks checks("advance", ctx);
  checks.tensor("tokens", args.tokens, {DType::kI32}, {Checks::kAny});
  checks.output("lengths", args.lengths, {DType::kI32}, {args.tokens.shape[0]});
  checks.output("step", args.step, {DType::kI32}, {1});
  checks.output("history", args.history, {DType::kI32}, {Checks::kAny, args.tokens.shape[0]});
  require(args.history.shape[0] > 0, "advance: history is ", args.history, ", and must have a row");
  if (!ctx.device().is_cuda()) {
    cpu::advance(args);
  } else if constexpr (kHasCuda) {
    cuda::advance(*ctx.state().cuda, args);
  }
}

}  // namespace qmill
