#include "ops/glue.h"

#include "base/require.h"
#include "cpu/glue.h"
#include "cuda/glue/glue.h"
#include "ops/checks.h"
#include "runtime/dispatch.h"

namespace qmill {

void select_rows(Context& ctx, const SelectRowsArgs& args) {
  const Checks checks("select_rows", ctx);
  checks.tensor("x", args.x, {DType::kF32}, {Checks::kAny, Checks::kAny});
  checks.tensor("rows", args.rows, {DType::kI32}, {Checks::kAny});
  checks.output("out", args.out, {DType::kF32}, {args.rows.shape[0], args.x.shape[1]});
  if (args.out.elements() == 0) return;
  dispatch(
      ctx, [&](auto&) { cpu::select_rows(args); },
      [&](auto& gpu) { cuda::select_rows(gpu, args); });
}

void apply_gate(Context& ctx, const GateArgs& args) {
  const Checks checks("apply_gate", ctx);
  checks.tensor("gate", args.gate, {DType::kF32}, {Checks::kAny, Checks::kAny});
  const auto shape = {args.gate.shape[0], args.gate.shape[1]};
  checks.tensor("up", args.up, {DType::kF32}, shape);
  checks.output("out", args.out, {DType::kF32, DType::kBF16}, shape);
  require(args.activation != Activation::kNone, "apply_gate: there is no activation");
  if (args.out.elements() == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::apply_gate(pool, args); },
      [&](auto& gpu) { cuda::apply_gate(gpu, args); });
}

void sigmoid_gate(Context& ctx, const SigmoidGateArgs& args) {
  const Checks checks("sigmoid_gate", ctx);
  checks.output("x", args.x, kFloatTypes, {Checks::kAny, Checks::kAny});
  checks.tensor("gate", args.gate, kFloatTypes,
                {args.x.shape[0], args.gate.shape[1] == 1 ? 1 : args.x.shape[1]});
  if (args.x.elements() == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::sigmoid_gate(pool, args); },
      [&](auto& gpu) { cuda::sigmoid_gate(gpu, args); });
}

void scale_queries(Context& ctx, const ScaleQueriesArgs& args) {
  const Checks checks("scale_queries", ctx);
  checks.output("queries", args.queries, kFloatTypes, {Checks::kAny, Checks::kAny});
  checks.tensor("lengths", args.lengths, {DType::kI32}, {Checks::kAny});
  if (args.row_starts.present()) {
    checks.tensor("row_starts", args.row_starts, {DType::kI32}, {args.lengths.shape[0] + 1});
  }
  require(args.interval > 0, "scale_queries: interval is ", args.interval,
          ", and must be positive");
  if (args.queries.elements() == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::scale_queries(pool, args); },
      [&](auto& gpu) { cuda::scale_queries(gpu, args); });
}

void rescale(Context& ctx, const RescaleArgs& args) {
  Checks("rescale", ctx).output("x", args.x, {DType::kF32}, {Checks::kAny, Checks::kAny});
  if (args.x.elements() == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::rescale(pool, args); },
      [&](auto& gpu) { cuda::rescale(gpu, args); });
}

void patch(Context& ctx, const PatchArgs& args) {
  const Checks checks("patch", ctx);
  checks.output("table", args.table, {DType::kI32}, {Checks::kAny});
  checks.tensor("patches", args.patches, {DType::kI32}, {Checks::kAny, 2});
  if (args.patches.elements() == 0) return;
  dispatch(
      ctx, [&](auto&) { cpu::patch(args); }, [&](auto& gpu) { cuda::patch(gpu, args); });
}

void record_tokens(Context& ctx, const RecordTokensArgs& args) {
  const Checks checks("record_tokens", ctx);
  checks.tensor("tokens", args.tokens, {DType::kI32}, {Checks::kAny});
  const int64_t rows = args.tokens.shape[0];
  checks.tensor("slots", args.slots, {DType::kI32}, {rows});
  checks.output("latest", args.latest, {DType::kI32}, {Checks::kAny});
  checks.output("ids", args.ids, {DType::kI32}, {rows});
  checks.output("lengths", args.lengths, {DType::kI32}, {rows});
  checks.output("draws", args.draws, {DType::kI32}, {rows});
  checks.output("turns", args.turns, {DType::kI32}, {rows});
  checks.output("history", args.history, {DType::kI32}, {Checks::kAny, rows});
  if (rows == 0) return;
  dispatch(
      ctx, [&](auto&) { cpu::record_tokens(args); },
      [&](auto& gpu) { cuda::record_tokens(gpu, args); });
}

}  // namespace qmill
