// A block's pieces of a tiled product, and the epilogue for one warp's sums of a piece. A piece is
// an output tile, or a range of K of one (see `TileSchedule`).
#pragma once

#include <type_traits>

#include "cuda/matmul/output.cuh"
#include "cuda/matmul/tiles.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/tile/ticket.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {

/// A piece of the schedule, as one block sees it.
struct Piece {
  int begin;  ///< `begin` and `end` count tiles of the weights along K.
  int end;
  int16_t contributors;
  /// The block's index in the schedule, which selects its buffer for partial sums.
  int16_t block;
  int part;
  int first_row;  ///< Within the part.
  TokenTile tokens;
};

/// Returns the index of this cluster among the schedule's workers. One of its threads calls this,
/// once.
__device__ inline int claim_worker(const TileParams& p, const TilePlan& plan) {
  if (p.ticket_counter == nullptr) return blockIdx.x >> (plan.cluster - 1);
  return draw_ticket(p.ticket_counter, plan.schedule.workers());
}

/// This block's pieces. The blocks of a cluster, of one or two, take neighbouring panels.
class Pieces {
 public:
  /// With experts, the list of tiles must be complete.
  __device__ Pieces(const TileParams& p, const TilePlan& plan, int worker,
                    TileSchedule::Order order = TileSchedule::Order::kStaggered)
      : p_(p), plan_(plan), schedule_(plan.schedule), order_(order), worker_(worker) {
    if (p.groups.tiles != nullptr) schedule_.set_token_tiles(*p.groups.tile_count);
  }

  __device__ int size() const { return schedule_.pieces(worker_); }

  __device__ Piece operator[](int index) const {
    const TileSchedule::Piece planned = schedule_.piece(worker_, index, order_);
    const int rank = blockIdx.x & (plan_.cluster - 1);
    const int panel = planned.row_tile * plan_.cluster + rank;
    const int part = p_.weights.part_index(panel);
    const int first_token = planned.token_tile * plan_.used_tokens;
    Piece piece{planned.begin,
                planned.end,
                static_cast<int16_t>(planned.contributors),
                static_cast<int16_t>(worker_ * plan_.cluster + rank),
                part,
                (panel - p_.weights.parts[part].first_group) * TilePlan::kPanelRows,
                {first_token, min(p_.tokens - first_token, plan_.used_tokens), 0}};
    if (p_.groups.tiles != nullptr) piece.tokens = p_.groups.tiles[planned.token_tile];
    return piece;
  }

 private:
  const TileParams& p_;
  const TilePlan& plan_;
  TileSchedule schedule_;
  TileSchedule::Order order_;
  int worker_;
};

/// Stands in for `StagedResults` if each thread stores its results straight to global memory.
struct DirectResults {
  static constexpr bool present() { return false; }
};

/// One slab's sums for a tile of tokens, laid out as mma accumulators. A lane has two neighbouring
/// tokens of each eight, for two rows, and the even row's sums come first.
template <int TileTokens>
class TileSums {
 public:
  static constexpr int kCount = TileTokens / 2;

  /// Starts loading the row scales. No kernel writes them, so this may precede `griddep_wait`.
  __device__ TileSums(const TileParams& p, const TilePlan& plan, const Piece& piece, int warp,
                      bool scaled_rows = true)
      : p_(p), plan_(plan), piece_(piece), warp_(warp), lane_(threadIdx.x % tiled::kLanes) {
    if (!scaled_rows) {
      row_scales_ = {1, 1};
    } else if (first_row() < part().rows) {
      const float* const scales = part().row_scales + piece.tokens.expert * p.expert_bytes / 4;
      row_scales_ = *reinterpret_cast<const float2*>(scales + first_row());
    }
  }

  /// Prefetches the tokens' scales and output offsets, which earlier kernels write.
  __device__ void prefetch_token_data() const {
    const int token = piece_.tokens.first + min(warp_ * tiled::kLanes + lane_, TileTokens - 1);
    if (p_.token_scales != nullptr) ptx::prefetch_l1(p_.token_scales + token);
    if (p_.groups.tiles != nullptr) ptx::prefetch_l1(p_.groups.output_offsets + token);
  }

  /// Publishes the partial sums for another block. If the piece is the last of its tile, this
  /// instead adds the other blocks' sums and stores the results. With `plane_bytes`, every piece
  /// stores its own.
  template <class Staged = DirectResults>
  __device__ __forceinline__ void finish(const Staged& staged = {}) {
    const bool hands_over = !kMayLeaveSums || p_.plane_bytes == 0;
    if (hands_over && uniform(piece_.end) < p_.weights.tiles) {
      publish();
    } else {
      if (const int others = uniform(piece_.contributors); hands_over && others > 0)
        collect(others);
      staged.present() ? store<128>(staged) : store<64>(DirectResults{});
    }
    __syncwarp();
  }

  float values[kCount] = {};

 private:
  static constexpr bool kMayLeaveSums = TileTokens <= TileParams::kMostPlaneTokens;

