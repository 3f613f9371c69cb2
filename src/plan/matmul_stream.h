// When a product takes the streaming kernel, and how that splits the work.
#pragma once

#include <iosfwd>
#include <optional>

#include "base/divisor.h"
#include "plan/device_info.h"
#include "plan/matmul_shape.h"
#include "qmill/matmul.h"

namespace qmill {

/// The plan of the streaming kernel, for few tokens. A block holds all columns of its tokens'
/// activations, and takes every `blocks`-th slab of the weights. It lays those slabs end to end,
/// and gives each warp a run of `warp_tiles` consecutive tiles.
///
/// If the activations would take too much shared memory or too long to read, a *pair* (a cluster of
/// two blocks) takes the place of one block, and each of the two holds half of the columns.
struct StreamPlan {
  static constexpr int kMmaTokens = 8;
  /// The most tokens of a block that is `alone`.
  static constexpr int kMaxTokens = 2 * kMmaTokens;
  static constexpr int kWarps = 16;
  /// The header of the buffer in which a block of a pair receives the other's sums: two mbarriers,
  /// and a sum of squares for each token.
  static constexpr int kInboxBytes = 16 + 8 * kMaxTokens;
  static constexpr int kSlabOutputBytes = 16;
  static constexpr int kBarrierBytes = 8;
  /// Added to a row of activations, so that the rows of an `ldmatrix` lie in different banks.
  static constexpr int kRowPadding = 8;

  int blocks;        ///< A pair counts as one.
  int pair_bits;     ///< 1 for pairs, and else 0.
  int token_groups;  ///< Each group of tokens has `blocks` blocks of its own.
  int group_tokens;
  /// The bits needed to number the *duos*, or pairs of neighbouring tokens, of one mma.
  int duo_bits;
  /// The log2 of the number of warps that stage one tile of activations together.
  int share_bits;
  /// The blocks launched. A product that needs fewer than there are multiprocessors still gets one
  /// for each: a multiprocessor left empty would take two blocks of the next kernel.
  int grid;
  /// Whether a block has more tokens than one mma takes. It then needs more than half of the
  /// registers of a Hopper multiprocessor, and so runs alone on it. Such a block has no adapter.
  bool alone;

  int block_slabs;
  int full_blocks;     ///< The blocks with `block_slabs` slabs. The others have one fewer.
  int warps;           ///< The number of warps that have a run.
  Divisor slab_tiles;  ///< The tiles of a slab that one block multiplies.
  Divisor warp_tiles;
  int slots;  ///< The tiles that each warp has room for.
  int slot_bytes;

  // The loads of activations queue behind all weights that this kernel or the next has requested.
  // The next four members pace those requests.
  int early_slots;  ///< The ring slots that are filled before the activations are read.
  int ahead_bytes;  ///< The bytes that each warp prefetches into L2 beyond its ring.
  /// Whether to delay the first reads until the previous kernel has requested its activations.
  bool starts_late;
  /// The next kernel starts once each warp has multiplied so many tiles. Its first reads then keep
  /// memory busy while this one ends.
  int hold_tiles;

  int table_copies;  ///< The copies of each lookup table in shared memory.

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
  /// Half of a multiprocessor's shared memory or all of it, so that blocks spread evenly (see
  /// `grid`).
  int shared_bytes;
};

/// Returns no plan if the product should take another kernel. Throws `InvalidArgument` if `path`
/// forces the streaming kernel and the product does not fit it.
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

/// Returns no plan if the adapter should take launches of its own.
std::optional<AdaptedStreamPlan> plan_adapted_stream(const MatmulShape& shape, const Lora& lora,
                                                     MatmulPath path, const DeviceInfo& device);

/// How many bytes of each slab of `weight` the product before it should bring into L2.
int prefetched_slab_bytes(const Weight& weight);

std::ostream& operator<<(std::ostream& out, const StreamPlan& plan);

}  // namespace qmill
