#include "cuda/matmul/matmul.h"

#include "base/require.h"
#include "cuda/matmul/prepare.h"
#include "cuda/matmul/scratch.h"
#include "cuda/matmul/stream.h"
#include "cuda/matmul/wgmma.h"
#include "cuda/tensor_map.h"

namespace qmill::cuda {
namespace {

MatmulShape shape_of(const MatmulArgs& args) {
  return {args.x.shape[0], args.x.shape[1], args.weights};
}

Prefetch prefetch_of(const Weight* weight) {
  if (weight == nullptr) return {};
  const WeightList list({weight, 1}, tiled::kSlabRows);
  const int bytes = prefetched_slab_bytes(*weight);
  return {list.parts[0].slabs, list.parts[0].slab_bytes, bytes > 0 ? list.groups : 0, bytes};
}

/// A wgmma kernel unpacks one format, so each run of weights that share theirs gets a launch. The
/// launches run side by side, on multiprocessors of their own.
struct WgmmaLaunch {
  std::span<const Weight> weights;
  int first_row = 0;
  int first_block = 0;
  WgmmaPlan plan{};
};

template <class Visitor>
void for_each_wgmma_launch(const DeviceContext& ctx, MatmulShape rest, Visitor visit) {
  WgmmaLaunch launch;
  while (!rest.weights.empty()) {
    size_t count = 1;
    while (count < rest.weights.size() && rest.weights[count].format == rest.weights[0].format)
      ++count;
    const MatmulShape run{rest.tokens, rest.cols, rest.weights.first(count)};
    DeviceInfo share = ctx.info();
    share.multiprocessors -= launch.first_block;
    if (const auto later = static_cast<int>(rest.weights.size() - count); later > 0) {
      const int fair =
          first_launch_share(run, {rest.tokens, rest.cols, rest.weights.subspan(count)}, share);
      share.multiprocessors = std::clamp(fair, 1, share.multiprocessors - later);
    }
    launch.weights = run.weights;
    launch.plan = plan_wgmma(run, share);
    visit(launch);
    launch.first_row += static_cast<int>(run.row_groups(1));
    launch.first_block += launch.plan.blocks();
    rest.weights = rest.weights.subspan(count);
  }
}

/// It also serves any plan for fewer tokens.
struct WgmmaScratch : Scratch {
  WgmmaScratch(const DeviceContext& ctx, const MatmulShape& shape, Workspace workspace = {})
      : Scratch(workspace),
        prepared(*this, shape.tokens, shape.cols),
        block_sums(int64_t{WgmmaPlan::kPanelRows} * widest_wgmma_tile(shape.tokens)),
        partial_sums(take<float>(ctx.info().multiprocessors * block_sums)) {}

  PreparedRows prepared;
  int64_t block_sums;
  float* partial_sums;
};

void wgmma_matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace) {
  const DeviceGuard guard(ctx.index());
  const Input in(args);
  const WgmmaScratch scratch(ctx, shape_of(args), workspace);
  const PreparedRows& prepared = scratch.prepared;
  const bool in_place = in.is_plain() && in.stride >= in.cols;
  if (!in_place)
    launch_prepare_activations(ctx, {in, prepared.values, prepared.stride, prepared.scales});
  for_each_wgmma_launch(ctx, shape_of(args), [&](const WgmmaLaunch& launch) {
    launch_planned_wgmma_matmul(
        ctx,
        {.activations = swizzled_tensor_map(in_place ? in.x : prepared.values, in.tokens, in.cols,
                                            2 * (in_place ? in.stride : prepared.stride),
                                            launch.plan.tile_tokens / launch.plan.cluster),
         .token_scales = in_place ? nullptr : prepared.scales,
         .tokens = static_cast<int>(in.tokens),
         .weights = WeightList(launch.weights, WgmmaPlan::kPanelRows, launch.first_row),
         .out = Output(args),
         .plan = launch.plan,
         .partial_sums = scratch.partial_sums + launch.first_block * scratch.block_sums,
         .flags = ctx.counters() + int64_t{launch.first_block} * WgmmaPlan::kPanelSlabs,
         .joins_previous = launch.first_block > 0});
  });
}

}  // namespace

size_t matmul_workspace_bytes(const DeviceContext& ctx, const MatmulArgs& args) {
  // Streaming needs none, and where a product streams, so does one of fewer tokens.
  if (plan_stream(shape_of(args), args.path, ctx.info())) return 0;
  return WgmmaScratch(ctx, shape_of(args)).bytes();
}

std::string describe_matmul(const DeviceContext& ctx, const MatmulArgs& args) {
  if (const auto plan = plan_stream(shape_of(args), args.path, ctx.info())) return concat(*plan);
  std::string text;
  for_each_wgmma_launch(ctx, shape_of(args), [&](const WgmmaLaunch& launch) {
    text += concat(text.empty() ? "" : "; beside ", launch.plan);
  });
  return text;
}

void matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace) {
  if (const auto plan = plan_stream(shape_of(args), args.path, ctx.info())) {
    launch_stream_matmul(ctx, {Input(args), WeightList(args.weights, tiled::kSlabRows),
                               Output(args), *plan, prefetch_of(args.prefetch)});
  } else {
    wgmma_matmul(ctx, args, workspace);
  }
}

}  // namespace qmill::cuda
