#include "cuda/glue/round.h"

#include "cuda/glue/apply_each.cuh"

namespace qmill::cuda {
namespace {

constexpr int kMatchThreads = 1024;

/// A block searches one row's text. Most candidates fail at their first token.
__global__ void __launch_bounds__(kMatchThreads)
    match_ngrams_kernel(const __grid_constant__ MatchNgramsArgs p) {
  __shared__ uint32_t best;
  const int row = blockIdx.x, thread = threadIdx.x;
  if (thread == 0) best = 0;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  __syncthreads();  // `best` is cleared.
  uint32_t own = 0;
  for (int position = thread, end = p.latest(row); position < end; position += kMatchThreads)
    own = max(own, p.rank(row, position));
  atomicMax(&best, own);
  __syncthreads();  // `best` is final.
  if (thread > 0 && thread < p.places) p.draft(row, thread, best);
}

}  // namespace

void begin_round(const DeviceContext& ctx, const BeginRoundArgs& args) {
  apply_each(ctx, args, args.rows);
}

void match_ngrams(const DeviceContext& ctx, const MatchNgramsArgs& args) {
  launch(ctx, match_ngrams_kernel, {.grid = dim3(args.rows), .block = kMatchThreads}, args);
}

void pack_drafts(const DeviceContext& ctx, const PackDraftsArgs& args) {
  apply_each(ctx, args, args.rows * args.places);
}

void judge_drafts(const DeviceContext& ctx, const JudgeDraftsArgs& args) {
  apply_each(ctx, args, args.rows);
}

}  // namespace qmill::cuda
