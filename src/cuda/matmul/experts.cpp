// Few slots stream their experts one by one. Many are sorted by expert on the device, and the wgmma
// kernel walks the tiles of that order.
#include "cuda/matmul/experts.h"

#include "cuda/matmul/prepare.h"
#include "cuda/matmul/scratch.h"
#include "cuda/matmul/stream.h"
#include "cuda/matmul/wgmma.h"
#include "cuda/tensor_map.h"

namespace qmill::cuda {
namespace {

MatmulShape shape_of(const ExpertMatmulArgs& args) {
  return {args.ids.elements(),
          args.experts.first.cols,
          {&args.experts.first, 1},
          static_cast<int>(args.experts.count)};
}

struct SortedScratch : Scratch {
  explicit SortedScratch(const MatmulShape& shape, Workspace workspace = {})
      : Scratch(workspace),
        rows(shape.tokens + shape.experts),
        groups{.ranks = take<int>(shape.tokens),
               .starts = take<int>(shape.experts),
               .tiles = take<TokenTile>(shape.tokens / WgmmaPlan::kMinTileTokens + shape.experts),
               .tile_count = take<int>(1),
               .output_offsets = take<int64_t>(rows + WgmmaPlan::kMaxTileTokens)},
        prepared(*this, rows, shape.cols) {}

  int64_t rows;  ///< The slots, and the gaps that keep each expert's first row even.
  Groups groups;
  PreparedRows prepared;
};

void sorted_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args, Workspace workspace) {
  const DeviceGuard guard(ctx.index());
  const MatmulShape shape = shape_of(args);
  const WgmmaPlan plan = plan_wgmma(shape, ctx.info());
  const SortedScratch scratch(shape, workspace);
  const PreparedRows& prepared = scratch.prepared;
  const Routing routing(args);
  const Output out(args);
  launch_group_slots(ctx,
                     {routing, static_cast<int>(shape.tokens), plan.tile_tokens, scratch.groups});
  launch_prepare_activations(
      ctx, {Input(args), prepared.values, prepared.stride, prepared.scales, routing, scratch.groups,
            out.y, out.stride, args.experts.first.rows * out.row_bytes});
  launch_planned_wgmma_matmul(ctx, {.activations = swizzled_tensor_map(
                                        prepared.values, scratch.rows, shape.cols,
                                        2 * prepared.stride, plan.tile_tokens / plan.cluster),
                                    .token_scales = prepared.scales,
                                    .tokens = static_cast<int>(scratch.rows),
                                    .weights = WeightList(shape.weights, WgmmaPlan::kPanelRows),
                                    .out = out,
                                    .plan = plan,
                                    .partial_sums = nullptr,
                                    .flags = nullptr,
                                    .groups = scratch.groups,
                                    .expert_bytes = routing.expert_bytes});
}

}  // namespace

size_t expert_matmul_workspace_bytes(const DeviceContext& ctx, const ExpertMatmulArgs& args) {
  if (plan_stream(shape_of(args), MatmulPath::kAuto, ctx.info())) return 0;
  return SortedScratch(shape_of(args)).bytes();
}

void expert_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args, Workspace workspace,
                   bool same_ids) {
  const MatmulShape shape = shape_of(args);
  if (const auto plan = plan_stream(shape, MatmulPath::kAuto, ctx.info())) {
    launch_stream_matmul(ctx, {.in = Input(args),
                               .weights = WeightList(shape.weights, tiled::kSlabRows),
                               .out = Output(args),
                               .plan = *plan,
                               .routing = Routing(args),
                               .ids_settled = same_ids});
  } else {
    sorted_matmul(ctx, args, workspace);
  }
}

}  // namespace qmill::cuda
