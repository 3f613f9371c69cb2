// Attention for sequences that bring one query, and with a cache also the norm, RoPE and append of
// their token, in one kernel. Bound by latency for short sequences and by memory for long ones.
//
// A unit is a sequence, a KV head and up to 8 of its query heads. Its keys are cut into tiles,
// numbered from the newest, which the warps of `decode_splits` blocks take in turn. Each warp
// copies and multiplies its own tiles, so the main loop has no block barrier. The warps' results
// are merged through shared memory, and the blocks' by the last block to finish, both in a fixed
// order.
//
// A warp issues one instruction in about five cycles, so latency is mostly the count of those that
// follow the wait for the queries. With a settled batch, all else comes before it: addresses,
// angles, masks and the first tiles.

#include "cuda/attention/decode_warp.cuh"
#include "cuda/attention/head_preparer.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/peak.cuh"
#include "plan/attention/transfer.h"

namespace qmill::attn {
namespace {

// A block has 64 KB of keys and values in flight.
template <int Dim>
constexpr int kWarps = Dim <= 128 ? 8 : 4;
template <int Dim>
constexpr int kTileKeys = Dim <= 64 ? 32 : 16;

/// The new token: its queries, then its key and value.
template <int Dim>
using TokenTile = cuda::SwizzledTile<16, Dim>;

/// A tile's first key, and where that lies. Both are negative for a tile that does not exist.
struct TilePlace {
  int start;
  int outer;
};

/// A block's part of the work.
template <int Dim>
struct Share {
  int warp;
  int split;
  int kv_head;
  int first_query;  ///< Among the KV head's queries.
  int queries;
  Sequence sequence;
  int length;
  KeyChunks<kTileKeys<Dim>> tiles;
  int splits;  ///< The blocks that have any tile of the unit.

  __device__ static Share of(const DecodeParams& p) {
    const unsigned unit = blockIdx.x % p.units;
    const unsigned parts = ceil_div(p.group, kDecodeHeads);
    const int first_query = unit % parts * kDecodeHeads;
    const Sequence sequence = p.batch.sequence(unit / parts / p.keys.heads);
    const int length = sequence.queries.tokens == 1 ? sequence.keys.tokens : 0;
    const KeyChunks<kTileKeys<Dim>> tiles(p.visibility, length - 1, length - 1, length);
    return {.warp = cuda::warp_index(),
            .split = static_cast<int>(blockIdx.x / p.units),
            .kv_head = static_cast<int>(unit / parts % p.keys.heads),
            .first_query = first_query,
            .queries = min(kDecodeHeads, p.group - first_query),
            .sequence = sequence,
            .length = length,
            .tiles = tiles,
            .splits = decode_splits(ceil_div(tiles.count(), kWarps<Dim>), p.max_splits)};
  }

  __device__ int head(const Problem& p, int query) const {
    return kv_head * p.group + first_query + query;
  }

  /// The first key of the warp's tile in its `round`-th trip to memory. Negative after the last.
  __device__ int start(int round) const {
    return tiles.start((round * splits + split) * kWarps<Dim> + warp);
  }
};

template <class T, int Dim, bool Quantized>
struct Shared {
  static_assert(sizeof(Partial<Dim>) == decode_partial_bytes(Dim));
  static_assert(kPageTokens % kTileKeys<Dim> == 0);

  using Attention = std::conditional_t<Quantized, QuantizedWarpAttention<kTileKeys<Dim>, Dim>,
                                       WarpAttention<T, kTileKeys<Dim>, Dim>>;
  static constexpr int kStages = Quantized ? 2 : 1;

  struct Tiles {
    Attention::Tile keys, values;
  };
  union Warp {
    Tiles stages[kStages];
    Partial<Dim> results[kDecodeHeads];
  };

