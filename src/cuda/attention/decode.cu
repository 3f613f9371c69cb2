// Self-attention for sequences that bring one token: norm, RoPE, append and attention in one
// kernel. Bound by latency for short sequences and by reading the cache for long ones.
//
// A unit is a sequence, a KV head and up to 8 of its query heads. Its keys are cut into tiles,
// numbered from the newest, which the warps of `decode_splits` blocks take in turn. Each warp
// copies and multiplies its own tiles, so the main loop has no block barrier. The warps' results
// are merged through shared memory, and the blocks' by the last block to finish, both in a fixed
// order.

#include "cuda/attention/head_preparer.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace qmill::cuda::attention {
namespace {

// A block has 64 KB of keys and values in flight.
template <int Dim>
constexpr int kWarps = Dim <= 128 ? 8 : 4;
template <int Dim>
constexpr int kTileKeys = Dim <= 64 ? 32 : 16;
/// The tiles that each warp asks L2 for while the previous kernel runs.
constexpr int kPrefetchedTiles = 2;

/// One head's attention over some of the keys.
template <int Dim>
struct alignas(16) Partial {
  float out[Dim];  ///< Not divided by `sum`.
  float max;
  float sum;
};

template <int Dim>
struct Shared {
  static_assert(sizeof(Partial<Dim>) == decode_partial_bytes(Dim));
  static_assert(kPageTokens % kTileKeys<Dim> == 0);

  struct Tiles {
    SwizzledTile<kTileKeys<Dim>, Dim> keys, values;
  };
  union Warp {
    Tiles tiles;
    Partial<Dim> results[kDecodeHeads];
  };

  Warp warps[kWarps<Dim>];
  /// The new token: its queries, then its key and value. As the A operand of the scores, its rows
  /// past the queries yield results that nobody reads.
  SwizzledTile<16, Dim> token;
};

struct Unit {
  int sequence;
  int kv_head;
  int first_query;  ///< Among the KV head's queries.
  int queries;

  __device__ explicit Unit(const Params& p) {
    const unsigned parts = ceil_div(p.group, kDecodeHeads);
    sequence = blockIdx.x / parts / p.cache.kv_heads;
    kv_head = blockIdx.x / parts % p.cache.kv_heads;
    first_query = blockIdx.x % parts * kDecodeHeads;
    queries = min(kDecodeHeads, p.group - first_query);
  }
};

/// A warp's tiles of a sequence. They start at the positions `first`, `first - step`, ... down to
/// 0.
template <int Dim>
struct Share {
  int length;
  int tiles;   ///< Of the whole sequence.
  int splits;  ///< The blocks that have any.
  int first;   ///< Negative if the warp has none.
  int step;

  __device__ Share(const Params& p, const SequenceSpan& sequence)
      : length(sequence.rows == 1 ? sequence.length : 0),
        tiles(ceil_div(length, kTileKeys<Dim>)),
        splits(decode_splits(ceil_div(tiles, kWarps<Dim>), p.plan.max_splits)),
        step(splits * kWarps<Dim> * kTileKeys<Dim>) {
    const int tile = blockIdx.y * kWarps<Dim> + threadIdx.x / 32;
    first = blockIdx.y < splits ? (tiles - 1 - tile) * kTileKeys<Dim> : -1;
  }
};

/// The page of `position`, or none for a position before the sequence.
__device__ int page_at(const Params& p, const Unit& unit, int position) {
  return position >= 0 ? p.batch.uncached().page(unit.sequence, position) : -1;
}

/// Starts copying the keys or values from `position` on as one group of copies. The slots of the
/// new token and after it are not read, and become zeros.
template <int Keys, int Dim>
__device__ void copy_tile(SwizzledTile<Keys, Dim>& tile, const uint16_t* pages, const Params& p,
                          const Unit& unit, int length, int position, int page) {
  if (position >= 0) {
    tile.template copy_async<32>(pages + p.cache.offset(page, unit.kv_head, position),
                                 p.cache.has(page) ? length - 1 - position : 0, p.cache.width,
                                 threadIdx.x % 32);
  }
  ptx::cp_async_commit();
}

template <int Dim>
__device__ void prefetch_tiles(const Params& p, const Unit& unit, const Share<Dim>& share) {
  const int lane = threadIdx.x % 32;
  if (lane >= 2 * kPrefetchedTiles) return;
  const int position = share.first - lane / 2 * share.step;
  const int page = page_at(p, unit, position);
  if (!p.cache.has(page)) return;
  ptx::cp_async_bulk_prefetch_l2((lane % 2 == 0 ? p.cache.keys : p.cache.values) +
                                     p.cache.offset(page, unit.kv_head, position),
                                 kTileKeys<Dim> * p.cache.width * sizeof(uint16_t));
}

/// The warp's heads of the new token, from the projection's output to `Shared::token` and the
/// cache.
template <class T, int Dim>
class NewToken {
 public:
  __device__ NewToken(const Params& p, const Unit& unit) : p_(p), unit_(unit), preparer_(p) {}

