// How the matrix-vector kernel splits a product.
#pragma once

#include <iosfwd>
#include <optional>

#include "base/divisor.h"
#include "plan/device_info.h"
#include "plan/matmul_shape.h"
#include "qmill/matmul.h"

namespace qmill {

/// The plan of a kernel whose blocks each multiply one token. A *strip* is one slab of one weight
/// or expert. A block lays its strips end to end, and gives each warp a *run* of `run_tiles`
/// consecutive tiles.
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
    kSum,      ///< Each expert times its own input, and the weighted sum of those products.
  } work;

  /// The number of *groups* of blocks. A group takes one token. If a token has a separate input for
  /// each expert, or too many experts, a group takes one use of one expert instead.
  int groups;
  Divisor token_groups;
  Divisor group_blocks;
  /// The blocks launched. A product that needs fewer than there are multiprocessors still gets one
  /// for each: a multiprocessor left empty would take two blocks of the next kernel.
  int grid;

  int uses;        ///< The number of experts of a group. It is 1 without experts.
  Divisor inputs;  ///< The number of input vectors of a token.
  /// The strips that add up to one slab of results: `uses` for `kSum`, and otherwise 1.
  Divisor summed;
  Divisor slabs;  ///< The slabs of all weights together, or of one expert.
  int outputs;    ///< The slabs of 16 results that a block computes.
  /// The blocks of a group that compute `outputs` slabs. The others compute one fewer.
  int full_blocks;
  Divisor slab_tiles;
  Divisor run_tiles;

  int warps;  ///< The number of warps that have a run.
  int slots;  ///< The tiles that each warp's ring buffer holds.
  int slot_bytes;
  int table_copies;  ///< The copies of each lookup table in shared memory.

  // The loads of activations queue behind all weights that this kernel or the next has requested.
  // The next four members pace those requests.
  int early_slots;  ///< The ring slots that are filled before the activations are read.
  /// The turns that each warp takes while the previous kernel runs, or 0 for none. In a turn, a
  /// warp fills an early slot or prefetches a chunk of the next product's weight. Turns are
  /// `turn_clocks` apart.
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
  /// Half of a multiprocessor's shared memory or all of it, so that blocks spread evenly (see
  /// `grid`).
  int shared_bytes;
};

/// What the plan of a product with experts depends on, besides its `MatmulShape`.
struct ExpertUses {
  int used = 1;         ///< The experts that each token uses.
  int inputs = 1;       ///< The input vectors that each token has for its experts.
  bool summed = false;  ///< Whether the product computes the experts' weighted sum.
};

/// Returns no plan if the product should take another kernel. Throws `InvalidArgument` if a product
/// with experts must stream and cannot. If a product with experts gets a plan, it also gets one
/// with fewer tokens.
std::optional<MatvecPlan> plan_matvec(const MatmulShape& shape, const ExpertUses& uses,
                                      MatmulPath path, const DeviceInfo& device);

std::ostream& operator<<(std::ostream& out, const MatvecPlan& plan);

}  // namespace qmill