  Warp warps[kWarps<Dim>];
  TokenTile<Dim> token;
  // For a quantized cache. The new key and value take the first slot of these.
  CodeTile<kv::Group::kTokens, Dim> token_codes[kFirstQueryMember];
  float staging[kFirstQueryMember][Dim];
  float query_scales[kDecodeHeads];
};

/// A warp copies the first head of the group `from` to the slot that `position` has in `to`.
__device__ void copy_head(const HeadRows& cache, const std::byte* from, std::byte* to,
                          unsigned position) {
  if (const int block = threadIdx.x % 32; block * kv::kBlockChannels < cache.dim)
    copy_codes({cache.encoding}, block, from, 0, to, position % kv::Group::kTokens);
}

/// The warp's heads of the new token, from the input to `Shared::token` and the cache.
template <class T, int Dim, bool Quantized>
class NewToken {
 public:
  __device__ NewToken(const DecodeParams& p, const Share<Dim>& share)
      : p_(p), share_(share), preparer_(p, p.preparation) {
    const int position = share.length - 1;
    preparer_.set_position(share.sequence.queries.outer, position);
    // The first block has the newest tile. Each part of a KV head needs the new key and value, and
    // the first part stores them.
    const bool appends = p.appends && share.split == 0 && position >= 0;
    const int page =
        appends && share.first_query == 0 ? p.batch.key_outer(share.sequence, position) : -1;
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      auto& [member, source, slot, weights] = heads_[i];
      const int past_queries = token_row(i) - share.queries;
      member = past_queries < kFirstQueryMember && appends ? past_queries : -1;
      if (past_queries < 0) member = kFirstQueryMember + share.first_query + token_row(i);
      source = p.queries.row(share.sequence.queries.outer, 0, qkv_head(p, share.kv_head, member));
      weights = preparer_.read_floats(preparer_.norm_weights(member));
      if (past_queries < 0) {
        slot = nullptr;
      } else if (Quantized) {
        slot = preparer_.cache_group(member, page, position, share.kv_head);
      } else {
        slot = preparer_.cache_row(member, page, position, share.kv_head);
      }
      ptx::materialize(source);
      ptx::materialize(slot);
    }
  }

  __device__ void prepare(Shared<T, Dim, Quantized>& shared) const {
    typename HeadPreparer<Dim>::Bits bits[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (heads_[i].member >= 0) bits[i] = preparer_.read(heads_[i].source);
    }
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const int member = heads_[i].member;
      if (member < 0) return;
      auto head = preparer_.widen(bits[i]);
      if (member != kValueMember) {
        if (preparer_.norm_weights(member) != nullptr) preparer_.normalize(head, heads_[i].weights);
        preparer_.rotate(head, member == kKeyMember);
        if constexpr (Quantized) preparer_.mix(head);
      }
      if constexpr (!Quantized) {
        store(shared, head, heads_[i], token_row(i));
      } else if (member < kFirstQueryMember) {
        quantize(shared, head, heads_[i]);
      } else {
        scale_query(shared, head, token_row(i));
      }
    }
  }

 private:
  using Values = HeadPreparer<Dim>::Head;

  static constexpr int kHeads = ceil_div(kDecodeHeads + kFirstQueryMember, kWarps<Dim>);

  struct Head {
    int member;  ///< Negative for a row that the block does not need.
    const std::byte* source;
    void* slot;      ///< In the cache, or null. In a quantized one, its group.
    Values weights;  ///< Of its norm.
  };

  __device__ int token_row(int i) const { return i * kWarps<Dim> + share_.warp; }

  __device__ void store(Shared<T, Dim, Quantized>& shared, const Values& values, const Head& head,
                        int row) const {
    auto* slot = static_cast<uint16_t*>(head.slot);
    const int channels = slot != nullptr ? p_.keys.dim : 0;
    preparer_.round(values, kTypeOf<T>, [&](int channel, uint16_t value) {
      shared.token.template at<uint16_t>(row, channel) = value;
      if (channel < channels) slot[channel] = value;
    });
  }

