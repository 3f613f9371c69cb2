// Flash attention over the paged cache with wgmma and TMA, for Hopper. Bound by the tensor cores.
//
// A block stays resident and takes query tiles from a shared counter. One warp finds the next tile
// and fetches its queries; another streams its keys and values, two pages a step, from the newest.
// Two warpgroups own 64 rows each, and take turns to issue their products, so that one's softmax
// runs under the other's. A turn multiplies the keys of one step and the values of the step before,
// also across the border between two tiles.

#include "cuda/attention/output_rows.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tensor_map.h"

namespace qmill::cuda::attention {
namespace {

constexpr int kMaxDim = 128;
constexpr int kRows = prefill_tile_rows(kMaxDim);
constexpr int kStepPages = 2;
constexpr int kStepKeys = kStepPages * kPageTokens;
constexpr int kSlots = 5;
constexpr int kGroupThreads = 128;
constexpr int kConsumerThreads = kRows / 64 * kGroupThreads;
constexpr int kConsumerWarps = kConsumerThreads / 32;

struct WgmmaParams : Params {
  CUtensorMap query_map;
  CUtensorMap key_map;  ///< A stack of one matrix for each page and KV head.
  CUtensorMap value_map;
};

template <int Dim>
struct Shared {
  using KvTile = SwizzledTile<kStepKeys, Dim>;

  KvTile slots[kSlots];  ///< A ring in the order of use: K0, K1, V0, K2, V1, ...
  SwizzledTile<kRows, Dim> queries;
  SwizzledTile<kRows, Dim> staging;
  QueryTile tile;  ///< Whose `queries` these are. Without rows at the end of the work.
  ptx::Mbarrier slot_full[kSlots], slot_free[kSlots];
  ptx::Mbarrier tile_full, tile_free;
};

/// A place in the ring.
struct Cursor {
  int slot = 0;
  uint32_t parity = 0;

  /// Steps on, and returns the place before.
  __device__ Cursor take() {
    const Cursor taken = *this;
    if (++slot == kSlots) *this = {0, parity ^ 1};
    return taken;
  }
};

__device__ int newest_step(const QueryTile& tile) {
  return (tile.keys - 1) / kStepKeys * kStepKeys;
}

/// The rows by which the page that starts at `position` is moved down in its slot. A partly used
/// page is fetched from a negative row, so that the copy engine puts zeros before its keys, and
/// never reads the slots after them, where a NaN would spoil the product even under a weight of 0.
__device__ int page_shift(const QueryTile& tile, int position) {
  return min(max(position + kPageTokens - tile.keys, 0), kPageTokens);
}

template <int Dim>
__device__ void schedule_tiles(const WgmmaParams& p, Shared<Dim>& shared) {
  const uint32_t items = p.plan.tile_slots;
  // Each item leads to one ticket, so the last of them returns the counter to 0.
  const auto draw = [&] { return gridDim.x + atomicInc(p.counters, items - 1); };
  uint32_t parity = 1;
  for (uint32_t item = blockIdx.x; item < items; item = draw()) {
    const QueryTile tile = p.query_tile(item, kRows);
    if (tile.rows == 0) continue;
    shared.tile = tile;
    ptx::mbarrier_arrive_expect_tx(&shared.tile_full, sizeof(shared.queries));
#pragma unroll
    for (int panel = 0; panel < Dim / 64; ++panel) {
      ptx::cp_async_bulk_tensor(shared.queries.panels[panel], &p.query_map, 64 * panel,
                                p.query_row(tile), &shared.tile_full);
    }
    ptx::mbarrier_wait(&shared.tile_free, parity ^= 1);
  }
  shared.tile = {};
  ptx::mbarrier_arrive(&shared.tile_full);
}

/// The pages of one step, as places in the tensor maps.
struct StepPages {
  int matrices[kStepPages];  ///< Outside the maps for a page that is not there, which gives zeros.
  int shifts[kStepPages];

