// The epilogue of a decode block. It merges its warps' results, then those of a unit's splits, and
// writes the output.
#pragma once

#include "cuda/attention/decode_share.cuh"

namespace qmill::attn {

/// The channels of a row that a warp covers with one `float4` in each lane.
inline constexpr int kWarpChannels = 4 * 32;

/// A lane's part of a `Partial`: `Quads` times four channels, `kWarpChannels` apart.
template <int Quads>
struct Slice {
  float4 out[Quads] = {};
  float max = -FLT_MAX;
  float sum = 0;
};

/// Merges the slices at `channel` of `count` partial results in order, `Batch` at a time. The
/// results lie `Stride` bytes apart from `parts` on. Each group of `Batch` neighbouring lanes works
/// on the same row, and each of its lanes computes the softmax weight of one result.
template <int Quads, int Batch, size_t Stride, int Dim, class Load>
__device__ Slice<Quads> merge(const Partial<Dim>* parts, int count, int channel, Load load) {
  const auto part = [&](int index) {
    return reinterpret_cast<const Partial<Dim>*>(reinterpret_cast<const std::byte*>(parts) +
                                                 index * Stride);
  };
  Slice<Quads> total;
#pragma unroll 1
  for (; count > 0; count -= Batch, parts = part(Batch)) {
    float2 state = {-FLT_MAX, 0};
    if (const int own = threadIdx.x % Batch; own < count)
      state = load(reinterpret_cast<const float2*>(&part(own)->max));
    float4 outs[Batch][Quads] = {};
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
#pragma unroll
      for (int q = 0; q < Quads; ++q) {
        const float* const quad = &part(i)->out[channel + q * kWarpChannels];
        if (i < count) outs[i][q] = load(reinterpret_cast<const float4*>(quad));
      }
    }
    float max = fmaxf(total.max, state.x);
#pragma unroll
    for (int distance = 1; distance < Batch; distance *= 2)
      max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, distance));
    const float own_weight = ptx::ex2_approx(state.x - max);
    const float shrink = ptx::ex2_approx(total.max - max);
#pragma unroll
    for (float4& out : total.out)
      out = {shrink * out.x, shrink * out.y, shrink * out.z, shrink * out.w};
    total.max = max;
    total.sum = fmaf(shrink, total.sum, cuda::warp_sum<Batch>(own_weight * state.y));
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const float weight = __shfl_sync(kAllLanes, own_weight, i, Batch);
#pragma unroll
      for (int q = 0; q < Quads; ++q) {
        float4& out = total.out[q];
        out = {fmaf(weight, outs[i][q].x, out.x), fmaf(weight, outs[i][q].y, out.y),
               fmaf(weight, outs[i][q].z, out.z), fmaf(weight, outs[i][q].w, out.w)};
      }
    }
  }
  return total;
}

/// Calls `body(row, channel)` for this thread's share of the slices of `rows` rows. A warp's lanes
/// make their calls together, so those beyond the last row repeat it.
template <class C, int Quads, class Body>
__device__ void for_each_slice(int rows, Body body) {
  constexpr int kChannels = Quads * kWarpChannels;
#pragma unroll 1
  for (unsigned first = cuda::warp_index() * kChannels; first < rows * C::kDim;
       first += kChannels * C::kWarps) {
    const unsigned own = first + threadIdx.x % 32 * 4;
    body(C::kDim < kChannels ? min(own / C::kDim, rows - 1) : first / C::kDim, own % C::kDim);
  }
}

template <int Dim, int Quads>
__device__ void store_partial(Partial<Dim>& part, int channel, const Slice<Quads>& slice) {
#pragma unroll
  for (int q = 0; q < Quads; ++q)
    reinterpret_cast<float4&>(part.out[channel + q * kWarpChannels]) = slice.out[q];
  if (channel == 0) reinterpret_cast<float2&>(part.max) = {slice.max, slice.sum};
}

