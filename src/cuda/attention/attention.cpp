#include "cuda/attention/attention.h"

#include "cuda/attention/params.h"

namespace qmill::cuda {

void attention(const DeviceContext& ctx, const attn::Problem& problem,
               const attn::Preparation& preparation, const attn::Plan& plan, Workspace workspace) {
  using attn::TileKernel;
  attn::TileParams tiles{problem, plan.tiling};
  if (problem.prepares && plan.tile_kernel != TileKernel::kNone) {
    void* queries = static_cast<std::byte*>(workspace.data) +
                    attn::WorkspaceLayout::of(problem, ctx.info()).queries_offset;
    auto pass = attn::RowPass::before_attention(problem, preparation, queries, plan.operand_type,
                                                problem.keys.dim);
    pass.min_tokens = plan.tiling.min_tokens;
    prepare_rows(ctx, pass);
    tiles.queries = pass.prepared;
  }
  if (plan.tile_kernel == TileKernel::kScalar) launch_scalar(ctx, plan, tiles);
  if (plan.tile_kernel == TileKernel::kMma) launch_mma(ctx, plan, tiles);
  if (plan.tile_kernel == TileKernel::kWgmma) launch_wgmma(ctx, plan, tiles, workspace);
  if (plan.decode.units == 0) return;
  const bool alone = plan.tile_kernel == TileKernel::kNone;
  const attn::DecodeShape shape = plan.decode_shape();
  auto launch = shape.wide ? attn::launch_decode<true> : attn::launch_decode<false>;
  if (shape.large()) launch = attn::launch_large_decode;
  launch(ctx, plan,
         {problem, preparation, plan.decode, plan.decode.blocks == ctx.info().multiprocessors,
          alone && problem.prepares && problem.batch.ragged, workspace.data, ctx.counters()});
}

}  // namespace qmill::cuda
