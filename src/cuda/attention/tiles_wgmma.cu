// Flash attention with wgmma and TMA, for Hopper. Bound by the tensor cores.
//
// A block stays resident and takes query tiles from a shared counter. One thread finds each tile,
// picks the chunks of keys that it sees, from the newest, and fetches them a step at a time. Two
// warpgroups own 64 rows each, and take turns to issue their products, so that one's softmax runs
// under the other's. A turn multiplies the keys of one step and the values of the step before, also
// across the border between two tiles.

#include "cuda/attention/output_rows.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tensor_map.h"
#include "cuda/tile/swizzled_tile.cuh"

namespace qmill::attn {
namespace {

using cuda::SwizzledTile;

constexpr int kGroupThreads = 128;
constexpr int kConsumerThreads = kWgmmaRows / 64 * kGroupThreads;
constexpr int kConsumerWarps = kConsumerThreads / 32;
constexpr int kPanelRowBytes = 128;

/// What fits in registers and in 227 KB of shared memory.
template <int Dim>
struct Config {
  static constexpr int kValueDim = std::min(Dim, kMaxSliceChannels);
  static constexpr int kStepKeys = Dim <= 128 ? 128 : Dim == 256 ? 64 : 32;
  static constexpr int kChunkKeys = std::min(kStepKeys, kPageTokens);  ///< Those of one copy.
  static constexpr int kChunks = kStepKeys / kChunkKeys;
  static constexpr int kQueryStages = Dim <= 128 ? 2 : 1;
  static constexpr int kKeyStages = Dim == 64 ? 4 : Dim <= 256 ? 3 : 2;
  static constexpr int kValueStages = Dim == 64 ? 4 : 2;
  static constexpr int kProducerRegisters = kChunks > 1 ? 56 : 40;
  static constexpr int kConsumerRegisters = (504 - kProducerRegisters) / 2;
};

struct WgmmaParams : TileParams {
  uint32_t* counter;
  CUtensorMap query_map, key_map, value_map;
};

/// The chunks of keys that one turn scores.
///
/// A chunk that the sequence does not fill is moved down in its place until it ends with the last
/// key. The copy engine puts earlier keys or zeros before it, and never reads the slots after it,
/// where a NaN would spoil the product even under a weight of 0.
template <int Dim>
struct Step {
  int starts[Config<Dim>::kChunks];
  bool masked;  ///< Whether any row does not see any column.
  bool last;    ///< Of its tile.

  /// The key in the first column of a chunk.
  __device__ int origin(int chunk, const QueryTile& tile) const {
    return min(starts[chunk], tile.sequence.keys.tokens - Config<Dim>::kChunkKeys);
  }
};

/// Buffers that the producer fills and the consumers empty, both in turn.
template <int Stages>
struct Ring {
  ptx::Mbarrier full[Stages], free[Stages];

  /// Where one side has got to.
  struct Cursor {
    int stage = 0;
    uint32_t parity = 0;

    __device__ int take() {
      const int taken = stage;
      if (++stage == Stages) *this = {0, parity ^ 1};
      return taken;
    }
  };

  __device__ void init() {
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::mbarrier_init(&full[stage], 1);
      ptx::mbarrier_init(&free[stage], kConsumerWarps);
    }
  }
  __device__ int await_free(Cursor& cursor) {
    ptx::mbarrier_wait(&free[cursor.stage], cursor.parity ^ 1);
    return cursor.take();
  }
  __device__ int await_full(Cursor& cursor) {
    ptx::mbarrier_wait(&full[cursor.stage], cursor.parity);
    return cursor.take();
  }
  __device__ void release(int stage) {
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(&free[stage]);
  }
};

template <int Dim>
struct Shared {
  using C = Config<Dim>;

  SwizzledTile<kWgmmaRows, Dim> queries[C::kQueryStages];
  SwizzledTile<C::kStepKeys, Dim> keys[C::kKeyStages];
  SwizzledTile<C::kStepKeys, C::kValueDim> values[C::kValueStages];
  QueryTile tiles[C::kQueryStages];  ///< Without tokens at the end of the work.
  Step<Dim> steps[C::kKeyStages];
  Ring<C::kQueryStages> query_ring;
  Ring<C::kKeyStages> key_ring;
  Ring<C::kValueStages> value_ring;
};

template <int Dim>
struct Cursors {
  typename Ring<Config<Dim>::kQueryStages>::Cursor queries;
  typename Ring<Config<Dim>::kKeyStages>::Cursor keys;
  typename Ring<Config<Dim>::kValueStages>::Cursor values;
};

template <int Dim>
class Producer {
 public:
  __device__ Producer(const WgmmaParams& p, Shared<Dim>& shared) : p_(p), shared_(shared) {}

