#include "qmill/unfused.h"

#include "base/require.h"
#include "bindings/attention_rules.h"
#include "bindings/contexts.h"

namespace qmill::bindings {
namespace {

void weigh(const ffi::Tensor& x, const ffi::Tensor& y, const OptionalTensor& query_lengths,
           const OptionalTensor& key_lengths, bool causal,
           const ffi::Array<ffi::Any>& packed_rules) {
  const AttentionRules rules = AttentionRules::of("softmax", packed_rules);
  require(rules.path == AttentionPath::kAuto, "softmax: there is no path to force");
  const SoftmaxArgs args{view_of("softmax: x", x),
                         view_of("softmax: the output", y),
                         causal,
                         rules.mask,
                         rules.scores,
                         view_of("softmax: query_lengths", query_lengths),
                         view_of("softmax: key_lengths", key_lengths)};
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { softmax(ctx, args); });
}

void convert_tensor(const ffi::Tensor& x, const ffi::Tensor& y, const OptionalTensor& scale,
                    const OptionalTensor& bias, const OptionalTensor& gain,
                    const OptionalTensor& rows) {
  ConvertArgs args{.scale = view_of("convert: scale", scale),
                   .bias = view_of("convert: bias", bias),
                   .gain = view_of("convert: gain", gain),
                   .rows = view_of("convert: rows", rows)};
  args.x = convertible_view("convert: x", x, args.x_bytes);
  args.y = convertible_view("convert: out", y, args.y_bytes);
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { convert(ctx, args); });
}

}  // namespace

QMILL_EXPORT(softmax, weigh);
QMILL_EXPORT(convert, convert_tensor);

}  // namespace qmill::bindings
