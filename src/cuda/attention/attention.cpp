#include "cuda/attention/attention.h"

#include "cuda/attention/params.h"
#include "plan/attention/prefix_pass.h"

namespace qmill::cuda {
namespace {

using attn::TileKernel;

void* place_in(Workspace workspace, size_t offset) {
  return static_cast<std::byte*>(workspace.data) + offset;
}

void run_tiles(const DeviceContext& ctx, const attn::Problem& problem,
               const attn::Preparation& preparation, const attn::Plan& plan, Workspace workspace) {
  attn::TileParams tiles{problem, plan.tiling};
  if (problem.prepares) {
    void* queries =
        place_in(workspace, attn::WorkspaceLayout::of(problem, ctx.info()).queries_offset);
    auto pass = attn::RowPass::before_attention(problem, preparation, queries, plan.operand_type,
                                                problem.keys.dim);
    pass.min_tokens = plan.tiling.min_tokens;
    prepare_rows(ctx, pass);
    tiles.queries = pass.prepared;
  }
  if (plan.tile_kernel == TileKernel::kScalar) launch_scalar(ctx, plan, tiles);
  if (plan.tile_kernel == TileKernel::kMma) launch_mma(ctx, plan, tiles);
  if (plan.tile_kernel == TileKernel::kWgmma) launch_wgmma(ctx, plan, tiles, workspace);
}

void run_decode(const DeviceContext& ctx, const attn::Problem& problem,
                const attn::Preparation& preparation, const attn::Plan& plan, Workspace workspace) {
  const auto params_of = [&](const attn::Problem& pass, const attn::DecodeSplit& split) {
    attn::DecodeParams params{pass, preparation, split};
    params.spread = split.blocks == ctx.info().multiprocessors;
    params.partials = workspace.data;
    params.counters = ctx.counters();
    params.reads_once = split.max_parts.value() == 1 && pass.batch.max_queries == 1;
    return params;
  };
  attn::DecodeParams params = params_of(problem, plan.decode);
  params.clears_spare_rows =
      plan.tile_kernel == TileKernel::kNone && problem.prepares && problem.batch.ragged;

  if (plan.prefixes.units > 0) {
    // The two passes run at the same time, so each has its own partial results and counters.
    const auto layout = attn::WorkspaceLayout::of(problem, ctx.info());
    attn::DecodeParams first = params_of(attn::prefix_pass(problem), plan.prefixes);
    first.partials = place_in(workspace, layout.prefix_partials_offset);
    first.counters += plan.decode.slots();
    first.prefix_results = params.prefix_results =
        place_in(workspace, layout.prefix_results_offset);
    attn::launch_decode<true>(ctx, plan, first);
    // The main pass's blocks take the places that are free, and so are not spread evenly.
    params.spread = false;
  }
  const attn::DecodeShape shape = plan.decode_shape();
  auto launch = shape.wide ? attn::launch_decode<true> : attn::launch_decode<false>;
  if (shape.large()) launch = attn::launch_large_decode;
  launch(ctx, plan, params);
}

}  // namespace

void attention(const DeviceContext& ctx, const attn::Problem& problem,
               const attn::Preparation& preparation, const attn::Plan& plan, Workspace workspace) {
  if (plan.tile_kernel != TileKernel::kNone) run_tiles(ctx, problem, preparation, plan, workspace);
  if (plan.decode.units > 0) run_decode(ctx, problem, preparation, plan, workspace);
}

}  // namespace qmill::cuda
