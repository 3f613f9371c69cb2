// Attention for sequences that bring up to 16 queries, and with a cache also the norm, RoPE and
// append of their tokens, in one kernel. Bound by latency for short sequences and by memory for
// long ones. The narrow kernel is built for one query a sequence, and the wide one for several.
//
// A block finds its pieces of work from the batch's lengths (plan/attention/decode.h). A unit's
// keys are cut into tiles, numbered from the newest, which the warps of its splits take in turn.
// The warps' results are merged through shared memory, and the splits' by the last block to finish,
// both in a fixed order. No block waits for another.
//
// A lone warp issues one instruction in about five cycles, so latency depends mostly on how many
// instructions follow the wait for the kernel that makes the queries. With a settled batch, the
// work split, addresses, RoPE's angles, masks and the first tiles' copies all come before that
// wait.
#pragma once

#include <utility>

#include "cuda/attention/decode_merge.cuh"
#include "cuda/attention/decode_walk.cuh"
#include "cuda/launch.cuh"

namespace qmill::attn {

/// A warp, for `DecodeSplit::pieces`.
struct WarpLanes {
  static constexpr int kCount = 32;

  __device__ static int index() { return threadIdx.x % 32; }
  __device__ static int sum(int value) { return ptx::redux_add(value); }
  __device__ static int sum_before(int value) {
    int total = value;
#pragma unroll
    for (int distance = 1; distance < kCount; distance *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, total, distance);
      if (index() >= distance) total += lower;
    }
    return total - value;
  }
};

/// Gives zeros to the rows that no sequence brings. The last blocks take them, being the most
/// likely to have nothing else to do.
__device__ inline void clear_spare_rows(const DecodeParams& p) {
  const int* starts = p.batch.queries.starts;
#pragma unroll 1
  for (int row = gridDim.x - 1 - blockIdx.x; row < p.queries.tokens; row += gridDim.x) {
    if (row >= starts[0] && row < starts[p.batch.sequences]) continue;
    ptx::griddep_wait();
    clear_row(p.out, row);
  }
}

template <class Config>
__global__ void __launch_bounds__(32 * Config::template For<ptx::kTuring>::kWarps, 2)
    decode_kernel(const __grid_constant__ DecodeParams p) {
  using C = Config::template For<ptx::kTuring>;
  extern __shared__ __align__(128) uint4 memory[];
  auto& shared = *reinterpret_cast<DecodeShared<C>*>(memory);
  if (!p.batch.settled) await_queries<C>(p);
  if (p.spread && !is_prefix_pass<C>(p)) ptx::griddep_launch_dependents();
  if (p.clears_spare_rows) clear_spare_rows(p);

  auto [piece, next] = p.split.template pieces<C::kShape, WarpLanes>(p, blockIdx.x);
  if (!piece.exists()) piece = std::exchange(next, {});
  if (!piece.exists()) return ptx::griddep_wait();
  if (threadIdx.x == 0) shared.next = next;

#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {  // In an open loop, ptxas assumes that warps diverge.
    const DecodeShare<C> share(p, piece);
    if (C::kWide && threadIdx.x == 0) shared.share = share;
    const DecodeShare<C>& kept = C::kWide ? shared.share : share;
    if (share.heads > 0 && share.sequence.tiles.count() > 0) {
      TileWalk<C> walk(p, share, shared);
      prepare_tokens(p, share, shared.rows);
      if (is_prefix_pass<C>(p)) ptx::griddep_launch_dependents();
      __syncthreads();  // The new tokens are complete.
      walk.attend(kept);
    } else {
      ptx::griddep_wait();
    }
    __syncthreads();  // The warps' results are complete.
    if (kept.heads > 0) reduce(p, kept, shared);

    piece = shared.next;
    if (!piece.exists()) break;
    __syncthreads();  // The results have been read.
  }
  if (follows_prefix_pass<C>(p)) ptx::griddep_wait();  // So that this kernel ends after that one.
}

template <class C>
void launch_decode_for(const cuda::DeviceContext& ctx, const DecodeParams& params) {
  using Small = C::template For<true>;
  static_assert(sizeof(DecodeShared<C>) <= DeviceInfo::kAmpereSharedBytes);
  static_assert(sizeof(DecodeShared<Small>) <= DeviceInfo::kTuringSharedBytes);
  const bool small = ctx.info().turing;
  const int needed = small ? sizeof(DecodeShared<Small>) : sizeof(DecodeShared<C>);
  // Half of the shared memory leaves room for one block of the next kernel, and no more.
  const int claimed =
      params.spread && ctx.info().dependent_launch ? ctx.info().half_shared_bytes() : 0;
  launch(ctx, decode_kernel<C>,
         {.grid = dim3(params.split.blocks),
          .block = dim3(32 * (small ? Small::kWarps : C::kWarps)),
          .shared_bytes = std::max(needed, claimed)},
         params);
}

template <int Dim, bool Wide>
void launch_decode_of(const cuda::DeviceContext& ctx, const Plan& plan,
                      const DecodeParams& params) {
  if (params.keys.quantized()) {
    launch_decode_for<DecodeConfig<nv_bfloat16, Dim, true, Wide>>(ctx, params);
  } else if (plan.operand_type == DType::kF16) {
    launch_decode_for<DecodeConfig<half, Dim, false, Wide>>(ctx, params);
  } else {
    launch_decode_for<DecodeConfig<nv_bfloat16, Dim, false, Wide>>(ctx, params);
  }
}

template <bool Wide>
void launch_decode(const cuda::DeviceContext& ctx, const Plan& plan, const DecodeParams& params) {
  with_dim<kMaxHeadDim / 2>(plan.padded_dim,
                            [&]<int Dim>() { launch_decode_of<Dim, Wide>(ctx, plan, params); });
}

}  // namespace qmill::attn
