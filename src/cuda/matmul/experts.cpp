// Products with experts. With few slots, the matrix-vector kernel reads each slot's expert. With
// many, the slots are sorted by expert on the device, and a tiled kernel multiplies each expert's
// slots together.
#include "cuda/matmul/experts.h"

#include "base/require.h"
#include "cuda/matmul/matvec.h"
#include "cuda/matmul/tiled_product.h"
#include "plan/matmul_wgmma8.h"

namespace qmill::cuda {
namespace {

MatmulShape shape_of(const ExpertMatmulArgs& args) {
  return {args.ids.elements(),
          args.experts.first.cols,
          {&args.experts.first, 1},
          static_cast<int>(args.experts.count)};
}

std::optional<MatvecPlan> slots_plan(const DeviceContext& ctx, const ExpertMatmulArgs& args) {
  const ExpertUses uses{static_cast<int>(args.ids.shape[1]), static_cast<int>(args.x.shape[1])};
  return plan_matvec(shape_of(args), uses, args.path, ctx.info());
}

MatvecParams slot_products(const ExpertMatmulArgs& args, const MatvecPlan& plan) {
  return {.in = Input(args),
          .weights = WeightList({&args.experts.first, 1}, tiled::kSlabRows),
          .out = Output(args),
          .plan = plan,
          .routing = Routing(args)};
}

TiledProduct sorted_product(const DeviceContext& ctx, const ExpertMatmulArgs& args) {
  const MatmulShape shape = shape_of(args);
  return {shape, args.path, choose_operands(shape, args.precision, args.path, ctx.info()),
          ctx.info()};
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
        prepared(take_rows(rows, shape.cols)) {}

  int64_t rows;  ///< The slots, and the gaps that keep each expert's first row even.
  Groups groups;
  Rows prepared;
};

/// Whether `before` has left the list of tiles that `plan` needs.
bool has_same_tiles(const DeviceContext& ctx, const ExpertMatmulArgs* before,
                    const TilePlan& plan) {
  if (before == nullptr || slots_plan(ctx, *before)) return false;
  const TiledProduct product = sorted_product(ctx, *before);
  return product.plan().tile_tokens == plan.tile_tokens;
}

void sorted_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args, Workspace workspace,
                   const ExpertMatmulArgs* before) {
  const MatmulShape shape = shape_of(args);
  const TiledProduct product = sorted_product(ctx, args);
  const SortedScratch scratch(shape, workspace);
  const Rows rows = product.in_own_form(scratch.prepared);
  const Routing routing(args);
  const Output out(args);
  const int step = product.plan().width_step();
  if (!has_same_tiles(ctx, before, product.plan())) {
    launch_group_slots(ctx, {routing, static_cast<int>(shape.tokens), Divisor(step),
                             Divisor(product.plan().tile_tokens / step), scratch.groups});
  }
  launch_prepare_activations(ctx, {Input(args), rows, routing, scratch.groups, out.y, out.stride,
                                   args.experts.first.rows * out.row_bytes});
  product.launch(ctx, rows,
                 {.token_scales = rows.scales,
                  .tokens = static_cast<int>(rows.count),
                  .weights = WeightList(shape.weights, TilePlan::kPanelRows),
                  .out = out,
                  .groups = scratch.groups,
                  .expert_bytes = routing.expert_bytes});
}

}  // namespace

size_t expert_matmul_workspace_bytes(const DeviceContext& ctx, const ExpertMatmulArgs& args) {
  if (slots_plan(ctx, args)) return 0;
  return SortedScratch(shape_of(args)).bytes();
}

std::string describe_expert_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args) {
  if (const auto plan = slots_plan(ctx, args)) return concat(*plan);
  return concat("sorted, then ", sorted_product(ctx, args), " at most");
}

void expert_matmul(const DeviceContext& ctx, const ExpertMatmulArgs& args, Workspace workspace,
                   const ExpertMatmulArgs* before) {
  if (const auto plan = slots_plan(ctx, args)) {
    launch_matvec(ctx, slot_products(args, *plan));
  } else {
    sorted_matmul(ctx, args, workspace, before);
  }
}

bool stream_feed_forward(const DeviceContext& ctx, const RouteArgs& choice,
                         const ExpertFeedForwardArgs& args, const ExpertMatmulArgs& gate_up) {
  const ExpertMatmulArgs down{gate_up.y, args.down, args.ids};
  const auto used = static_cast<int>(args.ids.shape[1]);
  const auto slots = slots_plan(ctx, gate_up);
  const auto sums =
      plan_matvec(shape_of(down), {used, used, /*summed=*/true}, MatmulPath::kAuto, ctx.info());
  if (!slots || !sums) return false;
  MatvecParams first = slot_products(gate_up, *slots);
  first.route = choice;
  first.bias = args.gate_up_bias;
  if (args.gate_up_bias.present() || args.swiglu != Swiglu{}) first.swiglu = args.swiglu;
  launch_matvec(ctx, first);
  const MatmulArgs sum{.x = TensorView::contiguous(down.x.data, DType::kF32, down.x.device,
                                                   {args.ids.elements(), args.down.first.cols}),
                       .weights = {&args.down.first, 1},
                       .y = args.y,
                       .accumulate = args.accumulate};
  launch_matvec(ctx, {.in = Input(sum),
                      .weights = WeightList(sum.weights, tiled::kSlabRows),
                      .out = Output(sum),
                      .plan = *sums,
                      .routing = Routing(down),
                      .route = choice,
                      .bias = args.down_bias});
  return true;
}

}  // namespace qmill::cuda
