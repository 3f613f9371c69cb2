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

/// Merges `read(0)` to `read(count - 1)` in that order, reading `Batch` of them at a time.
template <int Batch, class Read>
__device__ Slice merge(int count, Read read) {
  Slice total;
  for (int first = 0; first < count; first += Batch) {
    Slice parts[Batch];
    float max = total.max;
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (first + i < count) parts[i] = read(first + i);
    }
#pragma unroll
    for (const Slice& part : parts) max = fmaxf(max, part.max);
    Slice sum{.max = max};
    const auto add = [&](const Slice& part) {
      const float weight = ptx::ex2_approx(part.max - max);
      sum.out = {fmaf(weight, part.out.x, sum.out.x), fmaf(weight, part.out.y, sum.out.y),
                 fmaf(weight, part.out.z, sum.out.z), fmaf(weight, part.out.w, sum.out.w)};
      sum.sum = fmaf(weight, part.sum, sum.sum);
    };
    add(total);
#pragma unroll
    for (const Slice& part : parts) add(part);
    total = sum;
  }
  return total;
}

/// Calls `body(row, channel)` for this thread's share of the slices of `rows` rows.
template <class C, class Body>
__device__ void for_each_slice(int rows, Body body) {
#pragma unroll 1
  for (unsigned i = 4 * threadIdx.x; i < rows * C::kDim; i += 4 * 32 * C::kWarps) {
    body(i / C::kDim, i % C::kDim);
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
  return __syncthreads_or(last);
}

/// Merges the teams' results, then the splits', and writes the unit's part of the output.
template <class C>
__device__ void reduce(const DecodeParams& p, const DecodeShare<C> share, DecodeShared<C>& shared) {
  using Result = Partial<C::kDim>;
  const auto partial = [&](int split, int row) -> Result& {
    const int slot = share.first_slot + split * p.keys.heads;
    return static_cast<Result*>(p.partials)[slot * C::kRows + row];
  };
  const auto finish = [&](int row, int channel, const Slice& slice) {
    store_slice<typename C::Element>(p, share.sequence.queries.outer, share.query(p, row), channel,
                                     slice);
  };
  const int teams = C::kWarps >> share.team_shift();
  const int busy_teams = min(teams, share.sequence.tiles.count() - share.split * C::kWarps);
  for_each_slice<C>(share.rows(), [&](unsigned row, int channel) {
    const auto* warps = shared.warps + (C::kWide ? row / C::kWarpRows * teams : 0);
    const Slice slice = merge<C::kWarps>(busy_teams, [&](int team) {
      const Result& part = warps[team].results[row % C::kWarpRows];
      return Slice{reinterpret_cast<const float4&>(part.out[channel]), part.max, part.sum};
    });
    if (share.splits == 1) return finish(row, channel, slice);
    Result& part = partial(share.split, row);
    reinterpret_cast<float4&>(part.out[channel]) = slice.out;
    if (channel == 0) reinterpret_cast<float2&>(part.max) = {slice.max, slice.sum};
  });
  if (share.splits == 1 || !arrives_last(p.counters + share.first_slot, share.splits)) return;

  for_each_slice<C>(share.rows(), [&](int row, int channel) {
    const Slice slice = merge<16>(share.splits, [&](int split) {
      const Result& part = partial(split, row);
      const float2 state = __ldcg(reinterpret_cast<const float2*>(&part.max));
      return Slice{__ldcg(reinterpret_cast<const float4*>(&part.out[channel])), state.x, state.y};
    });
    finish(row, channel, slice);
  });
}

}  // namespace qmill::attn
