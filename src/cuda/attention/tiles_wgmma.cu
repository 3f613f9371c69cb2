// Flash attention with wgmma and TMA, for Hopper. Bound by the tensor cores.
//
// A block stays resident and takes one query tile after another. Three threads feed it: one finds
// the tiles and fetches their queries, one their keys and one their values, a step at a time from
// the newest. Two or three warpgroups own 64 rows each, and take turns to issue their products, so
// that one's softmax runs under another's. A turn multiplies the keys of one step and the values of
// the step before, also across the border between two tiles. Equally long tiles may be cut in two
// to even out the last wave (relay.cuh).

#include "cuda/attention/output_rows.cuh"
#include "cuda/attention/relay.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tensor_map.h"
#include "cuda/tile/swizzled_tile.cuh"
#include "cuda/tile/ticket.cuh"

// Code for other GPUs leaves the kernel's body out, and its constants then look unused.
#pragma nv_diag_suppress declared_but_not_referenced

namespace qmill::attn {
namespace {

using cuda::SwizzledTile;

constexpr int kGroupThreads = 128;
constexpr int kPanelRowBytes = 128;

/// What fits in registers and in 227 KB of shared memory.
template <int Dim>
struct Config {
  static constexpr int kRows = wgmma_rows(Dim);
  static constexpr int kGroups = kRows / 64;
  static constexpr int kConsumerWarps = 4 * kGroups;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kProducerRegisters = kGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : 160;
  static constexpr int kValueDim = std::min(Dim, kMaxSliceChannels);
  static constexpr int kStepKeys = wgmma_step_keys(Dim);
  static constexpr int kChunkKeys = std::min(kStepKeys, kPageTokens);  ///< Those of one copy.
  static constexpr int kChunks = kStepKeys / kChunkKeys;
  static constexpr int kQueryStages = Dim == 64 ? 3 : Dim == 128 ? 2 : 1;
  static constexpr int kKeyStages = Dim == 64 ? 4 : Dim <= 256 ? 3 : 2;
  static constexpr int kValueStages = Dim == 64 ? 4 : 2;
  /// Where the softmax is the bound, it leaves out so many columns if none of them has a key. That
  /// counts in attention to a short text.
  static constexpr int kSkipped = Dim == 64 ? 48 : 0;
};

struct WgmmaParams : TileParams {
  uint32_t* counter;
  Relay relay;
  bool only_caps;  ///< Whether a soft cap is all that is not plain about the scores.
  CUtensorMap query_map, key_map, value_map;
};

/// A tile, or its part in a relay.
struct Piece : QueryTile {
  int first_chunk = 0;
  int end_chunk = kMaxCount;
  bool resumes = false;
  bool passes_on = false;
};

/// The chunks of keys that one turn scores.
///
/// A chunk that the sequence does not fill is moved down in its place until it ends with the last
/// key. The copy engine puts earlier keys or zeros before it, and never reads the slots after it,
/// where a NaN would spoil the product even under a weight of 0.
template <int Dim>
struct Step {
  int starts[Config<Dim>::kChunks];
  bool masked;  ///< Whether any row does not see any of those keys.
  bool cut;     ///< Whether any chunk is not full.
  bool last;    ///< Of its tile.

  /// The key in the first column of a chunk.
  __device__ int origin(int chunk, const QueryTile& tile) const {
    return min(starts[chunk], tile.sequence.keys.tokens - Config<Dim>::kChunkKeys);
  }
};

/// Buffers that a producer fills and the consumers empty, both in turn.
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

