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
struct StreamPlan {
  static constexpr int kMaxTokens = 8;  ///< The width of an mma.
  static constexpr int kMaxWarps = 16;
  /// Added to a row of activations, so that the rows of an `ldmatrix` lie in different banks.
  static constexpr int kRowPadding = 8;

  int blocks;
  int token_groups;  ///< Each has `blocks` blocks of its own.
  int group_tokens;
  int token_bits;  ///< Enough to number those.
  /// The blocks launched. A product that needs fewer than there are multiprocessors still gets one
  /// for each: a multiprocessor left empty would take two blocks of the next kernel.
  int grid;

  int block_slabs;
  int full_blocks;  ///< The others have one slab fewer.
  int warps;
  Divisor slab_tiles;
  Divisor warp_tiles;
  int slots;  ///< The tiles that each warp has room for.
  int slot_bytes;

  /// Where the parts of a block's shared memory start. The slots come first.
  struct Offsets {
    int codebooks;
    int activations;
    int tile_scales;
    int tile_squares;
    int slab_sums;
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

/// How many bytes of each slab of `weight` the product before it should bring into L2.
int prefetched_slab_bytes(const Weight& weight);

std::ostream& operator<<(std::ostream& out, const StreamPlan& plan);

}  // namespace qmill