/// Merges another kernel's partial result into `slice`.
template <int Dim, int Quads>
__device__ void add_partial(Slice<Quads>& slice, const Partial<Dim>& part, int channel) {
  const float2 state = __ldcg(reinterpret_cast<const float2*>(&part.max));
  const float max = fmaxf(slice.max, state.x);
  const float shrink = ptx::ex2_approx(slice.max - max), weight = ptx::ex2_approx(state.x - max);
  const auto mix = [&](float own, float other) { return fmaf(weight, other, shrink * own); };
#pragma unroll
  for (int q = 0; q < Quads; ++q) {
    const float4 add =
        __ldcg(reinterpret_cast<const float4*>(&part.out[channel + q * kWarpChannels]));
    float4& out = slice.out[q];
    out = {mix(out.x, add.x), mix(out.y, add.y), mix(out.z, add.z), mix(out.w, add.w)};
  }
  slice.max = max;
  slice.sum = mix(slice.sum, state.y);
}

template <class T, int Quads>
__device__ void store_slice(const Problem& p, int outer, const Query& query, int first_channel,
                            const Slice<Quads>& slice) {
  const float factor = p.finish(outer, query.token, query.head, slice.max, slice.sum,
                                first_channel == 0, FastDivide());
  std::byte* target = p.out.row(outer, query.token, query.head);
  const auto for_each_quad = [&](auto write) {
#pragma unroll
    for (int q = 0; q < Quads; ++q) {
      const float4 sums = slice.out[q];
      const float out[4] = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
      write(first_channel + q * kWarpChannels, out);
    }
  };
  if (p.out.aligned && p.out.type == kTypeOf<T>) {
    return for_each_quad([&](int channel, const float(&out)[4]) {
      if (channel >= p.out.dim) return;
      reinterpret_cast<uint2*>(target)[channel / 4] = {narrow_pair<T>({out[0], out[1]}),
                                                       narrow_pair<T>({out[2], out[3]})};
    });
  }
  for_each_quad([&](int channel, const float(&out)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel + i < p.out.dim) store(target, p.out.type, channel + i, out[i]);
    }
  });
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
  // A warp merges the teams' results a whole row at a time. It loads 16 splits' results at once,
  // and then has registers for only 256 channels.
  constexpr int kQuads = ceil_div(C::kDim, kWarpChannels), kSplitQuads = std::min(kQuads, 2);
  auto* partials = static_cast<Result(*)[C::kRows]>(p.partials) + share.first_slot;
  const auto finish = [&](int row, int channel, auto slice) {
    const Query query = share.query(p, row);
    const int outer = share.sequence.queries.outer;
    const PrefixTable& prefixes = p.batch.prefixes;
    const auto prefix_result = [&](int sequence) -> Result& {
      return static_cast<Result*>(p.prefix_results)[sequence * p.queries.heads + query.head];
    };
    if (is_prefix_pass<C>(p))
      return store_partial(prefix_result(prefixes.member(outer + query.token)), channel, slice);
    if (follows_prefix_pass<C>(p) && prefixes.shared_keys(query.sequence, query.keys) > 0) {
      ptx::griddep_wait();
      add_partial(slice, prefix_result(query.sequence), channel);
    }
    store_slice<typename C::Element>(p, outer, query, channel, slice);
  };
  const int teams = C::kWarps >> share.team_shift();
  const int busy_teams = min(teams, share.sequence.tiles.count() - share.split * C::kWarps);
  for_each_slice<C, kQuads>(share.rows(), [&](unsigned row, int channel) {
    const auto* warps = shared.warps + (C::kTeams ? row / C::kWarpRows * teams : 0);
    const auto slice =
        merge<kQuads, C::kWarps, sizeof(*warps)>(&warps->results[row % C::kWarpRows], busy_teams,
                                                 channel, [](const auto* from) { return *from; });
    if (share.splits == 1) return finish(row, channel, slice);
    store_partial(partials[share.split][row], channel, slice);
  });
  if (share.splits == 1 || !arrives_last(p.counters + share.first_slot, share.splits)) return;

  for_each_slice<C, kSplitQuads>(share.rows(), [&](int row, int channel) {
    const auto slice = merge<kSplitQuads, 16, sizeof(*partials)>(
        &partials[0][row], share.splits, channel, [](const auto* from) { return __ldcg(from); });
    finish(row, channel, slice);
  });
}

}  // namespace qmill::attn