  __device__ void run() {
    const uint32_t slots = p_.tiling.slots();
    // Each slot leads to one ticket, so the last of them returns the counter to 0.
    const auto draw = [&] { return gridDim.x + atomicInc(p_.counter, slots - 1); };
    for (uint32_t slot = blockIdx.x; slot<slots; slot = slots> gridDim.x ? draw() : slots) {
      const QueryTile tile = p_.tiling.tile(p_, slot);
      if (tile.tokens == 0) continue;
      fetch_queries(tile);
      fetch_steps(tile);
    }
    fetch_values();
    const int stage = shared_.query_ring.await_free(cursors_.queries);
    shared_.tiles[stage] = {};
    ptx::mbarrier_arrive(&shared_.query_ring.full[stage]);
  }

 private:
  using C = Config<Dim>;

  /// A step as places in the tensor maps. What lies outside them comes as zeros.
  struct Source {
    int outers[C::kChunks];
    int tokens[C::kChunks];
    int kv_head = -1;
    int first_channel;
  };

  __device__ void fetch_queries(const QueryTile& tile) {
    const int stage = shared_.query_ring.await_free(cursors_.queries);
    ptx::Mbarrier* full = &shared_.query_ring.full[stage];
    shared_.tiles[stage] = tile;
    ptx::mbarrier_arrive_expect_tx(full, p_.tiling.tile_tokens * p_.tiling.tile_heads * Dim * 2);
    // In a ragged batch, only the axis of tokens knows where the tensor ends.
    const int outer = tile.sequence.queries.outer;
    const int skipped = p_.batch.ragged ? outer : 0;
#pragma unroll
    for (int panel = 0; panel < Dim / 64; ++panel) {
      ptx::cp_async_bulk_tensor(
          shared_.queries[stage].panels[panel], &p_.query_map,
          {64 * panel, tile.first_head, tile.first_token + skipped, outer - skipped}, full);
    }
  }

  /// A tile that sees no key still gets one step, so that it is written like any other.
  __device__ void fetch_steps(const QueryTile& tile) {
    const KeyChunks chunks = tile.chunks<C::kChunkKeys>(p_.visibility);
    int chunk = tile.skip_hidden(p_.visibility, chunks, 0);
    do {
      Step<Dim> step{};
      Source source{.kv_head = tile.kv_head, .first_channel = tile.first_channel};
#pragma unroll
      for (int i = 0; i < C::kChunks; ++i) {
        const bool exists = chunk < chunks.count();
        const int start = exists ? chunks.start(chunk) : tile.sequence.keys.tokens;
        step.starts[i] = start;
        step.masked |= !tile.sees_all(p_.visibility, start, start + C::kChunkKeys);
        source.outers[i] = exists ? p_.batch.key_outer(tile.sequence, start) : -1;
        source.tokens[i] = p_.batch.key_token(start) - (start - step.origin(i, tile));
        chunk = tile.skip_hidden(p_.visibility, chunks, chunk + 1);
      }
      step.last = chunk >= chunks.count();

      const int stage = shared_.key_ring.await_free(cursors_.keys);
      shared_.steps[stage] = step;
      copy(shared_.keys[stage], p_.key_map, source, 0, shared_.key_ring.full[stage]);
      fetch_values();
      previous_ = source;
    } while (chunk < chunks.count());
  }

  __device__ void fetch_values() {
    if (previous_.kv_head < 0) return;
    const int stage = shared_.value_ring.await_free(cursors_.values);
    copy(shared_.values[stage], p_.value_map, previous_, previous_.first_channel,
         shared_.value_ring.full[stage]);
  }

