// The end of a decode block: its warps' results, then those of a unit's splits, become the output.
#pragma once

#include "cuda/attention/decode_share.cuh"

namespace qmill::attn {

/// Four channels of a `Partial`.
struct Slice {
  float4 out = {};
  float max = -FLT_MAX;
  float sum = 0;
};

/// Merges the slices at `channel` of `count` partial results in their order, `Batch` at a time.
/// They lie `Stride` bytes apart from `parts` on. Each `Batch` neighbouring lanes have the same
/// row, and work out one weight each.
template <int Batch, size_t Stride, int Dim, class Load>
__device__ Slice merge(const Partial<Dim>* parts, int count, int channel, Load load) {
  const auto part = [&](int index) {
    return reinterpret_cast<const Partial<Dim>*>(reinterpret_cast<const std::byte*>(parts) +
                                                 index * Stride);
  };
  Slice total;
#pragma unroll 1
  for (; count > 0; count -= Batch, parts = part(Batch)) {
    float2 state = {-FLT_MAX, 0};
    if (const int own = threadIdx.x % Batch; own < count)
      state = load(reinterpret_cast<const float2*>(&part(own)->max));
    float4 outs[Batch] = {};
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (i < count) outs[i] = load(reinterpret_cast<const float4*>(&part(i)->out[channel]));
    }
    float max = fmaxf(total.max, state.x);
#pragma unroll
    for (int distance = 1; distance < Batch; distance *= 2)
      max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, distance));
    const float own_weight = ptx::ex2_approx(state.x - max);
    const float shrink = ptx::ex2_approx(total.max - max);
    float4& out = total.out;
    out = {shrink * out.x, shrink * out.y, shrink * out.z, shrink * out.w};
    total.max = max;
    total.sum = fmaf(shrink, total.sum, cuda::warp_sum<Batch>(own_weight * state.y));
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const float weight = __shfl_sync(kAllLanes, own_weight, i, Batch);
      out = {fmaf(weight, outs[i].x, out.x), fmaf(weight, outs[i].y, out.y),
             fmaf(weight, outs[i].z, out.z), fmaf(weight, outs[i].w, out.w)};
    }
  }
  return total;
}

/// Calls `body(row, channel)` for this thread's share of the slices of `rows` rows. A warp's lanes
/// make their calls together, so those beyond the last row repeat it.
template <class C, class Body>
__device__ void for_each_slice(int rows, Body body) {
  constexpr int kWarpChannels = 4 * 32;
#pragma unroll 1
  for (unsigned first = cuda::warp_index() * kWarpChannels; first < rows * C::kDim;
       first += kWarpChannels * C::kWarps) {
    const unsigned own = first + threadIdx.x % 32 * 4;
    body(C::kDim < kWarpChannels ? min(own / C::kDim, rows - 1) : first / C::kDim, own % C::kDim);
  }
}

template <class T>
__device__ void store_slice(const Problem& p, int outer, const Query& query, int channel,
                            const Slice& slice) {
  const float factor =
      p.finish(outer, query.token, query.head, slice.max, slice.sum, channel == 0, FastDivide());
  const float out[4] = {slice.out.x * factor, slice.out.y * factor, slice.out.z * factor,
                        slice.out.w * factor};
  std::byte* target = p.out.row(outer, query.token, query.head);
  if (p.out.aligned && p.out.type == kTypeOf<T>) {
    if (channel >= p.out.dim) return;
    reinterpret_cast<uint2*>(target)[channel / 4] = {narrow_pair<T>({out[0], out[1]}),
                                                     narrow_pair<T>({out[2], out[3]})};
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < p.out.dim) store(target, p.out.type, channel + i, out[i]);
  }
}

/// Whether this block is the last of `blocks` to get here. That one sees the others' writes.
__device__ inline bool arrives_last(uint32_t* counter, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) last = ptx::atom_inc_acq_rel(counter, blocks - 1) == blocks - 1;
  return cuda::uniform(__syncthreads_or(last)) != 0;
}

/// Merges the teams' results, then the splits', and writes the unit's part of the output.
template <class C>
__device__ void reduce(const DecodeParams& p, const DecodeShare<C> share, DecodeShared<C>& shared) {
  using Result = Partial<C::kDim>;
  auto* partials = static_cast<Result(*)[C::kRows]>(p.partials) + share.first_slot;
  const auto finish = [&](int row, int channel, const Slice& slice) {
    store_slice<typename C::Element>(p, share.sequence.queries.outer, share.query(p, row), channel,
                                     slice);
  };
  const int teams = C::kWarps >> share.team_shift();
  const int busy_teams = min(teams, share.sequence.tiles.count() - share.split * C::kWarps);
  for_each_slice<C>(share.rows(), [&](unsigned row, int channel) {
    const auto* warps = shared.warps + (C::kTeams ? row / C::kWarpRows * teams : 0);
    const Slice slice =
        merge<C::kWarps, sizeof(*warps)>(&warps->results[row % C::kWarpRows], busy_teams, channel,
                                         [](const auto* from) { return *from; });
    if (share.splits == 1) return finish(row, channel, slice);
    Result& part = partials[share.split][row];
    reinterpret_cast<float4&>(part.out[channel]) = slice.out;
    if (channel == 0) reinterpret_cast<float2&>(part.max) = {slice.max, slice.sum};
  });
  if (share.splits == 1 || !arrives_last(p.counters + share.first_slot, share.splits)) return;

  for_each_slice<C>(share.rows(), [&](int row, int channel) {
    const Slice slice = merge<16, sizeof(*partials)>(&partials[0][row], share.splits, channel,
                                                     [](const auto* from) { return __ldcg(from); });
    finish(row, channel, slice);
  });
}

}  // namespace qmill::attn