  __device__ void quantize(Shared<T, Dim, Quantized>& shared, Values& values,
                           const Head& head) const {
    std::byte* codes = shared.token_codes[head.member].group(0);
    preparer_.stage(values, shared.staging[head.member]);
    preparer_.quantize(shared.staging[head.member], head.member, codes, 0);
    __syncwarp();
    if (head.slot != nullptr) {
      copy_head(preparer_.cache(head.member), codes, static_cast<std::byte*>(head.slot),
                share_.length - 1);
    }
  }

  /// Codes meet their queries in fp16.
  __device__ void scale_query(Shared<T, Dim, Quantized>& shared, Values& values, int row) const {
    cuda::Peak peak;
#pragma unroll
    for (const auto& pair : values.pairs) peak.add(pair);
    peak.reduce_over_warp();
    if (threadIdx.x % 32 == 0) shared.query_scales[row] = peak.scale();
    preparer_.for_each(values, Dim, [&](int, float& value) { value *= peak.gain(); });
    preparer_.round(values, DType::kF16, [&](int channel, uint16_t value) {
      shared.token.template at<uint16_t>(row, key_column(p_.keys.encoding, channel)) = value;
    });
  }

  const DecodeParams& p_;
  const Share<Dim>& share_;
  HeadPreparer<Dim> preparer_;
  Head heads_[kHeads];
};

/// A warp's way through its tiles.
template <class T, int Dim, bool Quantized>
class TileWalk {
 public:
  using Memory = Shared<T, Dim, Quantized>;

  /// Starts fetching.
  __device__ TileWalk(const DecodeParams& p, const Share<Dim>& share, Memory& shared)
      : p_(p), share_(share), shared_(shared), mine_(shared.warps[share.warp]) {
    look_up(share, 0);
    prefetch(place(kStages));
    enter(share.start(0));
    if (start_ < 0) return;
#pragma unroll 1
    for (int round = 0; round < kStages; ++round) {
      const TilePlace next = place(round);
      copy(mine_.stages[round].keys, p.keys, next);
      copy(mine_.stages[round].values, p.values, next);
    }
  }

  /// Leaves the warp's results in place of its tiles. New keys set out for a tile as soon as its
  /// own have been used, and values likewise.
  __device__ void attend() {
    if (start_ < 0) return;
    Attention attention = begin();
    const int new_row = share_.length - 1 - start_;
    if (p_.appends && new_row < kTileKeys<Dim>) insert_token(new_row);
    for (unsigned round = 0;; ++round) {
      auto& [keys, values] = mine_.stages[round % kStages];
      const TilePlace later = place(round + kStages);
      await_tile();
      attention.score(keys);
      __syncwarp();
      copy(keys, p_.keys, later);
      attention.weigh(p_.scoring, query(), start_, visible_, round == 0);
      await_tile();
      attention.accumulate(values);
      __syncwarp();
      copy(values, p_.values, later);

      const int next = share_.start(round + 1);
      if (next < 0) break;
      // Finding the share anew is rare, and cheaper than the registers that would keep it.
      if (round % kLookUpRounds == kLookUpRounds - 1) look_up(Share<Dim>::of(p_), round + 1);
      enter(next);
    }
    attention.store(mine_.results);
  }

 private:
  using Attention = Memory::Attention;

  static constexpr int kStages = Memory::kStages;
  /// Leaves enough of the 32 rounds that `look_up` covers for looking ahead.
  static constexpr int kLookUpRounds = 28;

  __device__ void look_up(const Share<Dim>& share, int round) {
    const int start = share.start(round + (threadIdx.x - round) % 32);
    outers_ = start >= 0 ? p_.batch.key_outer(share.sequence, start) : -1;
  }

  __device__ TilePlace place(int round) const {
    return {share_.start(round), __shfl_sync(kAllLanes, outers_, round)};
  }

  __device__ Attention begin() const {
    if constexpr (Quantized) {
      return {p_, shared_.token, shared_.query_scales};
    } else {
      return Attention(shared_.token);
    }
  }

