// How a decode block normalizes and rotates its new tokens, and stores them in shared memory and in
// the KV cache.
#pragma once

#include "cuda/attention/decode_share.cuh"
#include "cuda/attention/head_preparer.cuh"
#include "cuda/tile/peak.cuh"
#include "plan/attention/transfer.h"

namespace qmill::attn {

/// A warp copies the head in `from_slot` of a quantized cache's group to the slot that `position`
/// has in the group `to`.
__device__ inline void copy_head(const HeadRows& cache, const std::byte* from, int from_slot,
                                 std::byte* to, unsigned position) {
  if (const int block = threadIdx.x % 32; block * kv::kBlockChannels < cache.dim)
    copy_codes({cache.encoding}, block, from, from_slot, to, position % kv::Group::kTokens);
}

/// Some heads of one token, which a warp reads together and which share their angles. A token's
/// heads are counted through the block's queries, then its key and its value.
template <class C>
class NewHeads {
 public:
  /// On GPUs after Hopper, three of the largest heads would spill registers.
  static constexpr bool kCrowded = C::kShape.large() && ptx::kSm90 && !ptx::kHopper;
  /// The heads that a warp prepares at once, which must fit its registers. The narrow kernel
  /// prepares all of its heads in one pass.
  static constexpr int kCount = C::kWide ? (C::kQuantized || kCrowded ? 2 : 3)
                                         : ceil_div(C::kRows + kFirstQueryMember, C::kWarps);

  /// The heads that the block prepares for each token. Only the first split, which has the newest
  /// tiles, needs the new keys and values. Each part of a KV head prepares them, and the first part
  /// stores them in the cache.
  __device__ static int per_token(const Problem& p, const DecodeShare<C>& share) {
    return share.heads + (p.appends && share.split == 0 ? kFirstQueryMember : 0);
  }

  /// Takes every `step`-th head from `first` on. It reads nothing that the previous kernel may
  /// write.
  __device__ NewHeads(const DecodeParams& p, const DecodeShare<C>& share, int token, int first,
                      int step)
      : p_(p), preparer_(p, p.preparation), token_(token) {
    int outer = share.sequence.queries.outer;
    position_ = share.sequence.keys.tokens - share.tokens() + token;
    if (is_prefix_pass<C>(p)) {  // The token is the newest of one of the pack's members.
      const int member = p.batch.prefixes.member(outer + token);
      outer = member - token;
      position_ = max(p.batch.prefixes.lengths[member], 1) - 1;
    }
    preparer_.set_position(outer + token, position_);
    const bool stores = p.appends && share.split == 0 && share.part == 0 && position_ >= 0;
    const int page = stores ? p.batch.key_outer(share.sequence, position_) : -1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      auto& [member, row, source, slot, weights] = heads_[i];
      const int index = first + i * step;
      if (index >= per_token(p, share)) break;
      const bool query = index < share.heads;
      member = query ? kFirstQueryMember + share.first_query + index : index - share.heads;
      row = token * share.heads + index;
      source = p.queries.row(outer, token, qkv_head(p, share.kv_head, member));
      weights = preparer_.read_floats(p.preparation.norm_weights(member));
      if (query) {
        slot = nullptr;
      } else if (C::kQuantized) {
        slot = preparer_.cache_group(member, page, position_, share.kv_head);
      } else {
        slot = preparer_.cache_row(member, page, position_, share.kv_head);
      }
      ptx::materialize(source);
      ptx::materialize(slot);
    }
  }

  __device__ void prepare(NewRows<C>& rows) {
    Values heads[kCount];
    if (preparer_.in_runs()) {
      read(heads, [&](const std::byte* source) { return preparer_.read_runs(source); });
    } else {
      read(heads, [&](const std::byte* source) { return preparer_.read(source); });
    }
    // Registers cannot be indexed, so the loop takes head 0 and shifts the others down. Unrolled,
    // it would be slower, because fetching cold code takes twice as long as running it.
#pragma unroll 1
    for (int left = kCount; left > 0 && heads_[0].member >= 0; --left) {
      prepare(rows, heads[0], heads_[0]);
#pragma unroll
      for (int i = 1; i < kCount; ++i) {
        heads[i - 1] = heads[i];
        heads_[i - 1] = heads_[i];
      }
    }
  }

 private:
  using Preparer = HeadPreparer<C::kDim>;
  using Values = Preparer::Head;