  __device__ void init(int readers) {
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::mbarrier_init(&full[stage], 1);
      ptx::mbarrier_init(&free[stage], readers);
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

  SwizzledTile<C::kRows, Dim> queries[C::kQueryStages];
  SwizzledTile<C::kStepKeys, Dim> keys[C::kKeyStages];
  SwizzledTile<C::kStepKeys, C::kValueDim> values[C::kValueStages];
  Piece tiles[C::kQueryStages];  ///< Without tokens at the end of the work.
  Step<Dim> steps[C::kKeyStages];
  Ring<C::kQueryStages> query_ring;
  Ring<C::kKeyStages> key_ring;
  Ring<C::kValueStages> value_ring;
  ptx::Mbarrier tile_known[C::kQueryStages];  ///< Spares the streams the wait for the queries.
  ptx::Mbarrier keys_requested;               ///< All those of a tile.
  int place;                                  ///< The block's number in a relay.
};

template <int Dim>
__device__ Piece relayed_piece(const WgmmaParams& p, int place, int index) {
  const TileSchedule::Piece part = p.relay.schedule.piece(place, index);
  Piece piece{p.tiling.tile(p, part.row_tile)};
  const float share = __fdividef(piece.sequence.keys.tokens, p.batch.keys.limit);
  const auto chunk = [&](int step) { return __float2int_rn(step * share) * Config<Dim>::kChunks; };
  piece.resumes = part.begin > 0;
  piece.passes_on = part.end < p.relay.steps;
  piece.first_chunk = chunk(part.begin);
  if (piece.passes_on) piece.end_chunk = chunk(part.end);
  return piece;
}

/// Finds the block's tiles and fetches their queries. Tiles of equal length are dealt out in turn,
/// or by the relay's schedule, and others are drawn from a counter. Each waits for the keys of the
/// one before, which its queries would hold up.
template <int Dim>
__device__ void schedule_tiles(const WgmmaParams& p, Shared<Dim>& shared) {
  typename decltype(shared.query_ring)::Cursor cursor;
  const auto publish = [&](const Piece& tile) {
    const int stage = shared.query_ring.await_free(cursor);
    shared.tiles[stage] = tile;
    ptx::mbarrier_arrive(&shared.tile_known[stage]);
    return stage;
  };
  const bool relays = p.relay.applies(p.batch);
  const uint32_t slots = relays ? p.relay.schedule.pieces(shared.place) : p.tiling.slots();
  const bool draws = !relays && !p.tiling.uniform && slots > gridDim.x;
  // Each slot leads to one ticket, so the last of them returns the counter to 0.
  const auto after = [&](uint32_t slot) {
    return relays ? slot + 1 : gridDim.x + (draws ? atomicInc(p.counter, slots - 1) : slot);
  };
  uint32_t parity = 1;
  for (uint32_t slot = relays ? 0 : blockIdx.x; slot < slots; slot = after(slot)) {
    const Piece tile =
        relays ? relayed_piece<Dim>(p, shared.place, slot) : Piece{p.tiling.tile(p, slot)};
    if (tile.tokens == 0) continue;
    const int stage = publish(tile);
    ptx::griddep_wait();
    ptx::Mbarrier* full = &shared.query_ring.full[stage];
    ptx::mbarrier_arrive_expect_tx(full, p.tiling.tile_tokens * p.tiling.tile_heads * Dim * 2);
    // In a ragged batch, only the axis of tokens knows where the tensor ends.
    const int outer = tile.sequence.queries.outer;
    const int skipped = p.batch.ragged ? outer : 0;
#pragma unroll
    for (int panel = 0; panel < Dim / 64; ++panel) {
      ptx::cp_async_bulk_tensor(
          shared.queries[stage].panels[panel], &p.query_map,
          {64 * panel, tile.first_head, tile.first_token + skipped, outer - skipped}, full);
    }
    ptx::mbarrier_wait(&shared.keys_requested, parity ^= 1);
  }
  ptx::mbarrier_arrive(&shared.query_ring.full[publish({})]);
}

/// Fetches the keys of each tile, with their `Step`s, or else the values. A tile that sees no key
/// still gets one step, so that it is written like any other.
template <bool OfKeys, int Dim, class Tile, int Stages>
__device__ void stream_steps(const WgmmaParams& p, Shared<Dim>& shared, Tile (&buffers)[Stages],
                             Ring<Stages>& ring) {
  using C = Config<Dim>;
  typename Ring<Stages>::Cursor cursor;
  typename decltype(shared.query_ring)::Cursor tiles;
  while (true) {
    ptx::mbarrier_wait(&shared.tile_known[tiles.stage], tiles.parity);
    const Piece& tile = shared.tiles[tiles.stage];
    if (tile.tokens == 0) return;

    const KeyWalk<C::kChunkKeys> walk(p.visibility, tile);
    int chunk = walk.skip_hidden(p.visibility, tile, tile.first_chunk);
    const auto next_start = [&] { return chunk < tile.end_chunk ? walk.start(chunk) : -1; };
    ptx::griddep_wait();
    for (Step<Dim> step{}; !step.last;) {
      int outers[C::kChunks];  // What lies outside the tensor maps comes as zeros.
      step.masked = step.cut = false;
#pragma unroll
      for (int i = 0; i < C::kChunks; ++i) {
        const int start = next_start();
        step.starts[i] = start >= 0 ? start : tile.sequence.keys.tokens;
        outers[i] = start >= 0 ? p.batch.key_outer(tile.sequence, start) : -1;
        step.cut |= step.origin(i, tile) != step.starts[i];
        if (OfKeys && start >= 0) {
          const int end = min(start + C::kChunkKeys, tile.sequence.keys.tokens);
          step.masked |= !walk.sees_all(p.visibility, tile, start, end);
        }
        chunk = walk.skip_hidden(p.visibility, tile, chunk + 1);
      }
      step.last = next_start() < 0;

      const int stage = ring.await_free(cursor);
      if (OfKeys) shared.steps[stage] = step;
      ptx::mbarrier_arrive_expect_tx(&ring.full[stage], sizeof(Tile));
#pragma unroll
      for (int i = 0; i < C::kChunks; ++i) {
        const int token =
            p.batch.key_token(step.starts[i]) - (step.starts[i] - step.origin(i, tile));
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          ptx::cp_async_bulk_tensor(
              buffers[stage].panels[panel][i * C::kChunkKeys], OfKeys ? &p.key_map : &p.value_map,
              {(OfKeys ? 0 : tile.first_channel) + 64 * panel, tile.kv_head, token, outers[i]},
              &ring.full[stage]);
        }
      }
    }
    if (OfKeys) ptx::mbarrier_arrive(&shared.keys_requested);
    ptx::mbarrier_arrive(&shared.query_ring.free[tiles.take()]);
  }
}

/// A warpgroup's 64 rows of one tile after another.
template <class T, int Dim>
class Consumer {
 public:
  __device__ Consumer(const WgmmaParams& p, Shared<Dim>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  __device__ void run() {
    if (!begin_tile()) return;
    if (group() == C::kGroups - 1) pass_turn();
    do {
      run_tiles();
    } while (tile().tokens > 0);
  }

 private:
  using C = Config<Dim>;
  using Word = std::conditional_t<C::kChunkKeys == 64, uint64_t, uint32_t>;
  using Baton = attn::Baton<32 * C::kConsumerWarps, C::kValueDim / 2>;

  /// Up to the next one that resumes. Waiting for that with a baton still to pass would chain the
  /// blocks together.
  __device__ void run_tiles() {
    if (tile().resumes) Baton(p_.relay, shared_.place - 1).take(softmax_, out_);
    const int first_keys = issue_scores();
    pass_turn();
    weigh<0>(first_keys);
    shrink_rows(out_, shrink_);

    while (true) {
      round_weights();
      const bool closes = last_step_;
      OutputRows rows;
      bool passes_on = false;
      bool more = true;
      if (closes) {
        passes_on = tile().passes_on;
        if (passes_on) {
          Baton(p_.relay, shared_.place).write(softmax_);
        } else {
          rows = OutputRows(p_, tile(), first_row(), softmax_);
        }
        more = begin_tile() && !tile().resumes;
      }
      if (more) {
        const int keys = issue_scores();
        const int values = issue_values();
        pass_turn();
        if constexpr (C::kGroups == 2) {
          weigh<1>(keys);
          finish_values(values);
        } else {  // The softmax needs the registers of the previous weights.
          finish_values(values);
          weigh<0>(keys);
        }
      } else {
        finish_values(issue_values());
      }
      if (closes) {
        if (passes_on) {
          Baton(p_.relay, shared_.place).pass(out_);
        } else {
          rows.store<T>(p_.out, out_);
        }
#pragma unroll
        for (float& value : out_) value = 0;
        if (!more) return;
      } else {
        shrink_rows(out_, shrink_);
      }
    }
  }

  __device__ int group() const { return warp_ / 4; }
  __device__ int first_row() const { return 16 * warp_; }
  __device__ const Piece& tile() const { return shared_.tiles[query_stage_]; }
  __device__ Query query(int half) const {
    return p_.tiling.query(tile(), first_row() + lane_row(half));
  }

  __device__ void await_turn() const { ptx::bar_sync(1 + group(), 2 * kGroupThreads); }
  __device__ void pass_turn() const {
    ptx::bar_arrive(group() == C::kGroups - 1 ? 1 : 2 + group(), 2 * kGroupThreads);
  }

  /// Gives back the tile before, if any, and tells whether there is another.
  __device__ bool begin_tile() {
    __syncwarp();
    if (query_stage_ >= 0) shared_.query_ring.release(query_stage_);
    query_stage_ = shared_.query_ring.await_full(query_cursor_);
    softmax_[0] = softmax_[1] = {};
    return tile().tokens > 0;
  }

  /// Takes the turn, starts scores = Q K^T, and returns the keys' stage.
  __device__ int issue_scores() {
    const int stage = shared_.key_ring.await_full(key_cursor_);
    await_turn();
    auto queries =
        ptx::MatrixDescriptor::swizzle128(shared_.queries[query_stage_].panels[0][64 * group()]);
    // A constant one would have the descriptors of all its steps kept in registers.
    if (C::kQueryStages == 1) ptx::materialize(queries.bits);
    const auto keys = ptx::MatrixDescriptor::swizzle128(&shared_.keys[stage]);
    ptx::wgmma_fence();
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      const auto offset = [&](int rows) { return col / 64 * rows * kPanelRowBytes + col % 64 * 2; };
      ptx::wgmma<T, C::kStepKeys>(scores_, queries.advanced(offset(C::kRows)),
                                  keys.advanced(offset(C::kStepKeys)), col > 0);
    }
    ptx::wgmma_commit();
    return stage;
  }