  __device__ static void await_tile() {
    ptx::cp_async_wait<2 * kStages - 1>();
    __syncwarp();
  }

  /// That of the lane's row of scores.
  __device__ Query query() const {
    int row = threadIdx.x, length = share_.length;
    ptx::forget(row);
    ptx::forget(length);
    return {share_.sequence.index, share_.head(p_, min(row % 32 / 4, share_.queries - 1)), 0,
            length - 1, length};
  }

  __device__ void enter(int start) {
    start_ = start;
    visible_ = p_.visibility.bits<uint32_t>(query(), start_);
  }

  __device__ const std::byte* address(const HeadRows& source, const TilePlace& place) const {
    return source.row(place.outer, p_.batch.key_token(place.start), share_.kv_head);
  }

  /// Only the tiles of a cache are contiguous.
  __device__ void prefetch(const TilePlace& place) const {
    if (!p_.batch.paged || !p_.keys.has(place.outer) || !ptx::elect_one()) return;
    ptx::cp_async_bulk_prefetch_l2(address(p_.keys, place), kTileKeys<Dim> * p_.keys.token_stride);
    ptx::cp_async_bulk_prefetch_l2(address(p_.values, place),
                                   kTileKeys<Dim> * p_.values.token_stride);
  }

  /// Slots past the sequence's end, and that of a new token, are not read and become zeros.
  __device__ int rows(const TilePlace& place) const {
    return p_.keys.has(place.outer) ? share_.length - p_.appends - place.start : 0;
  }

  __device__ void copy(Attention::Tile& tile, const HeadRows& source,
                       const TilePlace& place) const {
    if (place.start >= 0) {
      if constexpr (Quantized) {
        tile.copy_async(source.encoding, address(source, place), source.token_stride, rows(place),
                        source.dim);
      } else {
        tile.template copy_async<32>(address(source, place), source.token_stride, rows(place),
                                     source.dim, threadIdx.x % 32);
      }
    }
    ptx::cp_async_commit();
  }

  __device__ void insert_token(int row) {
    auto& [keys, values] = mine_.stages[0];
    ptx::cp_async_wait<2 * kStages - 2>();
    __syncwarp();
    if constexpr (Quantized) {
      copy_head(p_.keys, shared_.token_codes[kKeyMember].group(0), keys.group(row), row);
      copy_head(p_.values, shared_.token_codes[kValueMember].group(0), values.group(row), row);
    } else if (const int lane = threadIdx.x % 32; lane < Dim / 8) {
      keys.chunk(row, lane) = shared_.token.chunk(share_.queries + kKeyMember, lane);
      values.chunk(row, lane) = shared_.token.chunk(share_.queries + kValueMember, lane);
    }
  }

  const DecodeParams& p_;
  const Share<Dim>& share_;
  Memory& shared_;
  Memory::Warp& mine_;
  int outers_;  ///< Lane l has that of a coming round r with r % 32 == l.
  int start_;
  uint32_t visible_;
};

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

/// Calls `body(query, channel)` for this thread's share of the slices of `queries` heads.
template <int Dim, class Body>
__device__ void for_each_slice(int queries, Body body) {
#pragma unroll 1
  for (unsigned i = 4 * threadIdx.x; i < queries * Dim; i += 4 * 32 * kWarps<Dim>) {
    body(i / Dim, i % Dim);
  }
}

template <class T>
__device__ void store_slice(const Problem& p, int row, int head, int channel, const Slice& slice) {
  const float factor = p.finish(row, 0, head, slice.max, slice.sum, channel == 0, FastDivide());
  const float out[4] = {slice.out.x * factor, slice.out.y * factor, slice.out.z * factor,
                        slice.out.w * factor};
  std::byte* target = p.out.row(row, 0, head);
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
__device__ bool arrives_last(uint32_t* counter, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) last = ptx::atom_inc_acq_rel(counter, blocks - 1) == blocks - 1;
  return __syncthreads_or(last);
}

