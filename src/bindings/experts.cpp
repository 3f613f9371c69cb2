#include "qmill/experts.h"

#include "bindings/contexts.h"
#include "bindings/weights.h"
#include "qmill/batched_matmul.h"

namespace qmill::bindings {

template <>
void list_fields(Fields& field, ExpertWeights& experts) {
  TensorView bytes;
  field("packed", bytes);
  field("format", experts.first.format);
  field("count", experts.count);
  field("rows", experts.first.rows);
  field("cols", experts.first.cols);
  experts.first.device = bytes.device;
  experts.first.data = bytes.data;
  if (field.are_read()) check_buffer(bytes, packed_bytes(experts));
}

template <>
void list_fields(Fields& field, RouteArgs& args) {
  field.belong_to("route");
  field("logits", args.logits);
  field("weights", args.weights);
  field("ids", args.ids);
  field("score", args.score);
  field("renormalize", args.renormalize);
  field("bias", args.bias);
  field("scales", args.scales);
  field("shared", args.shared);
}

template <>
void list_fields(Fields& field, ExpertMatmulArgs& args) {
  field.belong_to("expert_matmul");
  field("x", args.x);
  field("w", args.experts);
  field("ids", args.ids);
  field("out", args.y);
  field("path", args.path);
  field("precision", args.precision);
}

template <>
void list_fields(Fields& field, BatchedMatmulArgs& args) {
  field.belong_to("batched_matmul");
  field("x", args.x);
  field("w", args.weights);
  field("inner_weights", args.inner_weights);
  field("out", args.y);
}

template <>
void list_fields(Fields& field, ExpertFeedForwardArgs& args) {
  field.belong_to("expert_feed_forward");
  field("x", args.x);
  field("gate_up", args.gate_up);
  field("down", args.down);
  field("weights", args.weights);
  field("ids", args.ids);
  field("activation", args.gate);
  field("gate_up_bias", args.gate_up_bias);
  field("down_bias", args.down_bias);
  field("swiglu_alpha", args.swiglu.alpha);
  field("swiglu_beta", args.swiglu.beta);
  field("swiglu_limit", args.swiglu.limit);
  field("precision", args.precision);
  field("bf16_intermediates", args.bf16_intermediates);
  field("out", args.y);
}

namespace {

/// Calls `body(ctx, weight, blocks)` for each expert, with its share of `blocks`.
template <class Body>
void for_each_expert(const ExpertWeights& experts, const ffi::Tensor& blocks, Body body) {
  const std::span<std::byte> all = host_bytes("blocks", blocks);
  const size_t share = all.size() / experts.count;
  Context& ctx = current_context(experts.first.device);
  for (int64_t e = 0; e < experts.count; ++e) body(ctx, experts[e], all.subspan(e * share, share));
}

ffi::Tensor pack(const ffi::Tensor& blocks, int format, int64_t count, int64_t rows, int64_t cols,
                 DLDevice device) {
  ExpertWeights experts{{static_cast<Format>(format), rows, cols, device_of(device)}, count};
  ffi::Tensor packed = allocate({static_cast<int64_t>(packed_bytes(experts))}, kByte, device);
  experts.first.data = packed.data_ptr();
  for_each_expert(experts, blocks, [](Context& ctx, const Weight& weight, auto bytes) {
    pack_weight(ctx, bytes, weight);
  });
  return packed;
}

void unpack(const ExpertWeights& experts, const ffi::Tensor& blocks) {
  for_each_expert(experts, blocks, unpack_weight);
}

void choose(const RouteArgs& args) {
  Context& ctx = current_context(args.logits.device);
  run_op(ctx, 0, [&](Workspace) { route(ctx, args); });
}

void multiply(const ExpertMatmulArgs& args) {
  Context& ctx = current_context(args.x.device);
  run_op(ctx, expert_matmul_workspace_bytes(ctx, args),
         [&](Workspace workspace) { expert_matmul(ctx, args, workspace); });
}

ffi::String describe(const ExpertMatmulArgs& args) {
  return describe_expert_matmul(current_context(args.x.device), args);
}

void multiply_batch(const BatchedMatmulArgs& args) {
  Context& ctx = current_context(args.x.device);
  run_op(ctx, batched_matmul_workspace_bytes(ctx, args),
         [&](Workspace workspace) { batched_matmul(ctx, args, workspace); });
}

void feed_forward(const ExpertFeedForwardArgs& args) {
  Context& ctx = current_context(args.x.device);
  run_op(ctx, expert_feed_forward_workspace_bytes(ctx, args),
         [&](Workspace workspace) { expert_feed_forward(ctx, args, workspace); });
}

void route_and_feed_forward(const RouteArgs& choice, const ExpertFeedForwardArgs& args) {
  Context& ctx = current_context(args.x.device);
  run_op(ctx, expert_feed_forward_workspace_bytes(ctx, args),
         [&](Workspace workspace) { expert_feed_forward(ctx, choice, args, workspace); });
}

}  // namespace

QMILL_EXPORT_RECORD(ExpertWeights);
QMILL_EXPORT_RECORD(RouteArgs);
QMILL_EXPORT_RECORD(ExpertMatmulArgs);
QMILL_EXPORT_RECORD(BatchedMatmulArgs);
QMILL_EXPORT_RECORD(ExpertFeedForwardArgs);
QMILL_EXPORT(pack_experts, pack);
QMILL_EXPORT(unpack_experts, unpack);
QMILL_EXPORT(route, choose);
QMILL_EXPORT(expert_matmul, multiply);
QMILL_EXPORT(describe_expert_matmul, describe);
QMILL_EXPORT(batched_matmul, multiply_batch);
QMILL_EXPORT(expert_feed_forward, feed_forward);
QMILL_EXPORT(routed_feed_forward, route_and_feed_forward);

}  // namespace qmill::bindings