  /// Only the block with the newest tile needs the key and value, and so their page.
  __device__ void locate(int length) {
    position_ = length - 1;
    page_ = page_at(p_, unit_, blockIdx.y == 0 ? position_ : -1);
  }
  __device__ void compute_angles() { preparer_.set_position(position_); }

  __device__ void read(int row) {
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (member(i) >= 0) heads_[i] = preparer_.read(row, unit_.kv_head, member(i));
    }
  }

  __device__ void finish(SwizzledTile<16, Dim>& token) const {
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (member(i) < 0) continue;
      const bool appends = member(i) < kFirstQueryMember && unit_.first_query == 0;
      uint16_t* slot =
          appends ? cache_slot(p_.cache, member(i), page_, unit_.kv_head, position_) : nullptr;
      const int width = slot != nullptr ? p_.cache.width : 0;
      preparer_.finish(heads_[i], member(i), [&](int channel, uint16_t bits) {
        token.template at<uint16_t>(token_row(i), channel) = bits;
        if (channel < width) slot[channel] = bits;
      });
    }
  }

 private:
  static constexpr int kHeads = ceil_div(kDecodeHeads + 2, kWarps<Dim>);

  __device__ static int token_row(int i) { return i * kWarps<Dim> + threadIdx.x / 32; }

  /// Negative for a row that the block does not need.
  __device__ int member(int i) const {
    const int past_queries = token_row(i) - unit_.queries;
    if (past_queries < 0) return kFirstQueryMember + unit_.first_query + token_row(i);
    return past_queries < kFirstQueryMember && blockIdx.y == 0 ? past_queries : -1;
  }

  const Params& p_;
  const Unit& unit_;
  HeadPreparer<T, Dim> preparer_;
  typename HeadPreparer<T, Dim>::Bits heads_[kHeads];
  int position_;
  int page_;
};

/// A warp's attention over its tiles. The scores have a row for each head. Their fragments are then
/// the B operand of out^T += V^T P^T, whose 8 columns waste less than 16 rows would.
template <class T, int Dim>
class WarpAttention {
 public:
  static constexpr int kKeys = kTileKeys<Dim>;
  using Tile = SwizzledTile<kKeys, Dim>;

  __device__ explicit WarpAttention(SwizzledTile<16, Dim>& token) {
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      token.template load<Quarters::kDownFirst>(queries_[col / 16], 0, col);
    }
  }

  __device__ void score(Tile& keys) {
#pragma unroll
    for (float& score : scores_) score = 0;
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        keys.template load<Quarters::kAcrossFirst>(b, key, col);
        ptx::mma_m16n8k16<T>(columns<8>(scores_, key), queries_[col / 16], b[0], b[1]);
        ptx::mma_m16n8k16<T>(columns<8>(scores_, key + 8), queries_[col / 16], b[2], b[3]);
      }
    }
  }

  __device__ void weigh(int visible_keys, float log2_scale) {
    mask(scores_, 0, 0, visible_keys);
    const float shrink = softmax_.update(scores_, 0, log2_scale);
    const int head = 2 * (threadIdx.x % 4);
    const float factors[2] = {__shfl_sync(kAllLanes, shrink, 4 * head),
                              __shfl_sync(kAllLanes, shrink, 4 * (head + 1))};
#pragma unroll
    for (auto& block : out_) {
#pragma unroll
      for (int i = 0; i < 4; ++i) block[i] *= factors[i % 2];
    }
  }

  __device__ void accumulate(Tile& values) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t weights[4];
      to_operand<T>(weights, scores_, key);