  template <class Tile>
  __device__ static void copy(Tile& tile, const CUtensorMap& map, const Source& source,
                              int first_channel, ptx::Mbarrier& full) {
    ptx::mbarrier_arrive_expect_tx(&full, sizeof(tile));
#pragma unroll
    for (int i = 0; i < C::kChunks; ++i) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        ptx::cp_async_bulk_tensor(
            tile.panels[panel][i * C::kChunkKeys], &map,
            {first_channel + 64 * panel, source.kv_head, source.tokens[i], source.outers[i]},
            &full);
      }
    }
  }

  const WgmmaParams& p_;
  Shared<Dim>& shared_;
  Cursors<Dim> cursors_;
  Source previous_{};  ///< The step whose values are still to be fetched.
};

/// A warpgroup's 64 rows of one tile after another.
template <class T, int Dim>
class Consumer {
 public:
  __device__ Consumer(const TileParams& p, Shared<Dim>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  __device__ void run() {
    if (!begin_tile()) return;
    if (group() == 1) pass_turn();
    await_turn();
    const int first_keys = issue_scores();
    pass_turn();
    weigh<0>(first_keys);

    while (true) {
      round_weights();
      const bool closes = last_step_;
      OutputRows rows;
      bool more = true;
      if (closes) {
        rows = OutputRows(p_, tile(), first_row(), softmax_);
        more = begin_tile();
      }
      if (more) {
        await_turn();
        const int keys = issue_scores();
        const int values = issue_values();
        pass_turn();
        weigh<1>(keys);
        finish_values(values);
      } else {
        finish_values(issue_values());
      }
      if (closes) {
        rows.store<T>(p_.out, out_);
        if (!more) return;
#pragma unroll
        for (float& value : out_) value = 0;
      } else {
        shrink_rows(out_, shrink_);
      }
    }
  }

 private:
  using C = Config<Dim>;
  using Word = std::conditional_t<C::kChunkKeys == 64, uint64_t, uint32_t>;

  __device__ int group() const { return warp_ / 4; }
  __device__ int first_row() const { return 16 * warp_; }
  __device__ const QueryTile& tile() const { return shared_.tiles[query_stage_]; }

  __device__ void await_turn() const { ptx::bar_sync(1 + group(), kConsumerThreads); }
  __device__ void pass_turn() const { ptx::bar_arrive(2 - group(), kConsumerThreads); }

  /// Gives back the tile before, if any, and tells whether there is another.
  __device__ bool begin_tile() {
    __syncwarp();
    if (query_stage_ >= 0) shared_.query_ring.release(query_stage_);
    query_stage_ = shared_.query_ring.await_full(cursors_.queries);
    softmax_[0] = softmax_[1] = {};
    return tile().tokens > 0;
  }

  /// Starts scores = Q K^T, and returns the keys' stage.
  __device__ int issue_scores() {
    const int stage = shared_.key_ring.await_full(cursors_.keys);
    auto queries =
        ptx::MatrixDescriptor::swizzle128(shared_.queries[query_stage_].panels[0][64 * group()]);
    // A constant one would have the descriptors of all its steps kept in registers.
    if (C::kQueryStages == 1) ptx::materialize(queries.bits);
    const auto keys = ptx::MatrixDescriptor::swizzle128(&shared_.keys[stage]);
    ptx::wgmma_fence();
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      const auto offset = [&](int rows) { return col / 64 * rows * kPanelRowBytes + col % 64 * 2; };
      ptx::wgmma<T, C::kStepKeys>(scores_, queries.advanced(offset(kWgmmaRows)),
                                  keys.advanced(offset(C::kStepKeys)), col > 0);
    }
    ptx::wgmma_commit();
    return stage;
  }

