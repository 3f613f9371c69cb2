#include "qmill/recurrence.h"

#include "base/require.h"
#include "bindings/contexts.h"
#include "bindings/records.h"
#include "runtime/runtime.h"

namespace qmill::bindings {

template <>
void list_fields(Fields& field, RecurrentBatch& batch) {
  field("ends", batch.ends);
  field("lengths", batch.lengths);
  field("slots", batch.slots);
  field("resume_all", batch.resume);
  field("resume", batch.resumed);
}

template <>
void list_fields(Fields& field, RgLruArgs& args) {
  field.belong_to("rg_lru");
  field("sequences", args.sequences);
  field("x", args.x);
  field("decay_param", args.decay_param);
  field("gate_x", args.gate_x);
  field("gate_a", args.gate_a);
  field("gate_x_bias", args.gate_x_bias);
  field("gate_a_bias", args.gate_a_bias);
  field("gates", args.gates);
  field("gates_bias", args.gates_bias);
  field("gate_block", args.gate_block);
  field("y", args.y);
  field("y_bias", args.y_bias);
  field("state", args.state);
  field("out", args.out);
}

template <>
void list_fields(Fields& field, GatedDeltaRuleArgs& args) {
  field.belong_to("gated_delta_rule");
  field("sequences", args.sequences);
  field("q", args.q);
  field("k", args.k);
  field("v", args.v);
  field("a", args.a);
  field("b", args.b);
  field("a_log", args.a_log);
  field("dt_bias", args.dt_bias);
  field("head_order", args.head_order);
  field("z", args.z);
  field("norm_weight", args.norm_weight);
  field("norm_eps", args.norm_eps);
  field("drafts", args.drafts);
  field("state", args.state);
  field("out", args.out);
}

template <>
void list_fields(Fields& field, CausalConvArgs& args) {
  field.belong_to("causal_conv");
  field("sequences", args.sequences);
  field("x", args.x);
  field("weight", args.weight);
  field("bias", args.bias);
  field("silu", args.silu);
  field("drafts", args.drafts);
  field("state", args.state);
  field("out", args.out);
}

namespace {

/// The ops do not write padding, and a new tensor must not show what its memory held before.
void clear_padding(Context& ctx, const RecurrentBatch& batch, const TensorView& out) {
  if (batch.ends.present() || batch.lengths.present() || batch.slots.present()) {
    fill_bytes(ctx, out.data, 0, out.elements() * size_of(out.dtype));
  }
}

void scan(const RgLruArgs& args) {
  Context& ctx = current_context(args.x.device);
  clear_padding(ctx, args.sequences, args.out);
  run_op(ctx, rg_lru_workspace_bytes(ctx, args),
         [&](Workspace workspace) { rg_lru(ctx, args, workspace); });
}

void apply_delta_rule(const GatedDeltaRuleArgs& args) {
  Context& ctx = current_context(args.v.device);
  clear_padding(ctx, args.sequences, args.out);
  run_op(ctx, gated_delta_rule_workspace_bytes(ctx, args),
         [&](Workspace workspace) { gated_delta_rule(ctx, args, workspace); });
}

void convolve(const CausalConvArgs& args) {
  Context& ctx = current_context(args.x.device);
  clear_padding(ctx, args.sequences, args.out);
  run_op(ctx, 0, [&](Workspace) { causal_conv(ctx, args); });
}

/// q, k and v lie side by side in the convolution's output. v is as wide as the result.
void convolve_and_apply(const CausalConvArgs& conv, const GatedDeltaRuleArgs& given) {
  const int axis = conv.out.rank - 1;
  const int64_t channels = conv.out.shape[axis], values = given.out.shape[axis];
  const int64_t keys = (channels - values) / 2;
  require(keys > 0 && 2 * keys + values == channels, "convolved_delta_rule: qkv has ", channels,
          " channels, and must have v's ", values, " and equally many for q and k");
  GatedDeltaRuleArgs args = given;
  args.q = conv.out.slice(axis, 0, keys);
  args.k = conv.out.slice(axis, keys, keys);
  args.v = conv.out.slice(axis, 2 * keys, values);
  Context& ctx = current_context(conv.x.device);
  clear_padding(ctx, args.sequences, args.out);
  run_op(ctx, gated_delta_rule_workspace_bytes(ctx, args),
         [&](Workspace workspace) { gated_delta_rule(ctx, conv, args, workspace); });
}

}  // namespace

QMILL_EXPORT_RECORD(RecurrentBatch);
QMILL_EXPORT_RECORD(RgLruArgs);
QMILL_EXPORT_RECORD(GatedDeltaRuleArgs);
QMILL_EXPORT_RECORD(CausalConvArgs);
QMILL_EXPORT(rg_lru, scan);
QMILL_EXPORT(gated_delta_rule, apply_delta_rule);
QMILL_EXPORT(causal_conv, convolve);
QMILL_EXPORT(convolved_delta_rule, convolve_and_apply);

}  // namespace qmill::bindings
