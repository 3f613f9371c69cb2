// What the threads of a wgmma attention block share: its sizes, parameters and shared memory.
#pragma once

#include "cuda/attention/relay.cuh"
#include "cuda/ptx/multicast.cuh"
#include "cuda/tile/swizzled_tile.cuh"

// Code for other GPUs leaves the kernel's body out, and its constants then look unused.
#pragma nv_diag_suppress declared_but_not_referenced

namespace qmill::attn::hopper {

using cuda::SwizzledTile;

constexpr int kGroupThreads = 128;
constexpr int kPanelRowBytes = 128;

/// The tile sizes and pipeline depths that fit in registers and in 227 KB of shared memory.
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
  static constexpr int kChunkKeys =
      std::min(kStepKeys, kPageTokens);  ///< The keys of one TMA copy.
  static constexpr int kChunks = kStepKeys / kChunkKeys;
  static constexpr int kQueryStages = Dim == 64 ? 3 : Dim == 128 ? 2 : 1;
  static constexpr int kKeyStages = Dim == 64 ? 4 : Dim <= 256 ? 3 : 2;
  static constexpr int kValueStages = Dim == 64 ? 4 : 2;
  /// With heads of 64 the softmax bounds the kernel, so it skips this many of a step's first
  /// columns if they hold no key. That matters in cross-attention to a short text.
  static constexpr int kSkipped = Dim == 64 ? 48 : 0;
};

struct WgmmaParams : TileParams {
  int cluster;  ///< The blocks that share a tile: 1 or 2.
  uint32_t* counter;
  Relay relay;
  bool quick;      ///< Whether steps without a mask may take `run_plain_steps`.
  bool only_caps;  ///< Whether a soft cap is the only adjustment of the scores.
  CUtensorMap query_map, key_map, value_map;

  __device__ unsigned rank() const { return blockIdx.x & (cluster - 1); }
  __device__ unsigned clusters() const { return gridDim.x >> (cluster - 1); }
  __device__ unsigned cluster_index() const { return blockIdx.x >> (cluster - 1); }
  constexpr int block_tokens() const { return tiling.tile_tokens >> (cluster - 1); }
};

/// A tile, or its part in a relay.
struct Piece : QueryTile {
  int first_chunk = 0;
  int end_chunk = kMaxCount;
  bool resumes = false;
  bool passes_on = false;
  QueryTile own{};  ///< This block's tokens of the tile. In a cluster, there may be none.
};

/// The chunks of keys that one turn scores.
///
/// If the sequence ends inside a chunk, the chunk's TMA box is shifted back so that it ends with
/// the last key. Its first columns then hold earlier keys or zeros. The cache slots after the last
/// key are never read, since a NaN there would spoil the product even under a weight of 0.
template <int Dim>
struct Step {
  int starts[Config<Dim>::kChunks];
  bool masked;  ///< Whether any row does not see any of those keys.
  bool cut;     ///< Whether any chunk is not full.
  bool last;    ///< Whether this is the tile's last step.

  /// The key in the first column of a chunk.
  __device__ int origin(int chunk, const QueryTile& tile) const {
    return min(starts[chunk], tile.sequence.keys.tokens - Config<Dim>::kChunkKeys);
  }
};

/// Buffers that a producer fills and the consumers empty, both in turn.
template <int Stages>
struct Ring {
  ptx::Mbarrier full[Stages], free[Stages];

  /// The producer's or a consumer's place in the ring.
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
  /// Waits until the cursor's stage is full, and leaves the cursor there.
  __device__ int peek(const Cursor& cursor) {
    ptx::mbarrier_wait(&full[cursor.stage], cursor.parity);
    return cursor.stage;
  }
  __device__ int await_full(Cursor& cursor) {
    peek(cursor);
    return cursor.take();
  }
  __device__ void release(int stage) {
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(&free[stage]);
  }
  /// For a stage that each block of the cluster fills a part of.
  __device__ void release(int stage, unsigned cluster) {
    ptx::mbarrier_arrive_in_blocks(&free[stage], cluster);
  }
};

template <int Dim>
struct Shared {
  using C = Config<Dim>;

  SwizzledTile<C::kRows, Dim> queries[C::kQueryStages];
  SwizzledTile<C::kStepKeys, Dim> keys[C::kKeyStages];
  SwizzledTile<C::kStepKeys, C::kValueDim> values[C::kValueStages];
  Piece tiles[C::kQueryStages];  ///< A tile without tokens marks the end of the work.
  Step<Dim> steps[C::kKeyStages];
  Ring<C::kQueryStages> query_ring;
  Ring<C::kKeyStages> key_ring;
  Ring<C::kValueStages> value_ring;
  ptx::Mbarrier tile_known[C::kQueryStages];  ///< Lets keys be fetched before queries arrive.
  ptx::Mbarrier keys_requested;  ///< Completes when all of a tile's keys are on their way.
  /// Passes the tile numbers that a cluster's first block draws to its second block.
  Ring<1> draw_ring;
  double drawn_slot;  ///< The number is held as a double, which `st_async` can store.
  int ticket;         ///< In a cluster's first block: the cluster's number in a relay.
  int baton;          ///< The number of the baton that this block passes on.
};

}  // namespace qmill::attn::hopper
