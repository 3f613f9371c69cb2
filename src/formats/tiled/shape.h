// How a weight lies in GPU memory. One copy serves every kernel.
//
//   weight   | slab | slab | ... | one f32 scale for each row |
//   slab     | tile | tile | ... |                          16 rows
//   tile     | header | step | step | step | step |         256 columns; a slab's last may be short
//   step     | codes | scales |                             64 columns
//
// A slab is what one warp feeds to the tensor cores, and any run of its tiles is one bulk copy.
// Within a step each lane finds its own share of four 16 x 16 fragments. Lanes 4p to 4p + 3 hold
// the row pair p: rows 2p and 2p + 1 stand in for a fragment's rows p and p + 8, so a thread ends
// up with neighbouring outputs. Rows and columns are padded to whole slabs and steps with zeros.
#pragma once

#include <cstdint>

#include "base/integer.h"

namespace qmill::tiled {

inline constexpr int kSlabRows = 16;
inline constexpr int kRowPairs = kSlabRows / 2;
inline constexpr int kStepCols = 64;
inline constexpr int kTileSteps = 4;
inline constexpr int kTileCols = kTileSteps * kStepCols;
inline constexpr int kStepFragments = 4;
inline constexpr int kLanes = 32;

/// The column, within a step, of one half of a lane's register. A lane has eight `column_pair`s,
/// two in each fragment, and a register for each of them in each of its two rows.
constexpr int step_column(int lane, int column_pair, int half) {
  return 8 * column_pair + 2 * (lane % 4) + half;
}

/// The inverse of `step_column`, for a row of the slab.
struct Owner {
  int lane;
  int column_pair;
  int half;
};

constexpr Owner owner_of(int row, int column) {
  return {4 * (row / 2) + column % 8 / 2, column / 8, column % 2};
}

/// Shared memory's banks, side by side.
constexpr int kBankRowBytes = 128;

/// The sizes of a layout's parts, and the offsets that follow from them. All are in bytes.
struct Shape {
  int header_bytes;
  int step_bytes;
  /// Whether a row may end within a tile. It cannot if its blocks have 256 columns.
  bool short_tiles = false;
  /// Of shared memory, for one copy of a table. Every kernel needs a codebook; level pairs only
  /// make the streaming kernel faster.
  int codebook_bytes = 0;
  int level_pair_bytes = 0;
  /// How many of its entries shared memory serves at once, if each lies in other banks.
  int table_readers = 1;

  constexpr int table_bytes() const { return codebook_bytes + level_pair_bytes; }

  /// The first `steps` steps of a tile, with its header.
  constexpr int tile_bytes(int steps = kTileSteps) const {
    return header_bytes + steps * step_bytes;
  }

  constexpr int64_t slab_bytes(int64_t cols) const {
    return ceil_div(cols, kTileCols) * header_bytes + ceil_div(cols, kStepCols) * step_bytes;
  }

  constexpr int64_t row_scales_offset(int64_t rows, int64_t cols) const {
    return ceil_div(rows, kSlabRows) * slab_bytes(cols);
  }

  constexpr int64_t weight_bytes(int64_t rows, int64_t cols) const {
    return row_scales_offset(rows, cols) + round_up(rows, kSlabRows) * int64_t{sizeof(float)};
  }
};

/// The step of `tile` that holds `column`. It takes a copy of the shape, because device code cannot
/// refer to a host constant.
template <class U16>
constexpr U16* step_of(Shape shape, U16* tile, int column) {
  return tile + shape.tile_bytes(column / kStepCols) / 2;
}

/// An encoding's `kShape`, and the exact `value` of any one weight.
template <class Encoding>
struct Layout;

}  // namespace qmill::tiled
