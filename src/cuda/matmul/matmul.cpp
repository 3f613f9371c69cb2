#include "cuda/matmul/matmul.h"

#include "base/require.h"
#include "cuda/matmul/kernels.h"
#include "cuda/tensor_map.h"
#include "plan/matmul.h"

namespace qmill::cuda {
namespace {

MatmulShape shape_of(const MatmulArgs& args) {
  return {args.x.shape[0], args.x.shape[1], args.weights};
}

/// A wgmma kernel unpacks one format. Calls `launch(weights, first_row, plan)` for each run of
/// weights that share theirs.
template <class Launch>
void for_each_wgmma_launch(const DeviceContext& ctx, MatmulShape shape, Launch launch) {
  int first_row = 0;
  for (std::span<const Weight> rest = shape.weights; !rest.empty();) {
    size_t count = 0;
    int rows = 0;
    while (count < rest.size() && rest[count].format == rest[0].format) {
      rows += static_cast<int>(rest[count++].rows);
    }
    shape.weights = rest.first(count);
    launch(shape.weights, first_row, plan_wgmma(shape, ctx.info()));
    first_row += rows;
    rest = rest.subspan(count);
  }
}

template <int TileTokens = WgmmaPlan::kMinTileTokens>
void launch_for_width(const DeviceContext& ctx, const WgmmaParams& params) {
  if constexpr (TileTokens < WgmmaPlan::kMaxTileTokens) {
    if (params.plan.tile_tokens > TileTokens) return launch_for_width<2 * TileTokens>(ctx, params);
  }
  launch_wgmma_matmul<TileTokens>(ctx, params);
}

void wgmma_matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace) {
  const DeviceGuard guard(ctx.index());
  const Input in(args);
  const WgmmaWorkspace offsets(shape_of(args), ctx.info());
  const auto floats_at = [&](size_t offset) {
    return reinterpret_cast<float*>(static_cast<std::byte*>(workspace.data) + offset);
  };

  // The copy engine reads plain fp16 rows where they are.
  const void* activations = in.x;
  int64_t stride = in.stride;
  float* token_scales = nullptr;
  if (in.dtype != DType::kF16 || in.norm_weight != nullptr || !in.aligned || in.stride < in.cols) {
    activations = workspace.data;
    stride = offsets.activation_stride;
    token_scales = floats_at(offsets.token_scales);
    launch_prepare_activations(ctx, {in, workspace.data, stride, token_scales});
  }
  const auto launch = [&](std::span<const Weight> weights, int first_row, const WgmmaPlan& plan) {
    const int box_rows = plan.tile_tokens / plan.cluster;
    launch_for_width(
        ctx,
        {swizzled_tensor_map(activations, in.tokens, in.cols, 2 * stride, box_rows), token_scales,
         static_cast<int>(in.tokens), WeightList(weights, WgmmaPlan::kPanelRows, first_row),
         Output(args), plan, floats_at(offsets.partial_sums), ctx.counters()});
  };
  for_each_wgmma_launch(ctx, shape_of(args), launch);
}

}  // namespace

size_t matmul_workspace_bytes(const DeviceContext& ctx, const MatmulArgs& args) {
  // Streaming needs none, and where a product streams, so does one of fewer tokens.
  if (plan_stream(shape_of(args), args.path, ctx.info())) return 0;
  return WgmmaWorkspace(shape_of(args), ctx.info()).bytes;
}

std::string describe_matmul(const DeviceContext& ctx, const MatmulArgs& args) {
  if (const auto plan = plan_stream(shape_of(args), args.path, ctx.info())) return concat(*plan);
  std::string text;
  for_each_wgmma_launch(ctx, shape_of(args), [&](auto, int, const WgmmaPlan& plan) {
    text += concat(text.empty() ? "" : "; then ", plan);
  });
  return text;
}

void matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace) {
  if (const auto plan = plan_stream(shape_of(args), args.path, ctx.info())) {
    launch_stream_matmul(
        ctx, {Input(args), WeightList(args.weights, tiled::kSlabRows), Output(args), *plan});
  } else {
    wgmma_matmul(ctx, args, workspace);
  }
}

}  // namespace qmill::cuda
