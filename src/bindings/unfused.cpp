#include "qmill/unfused.h"

#include "base/require.h"
#include "bindings/attention.h"
#include "bindings/contexts.h"

namespace qmill::bindings {

template <>
void list_fields(Fields& field, SoftmaxArgs& args) {
  field.belong_to("softmax");
  field("x", args.x);
  field("out", args.y);
  field("causal", args.causal);
  field("query_lengths", args.query_lengths);
  field("key_lengths", args.key_lengths);
  AttentionRules rules;
  field("rules", rules);
  require(rules.path == AttentionPath::kAuto, "softmax: there is no path to force");
  args.mask = rules.mask;
  args.scores = rules.scores;
}

template <>
void list_fields(Fields& field, ConvertArgs& args) {
  field.belong_to("convert");
  field("x", args.x, args.x_bytes);
  field("out", args.y, args.y_bytes);
  field("scale", args.scale);
  field("bias", args.bias);
  field("gain", args.gain);
  field("rows", args.rows);
}

namespace {

void weigh(const SoftmaxArgs& args) {
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { softmax(ctx, args); });
}

void convert_tensor(const ConvertArgs& args) {
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { convert(ctx, args); });
}

}  // namespace

QMILL_EXPORT_RECORD(SoftmaxArgs);
QMILL_EXPORT_RECORD(ConvertArgs);
QMILL_EXPORT(softmax, weigh);
QMILL_EXPORT(convert, convert_tensor);

}  // namespace qmill::bindings