#pragma unroll
      for (int col = 0; col < Dim; col += 16) {
        uint32_t a[4];
        values.template load<Quarters::kAcrossFirst, true>(a, key, col);
        ptx::mma_m16n8k16<T>(out_[col / 16], a, weights[0], weights[2]);
      }
    }
  }

  __device__ void store(Partial<Dim> (&results)[kDecodeHeads]) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        results[2 * (lane % 4) + i % 2].out[col + 8 * (i / 2) + lane / 4] = out_[col / 16][i];
      }
    }
    const float sum = softmax_.sum();
    if (lane % 4 == 0) {
      results[lane / 4].max = softmax_.max;
      results[lane / 4].sum = sum;
    }
  }

 private:
  uint32_t queries_[Dim / 16][4];
  float scores_[kKeys / 2];
  float out_[Dim / 16][4] = {};
  OnlineSoftmax softmax_;
};

/// Copies a row of the new token into a tile whose copies have landed.
template <int Keys, int Dim>
__device__ void insert_row(SwizzledTile<Keys, Dim>& tile, int row, SwizzledTile<16, Dim>& token,
                           int token_row) {
  const int lane = threadIdx.x % 32;
  if (lane < Dim / 8) tile.chunk(row, lane) = token.chunk(token_row, lane);
  __syncwarp();
}

/// Runs a warp over its tiles, the first of which is on its way, and leaves its results in place of
/// them.
template <class T, int Dim>
__device__ void attend(const Params& p, const Unit& unit, const Share<Dim>& share, int next_page,
                       Shared<Dim>& shared) {
  auto& mine = shared.warps[threadIdx.x / 32];
  auto& [keys, values] = mine.tiles;
  WarpAttention<T, Dim> attention(shared.token);
  for (int position = share.first; position >= 0; position -= share.step) {
    const int next = position - share.step;
    const int page_after_next = page_at(p, unit, next - share.step);
    const int visible = share.length - position;
    const bool newest = visible <= kTileKeys<Dim>;

    ptx::cp_async_wait<1>();
    __syncwarp();
    if (newest) insert_row(keys, visible - 1, shared.token, unit.queries + kKeyMember);
    attention.score(keys);
    __syncwarp();
    copy_tile(keys, p.cache.keys, p, unit, share.length, next, next_page);
    attention.weigh(visible, p.log2_scale);

    ptx::cp_async_wait<1>();
    __syncwarp();
    if (newest) insert_row(values, visible - 1, shared.token, unit.queries + kValueMember);
    attention.accumulate(values);
    __syncwarp();
    copy_tile(values, p.cache.values, p, unit, share.length, next, next_page);
    next_page = page_after_next;
  }
  attention.store(mine.results);
}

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

/// Calls `body(query, channel)` for this thread's share of the unit's slices.
template <int Dim, class Body>
__device__ void for_each_slice(const Unit& unit, Body body) {
#pragma unroll 1
  for (unsigned i = 4 * threadIdx.x; i < unit.queries * Dim; i += 4 * 32 * kWarps<Dim>) {
    body(i / Dim, i % Dim);
  }
}

__device__ void store_slice(const Params& p, const Unit& unit, int row, int query, int channel,
                            const Slice& slice) {
  const int head = unit.kv_head * p.group + unit.first_query + query;
  const int64_t offset = row * p.out.stride + head * p.head_dim + channel;
  const float factor = slice.sum == 0 ? 0 : __fdividef(1, slice.sum);
  const float out[4] = {slice.out.x, slice.out.y, slice.out.z, slice.out.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < p.head_dim) store(p.out, offset + i, out[i] * factor);
  }
}

/// Whether this block is the last of `blocks` to get here. That one sees the others' writes.
__device__ bool arrives_last(uint32_t* counter, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) last = ptx::atom_inc_acq_rel(counter, blocks - 1) == blocks - 1;
  return __syncthreads_or(last);
}