  /// Starts out += P V, and returns the values' stage.
  __device__ int issue_values() {
    const int stage = value_stage_;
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
    float slopes[2] = {};
    if (p_.scoring.alibi_slopes != nullptr) {
#pragma unroll
      for (int half = 0; half < 2; ++half) slopes[half] = alibi_slope(p_.scoring, query(half).head);
    }
    ptx::wgmma_wait<Pending>();
    ptx::pin(scores_);
    shared_.key_ring.release(stage);
    last_step_ = step.last;

    const auto update = [&](auto& scores, int half) {
      shrink_[half] = softmax_[half].update(scores, half, exponent_factor(p_.scoring));
    };
    if (Dim == 128 && Pending > 0 && p_.only_caps && !step.masked && !step.cut) {
      // Without a branch between them, the search for the maximum runs under the tanh. Smaller
      // heads have a third warpgroup to hide it, and larger ones longer products.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        cap(p_.scoring, scores_, half);
        update(scores_, half);
      }
      ptx::pin(scores_);
    } else {
      if (!p_.scoring.plain) adjust_scores(step, slopes);
      if (step.masked || step.cut) hide_scores(step);
      if (C::kSkipped > 0 && step.cut && step.starts[0] - step.origin(0, tile()) >= C::kSkipped) {
        auto& rest = columns<C::kStepKeys - C::kSkipped>(scores_, C::kSkipped);
        update(rest, 0);
        update(rest, 1);
#pragma unroll
        for (int i = 0; i != C::kSkipped / 2; ++i) scores_[i] = 0;
      } else {
        update(scores_, 0);
        update(scores_, 1);
      }
    }
    ptx::pin(scores_);
    // This wait is a loop, and so keeps ptxas from lifting that for the products above the softmax.
    value_stage_ = shared_.value_ring.await_full(value_cursor_);
  }