/// Merges the warps' results, then the blocks', and writes the unit's part of the output.
template <class T, int Dim, bool Quantized>
__device__ void reduce(const DecodeParams& p, const Share<Dim>& share,
                       Shared<T, Dim, Quantized>& shared) {
  const int unit = blockIdx.x - share.split * p.units;
  auto* blocks = static_cast<Partial<Dim>(*)[kDecodeHeads]>(p.partials) + unit * p.max_splits;
  const int row = share.sequence.queries.outer;
  const int warps = min(kWarps<Dim>, share.tiles.count() - share.split * kWarps<Dim>);
  for_each_slice<Dim>(share.queries, [&](int query, int channel) {
    const Slice slice = merge<kWarps<Dim>>(warps, [&](int warp) {
      const Partial<Dim>& part = shared.warps[warp].results[query];
      return Slice{reinterpret_cast<const float4&>(part.out[channel]), part.max, part.sum};
    });
    if (share.splits == 1) return store_slice<T>(p, row, share.head(p, query), channel, slice);
    Partial<Dim>& part = blocks[share.split][query];
    reinterpret_cast<float4&>(part.out[channel]) = slice.out;
    if (channel == 0) reinterpret_cast<float2&>(part.max) = {slice.max, slice.sum};
  });
  if (share.splits == 1 || !arrives_last(p.counters + unit, share.splits)) return;

  for_each_slice<Dim>(share.queries, [&](int query, int channel) {
    const Slice slice = merge<16>(share.splits, [&](int split) {
      const Partial<Dim>& part = blocks[split][query];
      const float2 state = __ldcg(reinterpret_cast<const float2*>(&part.max));
      return Slice{__ldcg(reinterpret_cast<const float4*>(&part.out[channel])), state.x, state.y};
    });
    store_slice<T>(p, row, share.head(p, query), channel, slice);
  });
}

template <class T, int Dim, bool Quantized>
__global__ void __launch_bounds__(32 * kWarps<Dim>, 2)
    decode_kernel(const __grid_constant__ DecodeParams p) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<T, Dim, Quantized>*>(memory);
  if (!p.batch.settled) ptx::griddep_wait();

  const auto share = Share<Dim>::of(p);
  if (p.spread) ptx::griddep_launch_dependents();
  if (share.split >= share.splits || (p.batch.ragged && share.sequence.queries.tokens != 1)) {
    return ptx::griddep_wait();
  }
  TileWalk<T, Dim, Quantized> walk(p, share, shared);
  const NewToken<T, Dim, Quantized> token(p, share);
  ptx::griddep_wait();

  token.prepare(shared);
  __syncthreads();  // The new token is complete.
  walk.attend();
  __syncthreads();  // So are the warps' results.
  reduce(p, share, shared);
}

template <class T, int Dim, bool Quantized>
void launch_for(const cuda::DeviceContext& ctx, const Plan& plan, const DecodeParams& params) {
  // Half of the shared memory leaves room for one block of the next kernel, and no more.
  const int claimed =
      params.spread && ctx.info().dependent_launch ? ctx.info().half_shared_bytes() : 0;
  launch(ctx, decode_kernel<T, Dim, Quantized>,
         {.grid = dim3(plan.decode_blocks),
          .block = dim3(32 * kWarps<Dim>),
          .shared_bytes = std::max<int>(sizeof(Shared<T, Dim, Quantized>), claimed)},
         params);
}

}  // namespace

void launch_decode(const cuda::DeviceContext& ctx, const Plan& plan, const DecodeParams& params) {
  with_type_and_dim<kMaxHeadDim>(plan, [&]<class T, int Dim>() {
    if (params.keys.quantized()) return launch_for<nv_bfloat16, Dim, true>(ctx, plan, params);
    launch_for<T, Dim, false>(ctx, plan, params);
  });
}

}  // namespace qmill::attn
