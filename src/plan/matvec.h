// How the matrix-vector kernel splits a product.
#pragma once

#include <iosfwd>
#include <optional>

#include "base/divisor.h"
#include "plan/device_info.h"
#include "plan/matmul_shape.h"
#include "qmill/matmul.h"

namespace qmill {

/// For blocks that each multiply one token. A *strip* is one slab of one weight or expert. A block
/// lays its strips end to end, and gives each warp a *run* of `run_tiles` of their tiles.
struct MatvecPlan {
  static constexpr int kWarps = 16;
  /// Each lane of a warp keeps the address of one tile of its run.
  static constexpr int kMaxRunTiles = 32;
  static constexpr int kMaxStrips = 128;
  static constexpr int kMaxUses = 32;
  static constexpr int kOutputBytes = 16;
  static constexpr int kChoicesBytes = 8 * kMaxUses;

  enum class Work {
    kWeights,  ///< The token times the weights.
    kSlots,    ///< The token times each of its experts.
    kSum,      ///< A vector for each of its experts, and the weighted sum of those products.
  } work;

  /// A *group* of blocks takes one token. If that has several inputs for its experts, or too many
  /// experts, a group takes one slot instead.
  int groups;
  Divisor token_groups;
  Divisor group_blocks;
  /// The blocks launched. A product that needs fewer than there are multiprocessors still gets one
  /// for each: a multiprocessor left empty would take two blocks of the next kernel.
  int grid;

  int uses;         ///< The experts of a group, or 1.
  Divisor inputs;   ///< The vectors that a token has for its experts.
  Divisor summed;   ///< The strips that add up to 16 results: `uses` in a sum, and else 1.
  Divisor slabs;    ///< Of all weights, or of one expert.
  int outputs;      ///< How many times 16 results a block computes.
  int full_blocks;  ///< The later blocks of a group compute 16 fewer.
  Divisor slab_tiles;
  Divisor run_tiles;

  int warps;  ///< Those that have a run.
  int slots;  ///< The tiles that each warp has room for.
  int slot_bytes;
  int table_copies;  ///< Of each format's table, for those that have one.

  // A kernel's activations wait behind whatever it, or the kernel after it, has asked of memory.
  int early_slots;  ///< Those that are filled before the activations are read.
  /// Unless this is 0, the warps take so many turns each while the previous kernel runs. In a turn,
  /// a warp fills an early slot, or prefetches some of the next product's weight.
  int turns;
  int turn_clocks;
  int hold_tiles;  ///< The next kernel starts once each warp has multiplied so many tiles.

  /// Where the parts of a block's shared memory start. The slots come first.
  struct Offsets {
    int tables;
    int activations;
    int partial_sums;
    int row_scales;
    int outputs;
    int choices;
    int tile_squares;
    int input_ready;
    int barriers;
    int tile_scales;
  } shared;
  int shared_bytes;  ///< Half a multiprocessor's or all, for the same reason as `grid`.
};

/// What a product with experts must add to its shape.
struct ExpertUses {
  int used = 1;         ///< By each token.
  int inputs = 1;       ///< The vectors that each token has for them.
  bool summed = false;  ///< Whether the product makes their weighted sum.
};

/// None if the product should take another kernel. Throws `InvalidArgument` if one with experts
/// must stream and cannot. If it takes one with experts, it also does with fewer tokens.
std::optional<MatvecPlan> plan_matvec(const MatmulShape& shape, const ExpertUses& uses,
                                      MatmulPath path, const DeviceInfo& device);

std::ostream& operator<<(std::ostream& out, const MatvecPlan& plan);

}  // namespace qmill
