#pragma once

#include <algorithm>

namespace qmill {

/// Deals the output tiles of a product to a fixed set of workers (stream-k).
///
/// Workers first take whole tiles in turn. The tiles that would leave the last wave part empty are
/// instead cut along the summed axis into equal runs of units, one run for each worker. The worker
/// that holds a tile's last unit finishes it, with the partial sums of the workers before it.
struct TileSchedule {
  int row_tiles;
  int token_tiles;
  int units;  ///< In each tile.
  int workers;
  int whole_tiles;
  /// The workers that share the other tiles: at least one for each, and at most one for each unit.
  int split_workers;

  /// Units [begin, end) of one tile.
  struct Piece {
    int row_tile;
    int token_tile;
    int begin;
    int end;
    /// For a piece that finishes its tile, how many workers just before this one have the rest.
    int contributors;
  };

  constexpr int pieces(int worker) const {
    if (worker >= split_workers) return whole_pieces(worker);
    const int tiles = (run_start(worker + 1) - 1) / units - run_start(worker) / units + 1;
    return whole_pieces(worker) + tiles;
  }

  /// A run is taken from its end, so a worker passes on its partial sums before it waits for any,
  /// and it only ever waits for workers that started earlier.
  constexpr Piece piece(int worker, int index) const {
    const int whole = whole_pieces(worker);
    if (index < whole) return make_piece(worker + index * workers, 0, units, 0);
    const int tile = (run_start(worker + 1) - 1) / units - (index - whole);
    const int first = tile * units;
    int contributors = 0;
    while (run_start(worker - contributors) > first) ++contributors;
    return make_piece(whole_tiles + tile, std::max(run_start(worker) - first, 0),
                      std::min(run_start(worker + 1) - first, units), contributors);
  }

  constexpr int tiles() const { return row_tiles * token_tiles; }

 private:
  /// Tiles that run at the same time lie in a band this many token tiles wide, whose activations
  /// stay in L2 while the weights pass.
  static constexpr int kBand = 8;

  constexpr int whole_pieces(int worker) const {
    return (whole_tiles - worker + workers - 1) / workers;
  }

  constexpr int run_start(int worker) const {
    const int total = (tiles() - whole_tiles) * units;
    return worker * (total / split_workers) + worker * (total % split_workers) / split_workers;
  }

  constexpr Piece make_piece(int tile, int begin, int end, int contributors) const {
    const int band_start = tile / (kBand * row_tiles) * kBand;
    const int width = std::min(token_tiles - band_start, int{kBand});
    const int in_band = tile - band_start * row_tiles;
    return {in_band / width, band_start + in_band % width, begin, end, contributors};
  }
};

}  // namespace qmill