  __device__ static StepPages find(const Params& p, const QueryTile& tile, int position) {
    StepPages step;
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) {
      const int start = position + i * kPageTokens;
      const int page = start < tile.keys ? p.batch.page(tile.sequence, start) : -1;
      step.matrices[i] = p.cache.has(page) ? page * p.cache.kv_heads + tile.kv_head : -1;
      step.shifts[i] = page_shift(tile, start);
    }
    return step;
  }
};

template <int Dim>
__device__ void stream_pages(const WgmmaParams& p, Shared<Dim>& shared) {
  Cursor cursor;
  const auto fetch = [&](const CUtensorMap& map, const StepPages& step) {
    const auto [slot, parity] = cursor.take();
    ptx::mbarrier_wait(&shared.slot_free[slot], parity ^ 1);
    ptx::mbarrier_arrive_expect_tx(&shared.slot_full[slot], sizeof(shared.slots[slot]));
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) {
#pragma unroll
      for (int panel = 0; panel < Dim / 64; ++panel) {
        ptx::cp_async_bulk_tensor(shared.slots[slot].panels[panel][i * kPageTokens], &map,
                                  64 * panel, -step.shifts[i], step.matrices[i],
                                  &shared.slot_full[slot]);
      }
    }
  };

  StepPages previous{};
  bool started = false;
  for (uint32_t parity = 0;; parity ^= 1) {
    ptx::mbarrier_wait(&shared.tile_full, parity);
    const QueryTile tile = shared.tile;
    ptx::mbarrier_arrive(&shared.tile_free);
    if (tile.rows == 0) break;
    for (int position = newest_step(tile); position >= 0; position -= kStepKeys) {
      const StepPages step = StepPages::find(p, tile, position);
      fetch(p.key_map, step);
      if (started) fetch(p.value_map, previous);
      previous = step;
      started = true;
    }
  }
  if (started) fetch(p.value_map, previous);
}

/// A warpgroup's 64 rows of one tile after another.
template <class T, int Dim>
class Consumer {
 public:
  __device__ Consumer(const Params& p, Shared<Dim>& shared) : p_(p), shared_(shared) {}

  __device__ void run() {
    if (!begin_tile()) return;
    if (group() == 1) pass_turn();
    await_turn();
    const int first_keys = issue_scores();
    pass_turn();
    weigh<0>(first_keys);
    round_weights();

    while (true) {
      while (position_ >= 0) {
        step();
        round_weights();
      }
      const OutputRows rows(p_, tile_, first_row());
      const float sums[2] = {softmax_[0].sum(), softmax_[1].sum()};
      const bool more = begin_tile();
      if (more) {
        step();
        round_weights();
      } else {
        finish_values(issue_values());
      }
      rows.store(p_, out_, sums, shared_.staging, first_row());
      if (!more) return;
#pragma unroll
      for (float& value : out_) value = 0;
    }
  }

 private:
  __device__ static int group() { return threadIdx.x / kGroupThreads; }
  __device__ static int first_row() { return threadIdx.x / 32 * 16; }

  __device__ static void await_turn() { ptx::bar_sync(1 + group(), kConsumerThreads); }
  __device__ static void pass_turn() { ptx::bar_arrive(2 - group(), kConsumerThreads); }

  __device__ static void release(ptx::Mbarrier& barrier) {
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(&barrier);
  }

  /// Takes the next tile's queries into registers, which frees their place for the tile after it.
  __device__ bool begin_tile() {
    ptx::mbarrier_wait(&shared_.tile_full, tile_parity_);
    tile_parity_ ^= 1;
    tile_ = shared_.tile;
    if (tile_.rows == 0) return false;
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      shared_.queries.template load<Quarters::kDownFirst>(queries_[col / 16], first_row(), col);
    }
    __syncwarp();
    release(shared_.tile_free);
    position_ = newest_step(tile_);
    softmax_[0] = softmax_[1] = {};
    return true;
  }

  __device__ void step() {
    await_turn();
    const int keys = issue_scores();
    const int values = issue_values();
    pass_turn();
    weigh<1>(keys);
    finish_values(values);
  }

  __device__ int acquire_slot() {
    const auto [slot, parity] = cursor_.take();
    ptx::mbarrier_wait(&shared_.slot_full[slot], parity);
    return slot;
  }

  /// Starts scores = Q K^T, and returns the keys' slot.
  __device__ int issue_scores() {
    const int slot = acquire_slot();
    const auto keys = ptx::MatrixDescriptor::swizzle128(&shared_.slots[slot]);
    ptx::wgmma_fence();
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      ptx::wgmma<T, kStepKeys>(scores_, queries_[col / 16],
                               keys.advanced(col / 64 * kPanelBytes + col % 64 * 2), col > 0);
    }
    ptx::wgmma_commit();
    return slot;
  }

  /// Starts out = shrink * out + P V, and returns the values' slot.
  __device__ int issue_values() {
    scale_rows(out_, shrink_);
    const int slot = acquire_slot();
    const auto values = ptx::MatrixDescriptor::swizzle128(&shared_.slots[slot], kPanelBytes);
    ptx::pin(out_);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      ptx::wgmma<T, Dim, true>(out_, weights_[key / 16], values.advanced(key * 128));
    }
    ptx::wgmma_commit();
    return slot;
  }

  /// Awaits the scores, after which `Pending` products were started, and takes their softmax.
  template <int Pending>
  __device__ void weigh(int slot) {
    ptx::wgmma_wait<Pending>();
    ptx::pin(scores_);
    release(shared_.slot_free[slot]);
    if (position_ + kStepKeys > tile_.common_keys) hide_future();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shrink_[half] = softmax_[half].update(scores_, half, p_.log2_scale);
    }
    ptx::pin(scores_);
    position_ -= kStepKeys;
  }

  __device__ void hide_future() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int keys = tile_.keys_of(first_row() + 8 * half + threadIdx.x % 32 / 4, p_.group);
