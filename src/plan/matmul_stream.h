// When a product takes the streaming kernel, and how that splits the work.
#pragma once

#include <iosfwd>
#include <optional>

#include "base/divisor.h"
#include "plan/device_info.h"
#include "plan/matmul_shape.h"
#include "qmill/matmul.h"

namespace qmill {

/// For few tokens. A block holds all columns of its tokens, and takes every `blocks`-th slab. It
/// lays those end to end, and gives each warp a run of `warp_tiles` of their tiles.
///
/// Where those columns would take too much room, or too long to read, a pair of blocks takes the
/// place of one, and each holds half of them.
struct StreamPlan {
  static constexpr int kMmaTokens = 8;
  static constexpr int kMaxTokens = 2 * kMmaTokens;  ///< In a block that is `alone`.
  static constexpr int kWarps = 16;
  /// For what a block of a pair receives besides sums: two barriers, and a double for each token.
  static constexpr int kInboxBytes = 16 + 8 * kMaxTokens;
  static constexpr int kSlabOutputBytes = 16;
  static constexpr int kBarrierBytes = 8;
  /// Added to a row of activations, so that the rows of an `ldmatrix` lie in different banks.
  static constexpr int kRowPadding = 8;

  int blocks;        ///< A pair counts as one.
  int pair_bits;     ///< 1 for pairs, and else 0.
  int token_groups;  ///< Each has `blocks` blocks of its own.
  int group_tokens;
  int duo_bits;    ///< Enough to number an mma's tokens two by two.
  int share_bits;  ///< And the warps that share the staging of a tile.
  /// The blocks launched. A product that needs fewer than there are multiprocessors still gets one
  /// for each: a multiprocessor left empty would take two blocks of the next kernel.
  int grid;
  /// Whether a block has more tokens than one mma takes. It then needs more than half of the
  /// registers of a Hopper multiprocessor, and so has that to itself. It has no adapter.
  bool alone;

  int block_slabs;
  int full_blocks;     ///< The others have one slab fewer.
  int warps;           ///< Those that have a run.
  Divisor slab_tiles;  ///< In one block.
  Divisor warp_tiles;
  int slots;  ///< The tiles that each warp has room for.
  int slot_bytes;

  // A kernel's activations wait behind whatever it, or the kernel after it, has asked of memory.
  int early_slots;   ///< Those that are filled before the activations are read.
  int ahead_bytes;   ///< What each warp asks L2 for after that.
  bool starts_late;  ///< Whether to let the kernel before read its own activations first.
  /// The next kernel starts once each warp has multiplied so many tiles. Its first reads then keep
  /// memory busy while this one ends.
  int hold_tiles;

  int table_copies;  ///< Of each format's table, for those that have one.

  /// Where the parts of a block's shared memory start. The slots come first.
  struct Offsets {
    int tables;
    int activations;
    int tile_scales;
    int tile_squares;
    int slab_sums;
    int adapter_sums;
    int inbox;
    int row_scales;
    int slab_outputs;
    int barriers;
  } shared;
  int shared_bytes;  ///< Half a multiprocessor's or all, for the same reason as `grid`.
};

/// None if the product should take another kernel. Throws `InvalidArgument` if it must stream and
/// cannot.
std::optional<StreamPlan> plan_stream(const MatmulShape& shape, MatmulPath path,
                                      const DeviceInfo& device);

/// True only if `plan_stream` takes this product, and the same one with any fewer tokens.
bool always_streams(const MatmulShape& shape, MatmulPath path, const DeviceInfo& device);

/// One launch for a product and its low-rank adapter. It starts with the blocks of `reduction`, the
/// product with the adapter's first matrix.
struct AdaptedStreamPlan {
  StreamPlan reduction;
  StreamPlan product;
};

/// None if the adapter should take launches of its own.
std::optional<AdaptedStreamPlan> plan_adapted_stream(const MatmulShape& shape, const Lora& lora,
                                                     MatmulPath path, const DeviceInfo& device);

/// How many bytes of each slab of `weight` the product before it should bring into L2.
int prefetched_slab_bytes(const Weight& weight);

std::ostream& operator<<(std::ostream& out, const StreamPlan& plan);

}  // namespace qmill