  struct Head {
    int member = -1;  ///< Key, value or query (see `kKeyMember`). Negative if there is no head.
    int row;          ///< A query's row in the tile of queries.
    const std::byte* source;
    void* slot;      ///< Its place in the cache, or null. If that is quantized, its `kv::Group`.
    Values weights;  ///< The weights of its RMS norm.
  };

  /// All loads are in flight before the first is used.
  template <class Read>
  __device__ void read(Values (&heads)[kCount], Read read_one) const {
    decltype(read_one(nullptr)) stored[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (heads_[i].member >= 0) stored[i] = read_one(heads_[i].source);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) heads[i] = preparer_.widen(stored[i]);
  }

  __device__ void prepare(NewRows<C>& rows, Values& values, const Head& head) const {
    if (p_.preparation.norm_weights(head.member) != nullptr)
      preparer_.normalize(values, head.weights);
    if (head.member != kValueMember) {
      preparer_.rotate(values, head.member == kKeyMember);
      if constexpr (C::kQuantized) preparer_.mix(values);
    }
    if constexpr (!C::kQuantized) {
      store(rows, values, head);
    } else if (head.member < kFirstQueryMember) {
      quantize(rows, values, head);
    } else {
      scale_query(rows, values, head.row);
    }
  }

  __device__ void store(NewRows<C>& rows, const Values& values, const Head& head) const {
    auto* slot = static_cast<uint16_t*>(head.slot);
    const int channels = slot != nullptr ? p_.keys.dim : 0;
    const int row =
        head.member < kFirstQueryMember ? rows.appended_row(token_, head.member) : head.row;
    if (preparer_.in_runs()) {
      using Run = Preparer::Run;
      return preparer_.template round_runs<typename C::Element>(
          values, [&](int channel, const Run& run) {
            reinterpret_cast<Run&>(rows.tile.template at<uint16_t>(row, channel)) = run;
            if (channel < channels) *reinterpret_cast<Run*>(slot + channel) = run;
          });
    }
    preparer_.round(values, kTypeOf<typename C::Element>, [&](int channel, uint16_t value) {
      rows.tile.template at<uint16_t>(row, channel) = value;
      if (channel < channels) slot[channel] = value;
    });
  }

  __device__ void quantize(NewRows<C>& rows, Values& values, const Head& head) const {
    std::byte* codes = rows.appended[head.member].group(0);
    auto& staging = rows.staging[threadIdx.x / 32];
    preparer_.stage(values, staging);
    preparer_.quantize(staging, head.member, codes, token_);
    __syncwarp();
    if (head.slot != nullptr) {
      copy_head(preparer_.cache(head.member), codes, token_, static_cast<std::byte*>(head.slot),
                position_);
    }
  }

  /// The product with a quantized cache's codes is in fp16, so a query is scaled into that range.
  __device__ void scale_query(NewRows<C>& rows, Values& values, int row) const {
    cuda::Peak peak;
#pragma unroll
    for (const auto& pair : values.pairs) peak.add(pair);
    peak.reduce_over_warp();
    if (threadIdx.x % 32 == 0) rows.query_scales[row] = peak.scale();
    preparer_.for_each(values, C::kDim, [&](int, float& value) { value *= peak.gain(); });
    preparer_.round(values, DType::kF16, [&](int channel, uint16_t value) {
      rows.tile.template at<uint16_t>(row, key_column(p_.keys.encoding, channel)) = value;
    });
  }

  const DecodeParams& p_;
  Preparer preparer_;
  int token_;
  int position_;
  Head heads_[kCount] = {};
};

/// Norms, rotates and stores the warp's share of the new tokens. It computes their addresses and
/// angles first, and only then waits for the kernel that makes them.
template <class C>
__device__ void prepare_tokens(const DecodeParams& p, const DecodeShare<C>& share,
                               NewRows<C>& rows) {
  const int warp = cuda::warp_index();
  const auto prepare = [&](int token, int first, int step) {
    NewHeads<C> heads(p, share, token, first, step);
    await_queries<C>(p);
    heads.prepare(rows);
  };
  if constexpr (C::kWide) {
    // With fewer tokens than warps, several warps share each.
    const int shift = ceil_log2(min(share.tokens(), C::kWarps));
    const int step = C::kWarps >> shift;
#pragma unroll 1
    for (int token = warp % (1 << shift); token < share.tokens(); token += C::kWarps) {
#pragma unroll 1
      for (int first = warp >> shift; first < NewHeads<C>::per_token(p, share);
           first += NewHeads<C>::kCount * step) {
        prepare(token, first, step);
      }
    }
    ptx::griddep_wait();
  } else {
    prepare(0, warp, C::kWarps);
  }
}

}  // namespace qmill::attn