  __device__ const WeightList::Part& part() const { return p_.weights.parts[piece_.part]; }

  /// The first of this lane's two rows, counted within its weight.
  __device__ int first_row() const {
    return piece_.first_row + warp_ * tiled::kSlabRows + 2 * (lane_ / 4);
  }

  /// The slot in which the same warp of the worker `distance` before this one leaves its sums.
  __device__ int slot(int distance) const {
    return (piece_.block - distance * plan_.cluster) * TilePlan::kPanelSlabs + warp_;
  }

  __device__ float4* partial_sums(int distance) const {
    return reinterpret_cast<float4*>(p_.partial_sums) +
           slot(distance) * tiled::kLanes * (kCount / 4) + lane_;
  }

  __device__ __forceinline__ void publish() const {
    float4* const partial = partial_sums(0);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      __stcg(partial + i / 4 * tiled::kLanes,
             float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
    }
    __syncwarp();
    if (lane_ == 0) ptx::st_release(&p_.flags[slot(0)], 1);
  }

  __device__ __forceinline__ void collect(int contributors) {
    for (int distance = lane_ + 1; distance <= contributors; distance += tiled::kLanes) {
      uint32_t* const flag = &p_.flags[slot(distance)];
      while (ptx::ld_acquire(flag) == 0) {
      }
      *flag = 0;
    }
    __syncwarp();
    // Each round is a trip to L2, so it takes as many blocks' sums as the registers hold.
    constexpr int kRound = kCount <= 32 ? 3 : 1;
#pragma unroll 1
    for (int first = 1; first <= contributors; first += kRound) {
#pragma unroll
      for (int other = 0; other < kRound; ++other) {
        const float4* const partial = partial_sums(first + other);
        const bool exists = other == 0 || first + other <= contributors;
#pragma unroll
        for (int i = 0; i < kCount; i += 4) {
          const float4 four = exists ? __ldcg(partial + i / 4 * tiled::kLanes) : float4{};
          values[i] += four.x;
          values[i + 1] += four.y;
          values[i + 2] += four.z;
          values[i + 3] += four.w;
        }
      }
    }
  }

  /// Looping over chunks of tokens keeps the code small. Registers cannot be indexed at run time,
  /// so after each chunk the remaining values are shifted down.
  template <int MostTokens, class Staged>
  __device__ __forceinline__ void store(const Staged& staged) {
    constexpr bool kDirect = std::is_same_v<Staged, DirectResults>;
    constexpr int kChunkTokens = TileTokens < MostTokens ? TileTokens : MostTokens;
    constexpr int kResults = kChunkTokens / 4;
    const int row = part().first_row + first_row();
    const int rows = part().rows - first_row();
    const int64_t plane = kMayLeaveSums ? piece_.contributors * p_.plane_bytes : 0;
    std::byte* const column = p_.out.y + plane + p_.out.column_offset(row);
    const int count = uniform(piece_.tokens.count);
#pragma unroll 1
    for (int chunk = 0; chunk < TileTokens && chunk < count; chunk += kChunkTokens) {
      const int in_tile = chunk + 2 * (lane_ % 4);
      const int first = piece_.tokens.first + in_tile;
      PairResult results[kResults];
      if constexpr (kDirect) find_places(results, column, first);
#pragma unroll
      for (int i = 0; i < kResults; i += 2) {
        float2 scales{1, 1};
        if (p_.token_scales != nullptr)
          scales = reinterpret_cast<const float2*>(p_.token_scales + first)[2 * i];
        results[i].sums = scaled(values[2 * i], values[2 * i + 2], scales.x);
        results[i + 1].sums = scaled(values[2 * i + 1], values[2 * i + 3], scales.y);
      }
      apply_bias_and_gate(p_.out, row, rows, first, count - in_tile, results);
      if constexpr (kDirect) {
        store_row_pair(p_.out, rows, count - in_tile, results);
      } else {
        staged.put(chunk, results);
      }
#pragma unroll
      for (int i = 2 * kResults; i < kCount; ++i) values[i - 2 * kResults] = values[i];
    }
  }

  __device__ float2 scaled(float even, float odd, float token_scale) const {
    return {even * token_scale * row_scales_.x, odd * token_scale * row_scales_.y};
  }

  template <int N>
  __device__ __forceinline__ void find_places(PairResult (&results)[N], std::byte* column,
                                              int first_token) const {
    if (p_.groups.tiles != nullptr) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        results[i].place = column + p_.groups.output_offsets[first_token + token_of_result(i)];
    } else {
      std::byte* place = column + first_token * p_.out.stride;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        results[i].place = place;
        place += i % 2 == 0 ? p_.out.stride : 7 * p_.out.stride;
      }
    }
  }

  const TileParams& p_;
  const TilePlan& plan_;
  const Piece& piece_;
  int warp_;
  int lane_;
  float2 row_scales_{};
};

}  // namespace qmill::cuda