#pragma unroll
      for (int col = 0; col < kStepKeys; col += kPageTokens) {
        const int start = position_ + col;
        mask(columns<kPageTokens>(scores_, col), half, page_shift(tile_, start), keys - start);
      }
    }
  }

  __device__ void finish_values(int slot) {
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    release(shared_.slot_free[slot]);
  }

  __device__ void round_weights() {
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      to_operand<T>(weights_[key / 16], scores_, key);
      ptx::pin(weights_[key / 16]);
    }
  }

  static constexpr uint32_t kPanelBytes = kStepKeys * 128;

  const Params& p_;
  Shared<Dim>& shared_;
  Cursor cursor_;
  uint32_t tile_parity_ = 0;
  QueryTile tile_;
  int position_;  ///< Of the first key of the next step.
  uint32_t queries_[Dim / 16][4];
  float scores_[kStepKeys / 2];
  uint32_t weights_[kStepKeys / 16][4];
  float out_[Dim / 2] = {};
  OnlineSoftmax softmax_[2];
  float shrink_[2];  ///< What `out_` must shrink by before `weights_` are added to it.
};

template <class T, int Dim>
__global__ void __launch_bounds__(kConsumerThreads + kGroupThreads, 1)
    prefill_wgmma_kernel(const __grid_constant__ WgmmaParams p) {
  if constexpr (ptx::kHopper) {
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
    ptx::griddep_launch_dependents();
    if (threadIdx.x == 0) {
      for (int slot = 0; slot < kSlots; ++slot) {
        ptx::mbarrier_init(&shared.slot_full[slot], 1);
        ptx::mbarrier_init(&shared.slot_free[slot], kConsumerWarps);
      }
      ptx::mbarrier_init(&shared.tile_full, 1);
      ptx::mbarrier_init(&shared.tile_free, kConsumerWarps + 1);
      ptx::fence_mbarrier_init();
      ptx::prefetch_tensormap(&p.query_map);
      ptx::prefetch_tensormap(&p.key_map);
      ptx::prefetch_tensormap(&p.value_map);
    }
    __syncthreads();
    ptx::griddep_wait();

    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp >= kConsumerWarps) {
      ptx::setmaxnreg_dec<40>();
      if (warp == kConsumerWarps && ptx::elect_one()) schedule_tiles(p, shared);
      if (warp == kConsumerWarps + 1 && ptx::elect_one()) stream_pages(p, shared);
    } else {
      ptx::setmaxnreg_inc<232>();
      Consumer<T, Dim>(p, shared).run();
    }
  }
}

}  // namespace

void prefill_wgmma(const DeviceContext& ctx, const Params& params) {
  const CacheLayout& cache = params.cache;
  const auto page_map = [&](const uint16_t* pages) {
    return swizzled_stack_map(pages, int64_t{cache.pages} * cache.kv_heads, kPageTokens,
                              cache.width);
  };
  const DeviceGuard guard(ctx.index());
  const WgmmaParams extended{
      params,
      swizzled_tensor_map(params.queries, params.query_row(cache.kv_heads, 0), cache.width,
                          cache.width * sizeof(uint16_t), kRows),
      page_map(cache.keys), page_map(cache.values)};
  with_type_and_dim<kMaxDim>(params, [&]<class T, int Dim>() {
    launch(ctx, prefill_wgmma_kernel<T, Dim>,
           {.grid = dim3(params.plan.prefill_blocks),
            .block = dim3(kConsumerThreads + kGroupThreads),
            .shared_bytes = sizeof(Shared<Dim>)},
           extended);
  });
}

}  // namespace qmill::cuda::attention