  /// Starts out += P V, and returns the values' stage.
  __device__ int issue_values() {
    const int stage = shared_.value_ring.await_full(cursors_.values);
    const auto values =
        ptx::MatrixDescriptor::swizzle128(&shared_.values[stage], C::kStepKeys * kPanelRowBytes);
    ptx::pin(out_);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < C::kStepKeys; key += 16) {
      ptx::wgmma<T, C::kValueDim, true>(out_, weights_[key / 16],
                                        values.advanced(key * kPanelRowBytes));
    }
    ptx::wgmma_commit();
    return stage;
  }

  /// Awaits the scores, after which `Pending` products were started, and takes their softmax.
  template <int Pending>
  __device__ void weigh(int stage) {
    const Step<Dim> step = shared_.steps[stage];
    ptx::wgmma_wait<Pending>();
    ptx::pin(scores_);
    shared_.key_ring.release(stage);
    last_step_ = step.last;

    const auto for_chunks = [&](auto body) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Query query = p_.tiling.query(tile(), first_row() + lane_row(half));
#pragma unroll
        for (int i = 0; i < C::kChunks; ++i) {
          body(query, step.starts[i], step.origin(i, tile()),
               columns<C::kChunkKeys>(scores_, i * C::kChunkKeys), half);
        }
      }
    };
    if (!p_.scoring.plain) {
      for_chunks([&](const Query& query, int, int origin, auto& scores, int half) {
        adjust(p_.scoring, query, origin, scores, half);
      });
    }
    if (step.masked) {
      for_chunks([&](const Query& query, int start, int origin, auto& scores, int half) {
        mask(scores, half,
             p_.visibility.bits<Word>(query, origin) & ~bits_below<Word>(start - origin));
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shrink_[half] = softmax_[half].update(scores_, half, exponent_factor(p_.scoring));
    }
    ptx::pin(scores_);
  }

  __device__ void finish_values(int stage) {
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    shared_.value_ring.release(stage);
  }

  __device__ void round_weights() {
#pragma unroll
    for (int key = 0; key < C::kStepKeys; key += 16) {
      to_operand<T>(weights_[key / 16], scores_, key);
      ptx::pin(weights_[key / 16]);
    }
  }

  const TileParams& p_;
  Shared<Dim>& shared_;
  const int warp_;
  Cursors<Dim> cursors_;
  int query_stage_ = -1;
  bool last_step_;
  float scores_[C::kStepKeys / 2];
  uint32_t weights_[C::kStepKeys / 16][4];
  float out_[C::kValueDim / 2] = {};
  OnlineSoftmax softmax_[2];
  float shrink_[2];  ///< What `out_` must shrink by before the latest weights are added to it.
};

template <class T, int Dim>
__global__ void __launch_bounds__(kConsumerThreads + kGroupThreads, 1)
    wgmma_kernel(const __grid_constant__ WgmmaParams p) {
  if constexpr (ptx::kHopper) {
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
    ptx::griddep_launch_dependents();
    if (threadIdx.x == 0) {
      shared.query_ring.init();
      shared.key_ring.init();
      shared.value_ring.init();
      ptx::fence_mbarrier_init();
      ptx::prefetch_tensormap(&p.query_map);
      ptx::prefetch_tensormap(&p.key_map);
      ptx::prefetch_tensormap(&p.value_map);
    }
    __syncthreads();
    ptx::griddep_wait();

    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp >= kConsumerWarps) {
      ptx::setmaxnreg_dec<Config<Dim>::kProducerRegisters>();
      if (warp == kConsumerWarps && ptx::elect_one()) Producer<Dim>(p, shared).run();
    } else {
      ptx::setmaxnreg_inc<Config<Dim>::kConsumerRegisters>();
      Consumer<T, Dim>(p, shared, warp).run();
    }
  }
}

CUtensorMap map_of(const HeadRows& rows, int box_heads, int box_tokens) {
  return cuda::swizzled_tensor_map(rows.data, {rows.dim, rows.heads, rows.tokens, rows.outers},
                                   {rows.head_stride, rows.token_stride, rows.outer_stride},
                                   {box_heads, box_tokens, 1});
}

}  // namespace

void launch_wgmma(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params) {
  const cuda::DeviceGuard guard(ctx.index());
  with_type_and_dim<kMaxWgmmaDim>(plan, [&]<class T, int Dim>() {
    launch(ctx, wgmma_kernel<T, Dim>,
           {.grid = dim3(plan.tile_blocks),
            .block = dim3(kConsumerThreads + kGroupThreads),
            .shared_bytes = sizeof(Shared<Dim>)},
           {params, ctx.counters(),
            map_of(params.queries, params.tiling.tile_heads, params.tiling.tile_tokens),
            map_of(params.keys, 1, Config<Dim>::kChunkKeys),
            map_of(params.values, 1, Config<Dim>::kChunkKeys)});
  });
}

}  // namespace qmill::attn
