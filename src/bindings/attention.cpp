#include "bindings/attention.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "base/require.h"
#include "bindings/contexts.h"
#include "runtime/runtime.h"

namespace qmill::bindings {
namespace {

/// Gives a mask or bias the leading axes that broadcasting implies.
TensorView with_four_axes(const ArgumentName& name, const ffi::Tensor& tensor) {
  TensorView view = view_of(name, tensor);
  for (; view.present() && view.rank < 4; ++view.rank) {
    std::shift_right(view.shape.begin(), view.shape.end(), 1);
    std::shift_right(view.strides.begin(), view.strides.end(), 1);
    view.shape[0] = 1;
  }
  return view;
}

AttentionPath path_of(std::string_view op, std::string_view name) {
  if (name == "auto") return AttentionPath::kAuto;
  if (name == "mma") return AttentionPath::kMma;
  require(name == "wgmma", op, ": unknown path ", name, ": use auto, mma or wgmma");
  return AttentionPath::kWgmma;
}

/// For outputs that are new and contiguous.
void attend(const AttentionArgs& args) {
  Context& ctx = current_context(args.q.device);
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

ffi::String describe(const AttentionArgs& args) {
  return describe_attention(current_context(args.q.device), args);
}

void fill_t5_buckets(int buckets, int max_distance, bool bidirectional, const ffi::Tensor& out) {
  const std::vector<int32_t> found = t5_buckets(buckets, max_distance, bidirectional);
  const std::span bytes = host_bytes("t5_buckets: the output", out);
  require(bytes.size() == std::span(found).size_bytes(),
          "t5_buckets: the output has the wrong size");
  std::ranges::copy(std::as_bytes(std::span(found)), bytes.begin());
}

}  // namespace

template <>
void list_fields(Fields& field, BlockSparsity& blocks) {
  field("block_size", blocks.block_size);
  field("local_blocks", blocks.local_blocks);
  field("vertical_stride", blocks.vertical_stride);
  field("per_head", blocks.per_head);
}

template <>
void list_fields(Fields& field, AttentionRules& rules) {
  field("window", rules.mask.window);
  field("sink_tokens", rules.mask.sink_tokens);
  field("block_sparsity", rules.mask.blocks);
  field("mask", rules.mask.keep, with_four_axes);
  field("scale", rules.scores.scale);
  field("soft_cap", rules.scores.soft_cap);
  field("alibi_slopes", rules.scores.alibi_slopes);
  field("relative_bias", rules.scores.relative_bias);
  field("bias", rules.scores.bias, with_four_axes);
  field("sink_logits", rules.scores.sink_logits);
  std::string path = "auto";
  field("path", path);
  rules.path = path_of(field.op(), path);
}

template <>
void list_fields(Fields& field, AttentionArgs& args) {
  field.belong_to("attention");
  field("q", args.q);
  field("k", args.k);
  field("v", args.v);
  field("cache", args.cache);
  field("page_table", args.page_table);
  field("out", args.out);
  field("log_sum_exp", args.log_sum_exp);
  field("causal", args.causal);
  field("query_lengths", args.queries.lengths);
  field("query_starts", args.queries.starts);
  field("key_lengths", args.keys.lengths);
  field("key_starts", args.keys.starts);
  list_rules(field, args);
}

QMILL_EXPORT_RECORD(BlockSparsity);
QMILL_EXPORT_RECORD(AttentionRules);
QMILL_EXPORT_RECORD(AttentionArgs);
QMILL_EXPORT(attention, attend);
QMILL_EXPORT(describe_attention, describe);
QMILL_EXPORT(t5_buckets, fill_t5_buckets);

}  // namespace qmill::bindings