  /// Calls `body(half, origin, scores)` with each chunk's columns.
  template <class Body>
  __device__ void for_chunks(const Step<Dim>& step, Body body) {
#pragma unroll
    for (int i = 0; i < 2 * C::kChunks; ++i) {
      body(i % 2, step.origin(i / 2, tile()),
           columns<C::kChunkKeys>(scores_, i / 2 * C::kChunkKeys));
    }
  }

  /// As `adjust`, with the code of each step in one piece.
  __device__ void adjust_scores(const Step<Dim>& step, const float (&slopes)[2]) {
    const Scoring& scoring = p_.scoring;
    if (scoring.cap_scale > 0) {
      cap(scoring, scores_, 0);
      cap(scoring, scores_, 1);
    }
    if (scoring.alibi_slopes != nullptr) {
      for_chunks(step, [&](int half, int origin, auto& scores) {
        add_alibi(slopes[half], query(half), origin, scores, half);
      });
    }
    if (Dim >= kMinTableDim && scoring.table_count > 0) {
      for_chunks(step, [&](int half, int origin, auto& scores) {
        add_tables(scoring, query(half), origin, scores, half);
      });
    }
  }

  __device__ void hide_scores(const Step<Dim>& step) {
    if (step.masked) {
      for_chunks(step, [&](int half, int origin, auto& scores) {
        mask(scores, half, p_.visibility.bits<Word>(query(half), origin));
      });
    }
#pragma unroll
    for (int i = 0; i < C::kChunks; ++i) {
      if (const int moved = step.starts[i] - step.origin(i, tile()); moved > 0)
        hide_first_columns(columns<C::kChunkKeys>(scores_, i * C::kChunkKeys), moved);
    }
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

  const WgmmaParams& p_;
  Shared<Dim>& shared_;
  const int warp_;
  typename Ring<C::kQueryStages>::Cursor query_cursor_;
  typename Ring<C::kKeyStages>::Cursor key_cursor_;
  typename Ring<C::kValueStages>::Cursor value_cursor_;
  int query_stage_ = -1;
  int value_stage_;  ///< Of the values that go with the latest weights.
  bool last_step_;
  float scores_[C::kStepKeys / 2];
  uint32_t weights_[C::kStepKeys / 16][4];
  float out_[C::kValueDim / 2] = {};
  OnlineSoftmax softmax_[2];
  float shrink_[2];  ///< What `out_` must shrink by before the latest weights are added to it.
};

template <class T, int Dim>
__global__ void __launch_bounds__(Config<Dim>::kThreads, 1)
    wgmma_kernel(const __grid_constant__ WgmmaParams p) {
  if constexpr (ptx::kHopper) {
    constexpr int kConsumerWarps = Config<Dim>::kConsumerWarps;
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
    if (threadIdx.x == 32 && p.relay.steps > 0)
      shared.place = cuda::draw_ticket(p.relay.ticket_counter, gridDim.x);
    if (threadIdx.x == 0) {
      shared.query_ring.init(kConsumerWarps + 2);
      for (ptx::Mbarrier& known : shared.tile_known) ptx::mbarrier_init(&known, 1);
      ptx::mbarrier_init(&shared.keys_requested, 1);
      shared.key_ring.init(kConsumerWarps);
      shared.value_ring.init(kConsumerWarps);
      ptx::fence_mbarrier_init();
      ptx::prefetch_tensormap(&p.query_map);
      ptx::prefetch_tensormap(&p.key_map);
      ptx::prefetch_tensormap(&p.value_map);
    }
    __syncthreads();
    ptx::griddep_launch_dependents();
    // Uniform tiles follow from the shapes alone, so then only the copies wait.
    if (!p.tiling.uniform) ptx::griddep_wait();

    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp >= kConsumerWarps) {
      ptx::setmaxnreg_dec<Config<Dim>::kProducerRegisters>();
      if (!ptx::elect_one()) return;
      if (warp == kConsumerWarps) schedule_tiles(p, shared);
      if (warp == kConsumerWarps + 1) stream_steps<true>(p, shared, shared.keys, shared.key_ring);
      if (warp == kConsumerWarps + 2)
        stream_steps<false>(p, shared, shared.values, shared.value_ring);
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

void launch_wgmma(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params,
                  Workspace workspace) {
  const cuda::DeviceGuard guard(ctx.index());
  const Scoring& scoring = params.scoring;
  const Relay relay{plan.relay, static_cast<float4*>(workspace.data), ctx.counters() + 1,
                    ctx.ticket_counter()};
  const bool only_caps =
      scoring.cap_scale > 0 && scoring.alibi_slopes == nullptr && scoring.table_count == 0;
  with_type_and_dim<kMaxHeadDim>(plan, [&]<class T, int Dim>() {
    launch(ctx, wgmma_kernel<T, Dim>,
           {.grid = dim3(plan.tile_blocks),
            .block = dim3(Config<Dim>::kThreads),
            .shared_bytes = sizeof(Shared<Dim>)},
           {params, ctx.counters(), relay, only_caps,
            map_of(params.queries, params.tiling.tile_heads, params.tiling.tile_tokens),
            map_of(params.keys, 1, Config<Dim>::kChunkKeys),
            map_of(params.values, 1, Config<Dim>::kChunkKeys)});
  });
}

}  // namespace qmill::attn
