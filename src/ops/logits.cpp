#include "ops/logits.h"

#include "base/require.h"
#include "cpu/logits.h"
#include "cuda/sample/logits.h"
#include "ops/checks.h"
#include "runtime/dispatch.h"

namespace qmill {

void edit_logits(Context& ctx, const EditLogitsArgs& args) {
  const Checks checks("edit_logits", ctx);
  checks.output("logits", args.logits, {DType::kF32}, {Checks::kAny, Checks::kAny});
  checks.tensor("edits", args.edits, {DType::kI32}, {Checks::kAny, kEditWords});
  if (args.edits.elements() == 0) return;
  dispatch(
      ctx, [&](auto&) { cpu::edit_logits(args); },
      [&](auto& gpu) { cuda::edit_logits(gpu, args); });
}

void mask_logits(Context& ctx, const MaskLogitsArgs& args) {
  const Checks checks("mask_logits", ctx);
  checks.output("logits", args.logits, {DType::kF32}, {Checks::kAny, Checks::kAny});
  checks.tensor("masks", args.masks, {DType::kI32},
                {Checks::kAny, 1 + mask_words(args.logits.shape[1])});
  if (args.masks.elements() == 0 || args.logits.elements() == 0) return;
  dispatch(
      ctx, [&](auto&) { cpu::mask_logits(args); },
      [&](auto& gpu) { cuda::mask_logits(gpu, args); });
}

void log_probabilities(Context& ctx, const LogprobArgs& args) {
  const Checks checks("log_probabilities", ctx);
  checks.tensor("logits", args.logits, {DType::kF32}, {Checks::kAny, Checks::kAny});
  const int64_t rows = args.logits.shape[0];
  checks.tensor("tokens", args.tokens, {DType::kI32}, {rows});
  checks.tensor("alternatives", args.alternatives, {DType::kI32}, {rows});
  checks.output("ids", args.ids, {DType::kI32}, {rows, Checks::kAny});
  checks.output("logprobs", args.logprobs, {DType::kF32}, {rows, 1 + args.ids.shape[1]});
  require(args.logits.shape[1] > 0 && args.ids.shape[1] <= args.logits.shape[1],
          "log_probabilities: logits is ", args.logits, ", which is too narrow for ids, ",
          args.ids);
  if (rows == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::log_probabilities(pool, args); },
      [&](auto& gpu) { cuda::log_probabilities(gpu, args); });
}

}  // namespace qmill
