// A matrix-vector block's share of the product, and its shared memory.
#pragma once

#include "cuda/matmul/matvec.h"
#include "cuda/matmul/tile_product.cuh"
#include "cuda/ptx/forget.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda::matvec {

using tiled::kLanes;
using tiled::kSlabRows;
using tiled::kTileCols;
using tiled::kTileSteps;

constexpr int kWarps = MatvecPlan::kWarps;
constexpr int kThreads = kWarps * kLanes;
/// The last warp has the shortest run, so it takes the jobs that one warp does for the block.
constexpr int kLastWarp = kWarps - 1;

using Work = MatvecPlan::Work;

/// Identifies a strip: its weight (`part`), its slab within that weight, and its expert.
struct Strip {
  int part;
  int slab;
  int use;  ///< The index into the block's experts.
};

/// A *piece* is the part of a warp's run of tiles that lies in one strip.
struct Piece {
  constexpr int strip() const { return bits & 0xFF; }
  constexpr int use() const { return bits >> 8 & 0x1F; }
  constexpr int part() const { return bits >> 13 & 3; }
  constexpr int tiles() const { return bits >> 15 & 0x3F; }
  constexpr int first_tile() const { return bits >> 21; }  ///< Within the strip.

  static constexpr Piece of(int index, Strip strip, int first_tile, int tiles) {
    return {static_cast<uint32_t>(index | strip.use << 8 | strip.part << 13 | tiles << 15 |
                                  first_tile << 21)};
  }

  uint32_t bits;
};

/// What the epilogue needs to store 16 results. It is computed before `griddep_wait`.
struct alignas(16) SlabOutput {
  std::byte* y;
  int row;  ///< The first row, counted over the whole product.
  uint8_t rows;
  uint8_t use;
  uint8_t first_piece;  ///< The results are the sum of pieces [`first_piece`, `end_piece`).
  uint8_t end_piece;
};
static_assert(sizeof(SlabOutput) == MatvecPlan::kOutputBytes);

struct Choices {
  int32_t ids[MatvecPlan::kMaxUses];  ///< A negative one names no expert.
  /// The factor for each expert's products: its routing weight in a `kSum` kernel, and otherwise
  /// the RMS norm's factor.
  float factors[MatvecPlan::kMaxUses];
};
static_assert(sizeof(Choices) == MatvecPlan::kChoicesBytes);

struct Block {
  __device__ Block(const MatvecParams& params, std::byte* shared_memory)
      : p(params), plan(p.plan), shared(hidden(shared_memory)) {
    const int index = static_cast<int>(blockIdx.x);
    int group = index / plan.group_blocks;
    rank = index - group * plan.group_blocks.value();
    is_spare = group >= plan.groups;
    if (is_spare) group = plan.groups - 1;
    token = group / plan.token_groups;
    first_use = group - token * plan.token_groups.value();
    outputs = plan.outputs - (rank < plan.full_blocks ? 0 : 1);
  }

  __device__ bool has_experts() const { return plan.work != Work::kWeights; }
  __device__ bool is_slots() const { return plan.work == Work::kSlots; }
  __device__ bool is_sum() const { return plan.work == Work::kSum; }

  __device__ int strips() const { return outputs * plan.summed.value(); }
  __device__ int slab_tiles() const { return plan.slab_tiles.value(); }

  /// The slabs of a group are dealt to its blocks round-robin, so that all blocks get the same mix
  /// of formats.
  __device__ Strip strip(int index) const {
    const int output = index / plan.summed;
    const int place = rank + output * plan.group_blocks.value();
    const int use = place / plan.slabs;
    const int slab = place - use * plan.slabs.value();
    const int part = p.weights.part_index(slab);
    return {part, slab - p.weights.parts[part].first_group,
            use + index - output * plan.summed.value()};
  }

  /// A `kSum` kernel has a row of activations for each expert. Each tile of a row has its own
  /// scale.
  __device__ int input_tiles() const { return plan.summed.value() * slab_tiles(); }
  __device__ half* activations(int tile) const {
    return at<half>(plan.shared.activations) + tile * kTileCols;
  }
  __device__ float* tile_scales() const { return at<float>(plan.shared.tile_scales); }
  __device__ double* tile_squares() const { return at<double>(plan.shared.tile_squares); }

  /// A piece's number is its strip's index plus its warp's index. The partial sums of unused
  /// numbers stay zero.
  __device__ int piece_numbers() const { return strips() + kWarps; }
  __device__ float2* partial_sums(int piece) const {
    return at<float2>(plan.shared.partial_sums) + piece * tiled::kRowPairs;
  }

  __device__ float2* row_scales(int strip) const {
    return at<float2>(plan.shared.row_scales) + strip * tiled::kRowPairs;
  }
  __device__ SlabOutput& output(int index) const {
    return at<SlabOutput>(plan.shared.outputs)[index];
  }
  /// Completes when the previous kernel has ended.
  __device__ ptx::Mbarrier* input_ready() const {
    return at<ptx::Mbarrier>(plan.shared.input_ready);
  }
  __device__ Choices& choices() const { return *at<Choices>(plan.shared.choices); }

  __device__ WeightTables tables() const {
    return {shared + plan.shared.tables, plan.table_copies};
  }

  template <class T>
  __device__ T* at(int offset) const {
    return reinterpret_cast<T*>(shared + offset);
  }

  const MatvecParams& p;
  const MatvecPlan& plan;
  std::byte* shared;
  int rank;  ///< The block's index within its group.
  int token;
  int first_use;
  int outputs;
  /// Whether the block only pads the grid. It then repeats another block's work without storing it,
  /// so that it stays resident as long as the others.
  bool is_spare;

 private:
  /// Passes the address of shared memory through a shuffle. Otherwise ptxas derives it again at
  /// each use, from a special register that is slow to read.
  __device__ static std::byte* hidden(std::byte* shared_memory) {
    return const_cast<std::byte*>(ptx::shared_pointer(uniform(ptx::shared_address(shared_memory))));
  }
};

}  // namespace qmill::cuda::matvec
