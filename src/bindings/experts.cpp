#include "qmill/experts.h"

#include "base/require.h"
#include "bindings/contexts.h"
#include "bindings/tensors.h"
#include "qmill/batched_matmul.h"

namespace qmill::bindings {
namespace {

/// Python holds experts as a tensor of bytes, their format's GGUF id and their shape.
ExpertWeights experts_of(const ffi::Tensor& packed, int format, int64_t count, int64_t rows,
                         int64_t cols) {
  const TensorView bytes = view_of("the weight", packed);
  const ExpertWeights experts{{static_cast<Format>(format), rows, cols, bytes.device, bytes.data},
                              count};
  require(static_cast<size_t>(bytes.elements()) == packed_bytes(experts), "the weight's buffer is ",
          bytes, ", and must hold ", packed_bytes(experts), " bytes");
  return experts;
}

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
  const ExpertWeights shape{{static_cast<Format>(format), rows, cols, device_of(device)}, count};
  ffi::Tensor packed = allocate({static_cast<int64_t>(packed_bytes(shape))}, kByte, device);
  for_each_expert(
      experts_of(packed, format, count, rows, cols), blocks,
      [](Context& ctx, const Weight& weight, auto bytes) { pack_weight(ctx, bytes, weight); });
  return packed;
}

void unpack(const ffi::Tensor& packed, int format, int64_t count, int64_t rows, int64_t cols,
            const ffi::Tensor& blocks) {
  for_each_expert(experts_of(packed, format, count, rows, cols), blocks, unpack_weight);
}

void choose(const ffi::Tensor& logits, int score, bool renormalize, const ffi::Tensor& weights,
            const ffi::Tensor& ids) {
  const RouteArgs args{view_of("route: logits", logits), view_of("route: weights", weights),
                       view_of("route: ids", ids), static_cast<RouteScore>(score), renormalize};
  Context& ctx = current_context(args.logits.device);
  run_op(ctx, 0, [&](Workspace) { route(ctx, args); });
}

/// Computes the product, or with `describe` returns its plan.
ffi::Optional<ffi::String> multiply(const ffi::Tensor& x, const ffi::Tensor& packed, int format,
                                    int64_t count, int64_t rows, int64_t cols,
                                    const ffi::Tensor& ids, const ffi::Tensor& y, int path,
                                    bool describe) {
  const ExpertMatmulArgs args{.x = view_of("expert_matmul: x", x),
                              .experts = experts_of(packed, format, count, rows, cols),
                              .ids = view_of("expert_matmul: ids", ids),
                              .y = view_of("expert_matmul: the output", y),
                              .path = static_cast<MatmulPath>(path)};
  Context& ctx = current_context(args.x.device);
  if (describe) return ffi::String(describe_expert_matmul(ctx, args));
  run_op(ctx, expert_matmul_workspace_bytes(ctx, args),
         [&](Workspace workspace) { expert_matmul(ctx, args, workspace); });
  return std::nullopt;
}

void multiply_batch(const ffi::Tensor& x, const ffi::Tensor& packed, int format, int64_t count,
                    int64_t rows, int64_t cols, int64_t inner_weights, const ffi::Tensor& y) {
  const BatchedMatmulArgs args{view_of("batched_matmul: x", x),
                               experts_of(packed, format, count, rows, cols), inner_weights,
                               view_of("batched_matmul: the output", y)};
  Context& ctx = current_context(args.x.device);
  run_op(ctx, batched_matmul_workspace_bytes(ctx, args),
         [&](Workspace workspace) { batched_matmul(ctx, args, workspace); });
}

void feed_forward(const ffi::Tensor& x, const ffi::Tensor& up, int up_format, int64_t up_count,
                  int64_t up_rows, int64_t up_cols, const ffi::Tensor& down, int down_format,
                  int64_t down_count, int64_t down_rows, int64_t down_cols,
                  const ffi::Tensor& weights, const ffi::Tensor& ids, int activation,
                  const ffi::Tensor& y) {
  const ExpertFeedForwardArgs args{
      .x = view_of("expert_feed_forward: x", x),
      .gate_up = experts_of(up, up_format, up_count, up_rows, up_cols),
      .down = experts_of(down, down_format, down_count, down_rows, down_cols),
      .weights = view_of("expert_feed_forward: weights", weights),
      .ids = view_of("expert_feed_forward: ids", ids),
      .y = view_of("expert_feed_forward: the output", y),
      .gate = static_cast<Activation>(activation)};
  Context& ctx = current_context(args.x.device);
  run_op(ctx, expert_feed_forward_workspace_bytes(ctx, args),
         [&](Workspace workspace) { expert_feed_forward(ctx, args, workspace); });
}

}  // namespace

QMILL_EXPORT(pack_experts, pack);
QMILL_EXPORT(unpack_experts, unpack);
QMILL_EXPORT(route, choose);
QMILL_EXPORT(expert_matmul, multiply);
QMILL_EXPORT(batched_matmul, multiply_batch);
QMILL_EXPORT(expert_feed_forward, feed_forward);

}  // namespace qmill::bindings
