#include "qmill/attention.h"

#include <algorithm>
#include <utility>

#include "base/require.h"
#include "bindings/attention_rules.h"
#include "bindings/contexts.h"
#include "runtime/runtime.h"

namespace qmill::bindings {
namespace {

/// Gives a mask or bias the leading axes that broadcasting implies.
TensorView with_four_axes(TensorView view) {
  for (; view.present() && view.rank < 4; ++view.rank) {
    std::shift_right(view.shape.begin(), view.shape.end(), 1);
    std::shift_right(view.strides.begin(), view.strides.end(), 1);
    view.shape[0] = 1;
  }
  return view;
}

AttentionPath path_of(const std::string& op, const ffi::String& name) {
  if (name == "auto") return AttentionPath::kAuto;
  if (name == "mma") return AttentionPath::kMma;
  require(name == "wgmma", op, ": unknown path ", name, ": use auto, mma or wgmma");
  return AttentionPath::kWgmma;
}

/// Computes attention, or with `describe` returns its plan.
ffi::Optional<ffi::String> attend(const ffi::Tensor& q, const ffi::Tensor& k, const ffi::Tensor& v,
                                  const ffi::Tensor& out, const OptionalTensor& log_sum_exp,
                                  const OptionalTensor& query_lengths,
                                  const OptionalTensor& query_starts,
                                  const OptionalTensor& key_lengths,
                                  const OptionalTensor& key_starts, bool causal,
                                  const ffi::Array<ffi::Any>& packed_rules, bool describe) {
  const AttentionRules rules = AttentionRules::of("attention", packed_rules);
  const AttentionArgs args{.q = view_of("attention: q", q),
                           .k = view_of("attention: k", k),
                           .v = view_of("attention: v", v),
                           .out = view_of("attention: the output", out),
                           .log_sum_exp = view_of("attention: the log-sum-exp", log_sum_exp),
                           .causal = causal,
                           .mask = rules.mask,
                           .scores = rules.scores,
                           .queries = {view_of("attention: query_lengths", query_lengths),
                                       view_of("attention: query_starts", query_starts)},
                           .keys = {view_of("attention: key_lengths", key_lengths),
                                    view_of("attention: key_starts", key_starts)},
                           .path = rules.path};
  Context& ctx = current_context(args.q.device);
  if (describe) return ffi::String(describe_attention(ctx, args));
  run_attention(ctx, args);
  return std::nullopt;
}

void fill_t5_buckets(int buckets, int max_distance, bool bidirectional, const ffi::Tensor& out) {
  const std::vector<int32_t> found = t5_buckets(buckets, max_distance, bidirectional);
  const std::span bytes = host_bytes("t5_buckets: the output", out);
  require(bytes.size() == std::span(found).size_bytes(),
          "t5_buckets: the output has the wrong size");
  std::ranges::copy(std::as_bytes(std::span(found)), bytes.begin());
}

}  // namespace

void run_attention(Context& ctx, const AttentionArgs& args) {
  run_op(ctx, attention_workspace_bytes(ctx, args), [&](Workspace workspace) {
    // The op does not write rows that belong to no sequence, and a new tensor must not show what
    // its memory held before.
    for (const TensorView& output : {args.out, args.log_sum_exp}) {
      if (args.queries.starts.present() && output.elements() > 0)
        fill_bytes(ctx, output.data, 0, output.elements() * size_of(output.dtype));
    }
    attention(ctx, args, workspace);
  });
}

AttentionRules AttentionRules::of(const std::string& op, const ffi::Array<ffi::Any>& packed) {
  int64_t next = 0;
  const auto integer = [&](const char* name) {
    const auto value = packed[next++].cast<int64_t>();
    require(std::in_range<int>(value), op, ": ", name, " is ", value,
            ", which does not fit in 32 bits");
    return static_cast<int>(value);
  };
  const auto real = [&]() -> std::optional<float> {
    const ffi::Any value = packed[next++];
    if (value == nullptr) return std::nullopt;
    return value.cast<float>();
  };
  const auto tensor = [&](const char* name) {
    return view_of(concat(op, ": ", name), packed[next++].cast<OptionalTensor>());
  };
  // The parts of a braced list are evaluated in order.
  return {.mask = {integer("window"),
                   integer("sink_tokens"),
                   {integer("block_size"), integer("local_blocks"), integer("vertical_stride"),
                    integer("per_head") != 0},
                   with_four_axes(tensor("mask"))},
          .scores = {real(), real().value_or(0), tensor("alibi_slopes"), tensor("relative_bias"),
                     with_four_axes(tensor("bias")), tensor("sink_logits")},
          .path = path_of(op, packed[next++].cast<ffi::String>())};
}

QMILL_EXPORT(attention, attend);
QMILL_EXPORT(t5_buckets, fill_t5_buckets);

}  // namespace qmill::bindings
