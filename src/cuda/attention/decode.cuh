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
// instructions follow the wait for the kernel that computes the queries. If the batch is `settled`,
// no running kernel writes its lengths or its cache. The work split, addresses, RoPE's angles,
// masks and the first tiles' copies then all come before that wait.
#pragma once

#include <utility>

#include "cuda/attention/decode_merge.cuh"
#include "cuda/attention/decode_walk.cuh"
#include "cuda/launch.cuh"
#include "cuda/overlap.h"

namespace qmill::attn {

/// The warp operations with which `DecodeSplit::pieces` scans the batch on the device.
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

/// Writes zeros to the output rows that belong to no sequence. The last blocks take them, because
/// they are the most likely to have no other work.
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
__global__ void __launch_bounds__(32 * Config::template For<ptx::kTuring>::kWarps,
                                  Config::kShape.multiprocessor_blocks())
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
  for (int pass = 0; pass < 2; ++pass) {  // Without a bound, ptxas assumes that warps diverge.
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
  // The next kernel waits only for this one, so this one must not end before the prefix pass.
  if (follows_prefix_pass<C>(p)) ptx::griddep_wait();
}

/// The shared memory that a block requests so that no two blocks share a multiprocessor. It is 0
/// unless the launch is `spread` and the GPU has dependent launch.
inline int claimed_bytes(const cuda::DeviceContext& ctx, const DecodeParams& params) {
  const DeviceInfo& info = ctx.info();
  if (!params.spread || !info.dependent_launch) return 0;
  // Half of the shared memory leaves room for exactly one block of the next kernel. But with many
  // tokens the previous product may fill the multiprocessors, and behind it `Overlap` does not let
  // blocks of half the size start early. A block that takes nearly all of the shared memory can
  // start as soon as one of that product's blocks has ended.
  constexpr int kFewTokens = 8;
  const bool whole = params.queries.tokens > kFewTokens && !params.batch.prefixes.present() &&
                     ctx.overlap().bars_halves(ctx.stream());
  return whole ? info.shared_bytes - DeviceInfo::kSpareSharedBytes : info.half_shared_bytes();
}

template <class C>
void launch_decode_for(const cuda::DeviceContext& ctx, const DecodeParams& params) {
  using OnTuring = C::template For<true>;
  static_assert(sizeof(DecodeShared<C>) <= DeviceInfo::kAmpereSharedBytes);
  static_assert(sizeof(DecodeShared<OnTuring>) <= DeviceInfo::kTuringSharedBytes);
  const bool turing = ctx.info().turing;
  const int needed = turing ? sizeof(DecodeShared<OnTuring>) : sizeof(DecodeShared<C>);
  launch(ctx, decode_kernel<C>,
         {.grid = dim3(params.split.blocks),
          .block = dim3(32 * (turing ? OnTuring::kWarps : C::kWarps)),
          .shared_bytes = std::max(needed, claimed_bytes(ctx, params))},
         params);
}

template <int Dim, bool Wide, bool Small = false>
void launch_decode_of(const cuda::DeviceContext& ctx, const Plan& plan,
                      const DecodeParams& params) {
  if constexpr (!Small && DecodeShape{Dim, Wide}.may_be_small()) {
    if (plan.small_blocks) return launch_decode_of<Dim, Wide, true>(ctx, plan, params);
  }
  if (params.keys.quantized()) {
    launch_decode_for<DecodeConfig<nv_bfloat16, Dim, true, Wide, Small>>(ctx, params);
  } else if (plan.operand_type == DType::kF16) {
    launch_decode_for<DecodeConfig<half, Dim, false, Wide, Small>>(ctx, params);
  } else {
    launch_decode_for<DecodeConfig<nv_bfloat16, Dim, false, Wide, Small>>(ctx, params);
  }
}

template <bool Wide>
void launch_decode(const cuda::DeviceContext& ctx, const Plan& plan, const DecodeParams& params) {
  with_dim<kMaxHeadDim / 2>(plan.padded_dim,
                            [&]<int Dim>() { launch_decode_of<Dim, Wide>(ctx, plan, params); });
}

}  // namespace qmill::attn