/// Merges the warps' results, then the blocks', and writes the unit's part of `row`.
template <int Dim>
__device__ void reduce(const Params& p, const Unit& unit, const Share<Dim>& share, int row,
                       Shared<Dim>& shared) {
  auto* blocks = static_cast<Partial<Dim>(*)[kDecodeHeads]>(p.partials) + blockIdx.x * gridDim.y;
  const int warps = min(kWarps<Dim>, share.tiles - static_cast<int>(blockIdx.y) * kWarps<Dim>);
  for_each_slice<Dim>(unit, [&](int query, int channel) {
    const Slice slice = merge<kWarps<Dim>>(warps, [&](int warp) {
      const Partial<Dim>& part = shared.warps[warp].results[query];
      return Slice{reinterpret_cast<const float4&>(part.out[channel]), part.max, part.sum};
    });
    if (share.splits == 1) return store_slice(p, unit, row, query, channel, slice);
    Partial<Dim>& part = blocks[blockIdx.y][query];
    reinterpret_cast<float4&>(part.out[channel]) = slice.out;
    if (channel == 0) reinterpret_cast<float2&>(part.max) = {slice.max, slice.sum};
  });
  if (share.splits == 1 || !arrives_last(p.counters + blockIdx.x, share.splits)) return;

  for_each_slice<Dim>(unit, [&](int query, int channel) {
    const Slice slice = merge<16>(share.splits, [&](int split) {
      const Partial<Dim>& part = blocks[split][query];
      const float2 state = __ldcg(reinterpret_cast<const float2*>(&part.max));
      return Slice{__ldcg(reinterpret_cast<const float4*>(&part.out[channel])), state.x, state.y};
    });
    store_slice(p, unit, row, query, channel, slice);
  });
}

template <class T, int Dim>
__global__ void __launch_bounds__(32 * kWarps<Dim>, 2)
    decode_kernel(const __grid_constant__ Params p) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
  auto& [keys, values] = shared.warps[threadIdx.x / 32].tiles;
  ptx::griddep_launch_dependents();

  // The length and the pages have nearly always been written long ago. Taking them for final now
  // leaves one trip to L2 after the wait, which fetches the data and checks the guess together.
  const Unit unit(p);
  NewToken<T, Dim> token(p, unit);
  SequenceSpan sequence = p.batch.uncached().span(unit.sequence);
  Share<Dim> share(p, sequence);
  int page = page_at(p, unit, share.first);
  token.locate(share.length);
  token.compute_angles();
  prefetch_tiles(p, unit, share);
  ptx::griddep_wait();

  int next_page;
  while (true) {
    if (share.length > 0 && blockIdx.y < share.splits) token.read(sequence.first_row);
    const int actual_page = page_at(p, unit, share.first);
    next_page = page_at(p, unit, share.first - share.step);
    token.locate(share.length);
    copy_tile(keys, p.cache.keys, p, unit, share.length, share.first, page);
    const SequenceSpan actual = p.batch.uncached().span(unit.sequence);
    copy_tile(values, p.cache.values, p, unit, share.length, share.first, page);
    if (actual == sequence && actual_page == page) break;

    sequence = actual;
    share = Share<Dim>(p, sequence);
    page = page_at(p, unit, share.first);
    token.locate(share.length);
    token.compute_angles();
    ptx::cp_async_wait<0>();
  }
  if (sequence.rows != 1 || blockIdx.y >= share.splits) return;

  if (share.length > 0) token.finish(shared.token);
  __syncthreads();  // The new token is complete.
  if (share.first >= 0) attend<T>(p, unit, share, next_page, shared);
  __syncthreads();  // So are the warps' results.
  reduce(p, unit, share, sequence.first_row, shared);
}

}  // namespace

void decode(const DeviceContext& ctx, const Params& params) {
  with_type_and_dim(params, [&]<class T, int Dim>() {
    launch(ctx, decode_kernel<T, Dim>,
           {.grid = dim3(params.plan.decode_units, params.plan.max_splits),
            .block = dim3(32 * kWarps<Dim>),
            .shared_bytes = sizeof(Shared<Dim>)},
           params);
  });
}

}  // namespace qmill::cuda::attention
