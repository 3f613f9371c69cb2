#pragma once

#include <algorithm>

#include "base/divisor.h"

namespace qmill {

/// Assigns the output tiles of a product to a fixed set of workers (stream-k). A worker is a block
/// or a cluster, and a *unit* is the smallest part of a tile along K.
///
/// Workers take whole tiles in turn. The tiles that would leave the last wave part empty may
/// instead be cut along the summed axis into equal runs of units, one run for each worker. The
/// worker that holds a tile's last unit finishes it, with the partial sums of the workers before
/// it.
class TileSchedule {
 public:
  /// Units [begin, end) of one tile.
  struct Piece {
    int row_tile;
    int token_tile;
    int begin;
    int end;
    /// How many workers just before this one have the tile's earlier units.
    int contributors;
  };

  /// A worker always ends with the piece that needs other workers' partial sums. So it never waits
  /// long, and only for workers before it. `Order` says which piece it starts with.
  enum class Order {
    /// It starts with the piece whose sums it passes on. Those pieces differ in length, so the
    /// workers finish their whole tiles at different times, and do not all store at once.
    kStaggered,
    /// It starts with its whole tiles. Workers that share weight rows then read them at the same
    /// time, and so only once from memory.
    kInStep,
  };

  TileSchedule() = default;

  /// The first `split_workers` workers share the last `split_tiles` tiles. There must be at least
  /// one such worker for each split tile, and at most one for each of its `units`.
  constexpr TileSchedule(int row_tiles, int token_tiles, int units, int workers,
                         int split_tiles = 0, int split_workers = 0)
      : row_tiles_(row_tiles),
        token_tiles_(token_tiles),
        split_tiles_(split_tiles),
        units_(units),
        workers_(workers),
        split_workers_(std::max(split_workers, 1)),
        band_tiles_(kBand * row_tiles),
        run_units_(split_tiles * units / split_workers_),
        spare_units_(split_tiles * units % split_workers_.value()) {}

  constexpr int tiles() const { return row_tiles_ * token_tiles_; }
  constexpr int token_tiles() const { return token_tiles_; }
  constexpr int workers() const { return workers_.value(); }
  constexpr int split_tiles() const { return split_tiles_; }
  constexpr int split_workers() const { return split_tiles_ > 0 ? split_workers_.value() : 0; }

  /// If every tile is split among as many workers, each with one piece, their number. Otherwise 0.
  constexpr int even_split() const {
    return split_tiles_ == tiles() && split_workers() % tiles() == 0 ? split_workers() / tiles()
                                                                     : 0;
  }

  /// Only valid for a schedule that splits no tile.
  constexpr void set_token_tiles(int token_tiles) { token_tiles_ = token_tiles; }

  constexpr int pieces(int worker) const {
    if (worker >= split_workers()) return whole_pieces(worker);
    return whole_pieces(worker) + (run_start(worker + 1) - 1) / units_ -
           run_start(worker) / units_ + 1;
  }

  constexpr Piece piece(int worker, int index, Order order = Order::kStaggered) const {
    const int units = units_.value();
    const int whole = whole_pieces(worker);
    const int run_end = run_start(worker + 1);
    const int passed_on = worker < split_workers() && run_end / units_ * units != run_end ? 1 : 0;
    if (order == Order::kInStep && passed_on > 0 && index <= whole)
      index = index == whole ? 0 : index + 1;
    int tile = worker + (index - passed_on) * workers();
    Piece piece{0, 0, 0, units, 0};
    if (index < passed_on || index - passed_on >= whole) {
      tile = (run_end - 1) / units_ - (index < passed_on ? 0 : index - whole);
      const int first = tile * units;
      piece.begin = std::max(run_start(worker) - first, 0);
      piece.end = std::min(run_end - first, units);
      while (run_start(worker - piece.contributors) > first) ++piece.contributors;
      tile += tiles() - split_tiles_;
    }
    const int band = tile / band_tiles_;
    const unsigned in_band = tile - band * band_tiles_.value();
    const unsigned width = std::min(token_tiles_ - band * kBand, int{kBand});
    piece.row_tile = static_cast<int>(in_band / width);
    piece.token_tile = band * kBand + static_cast<int>(in_band % width);
    return piece;
  }

 private:
  /// Tiles that run at the same time lie in a band this many token tiles wide, whose activations
  /// stay in L2 while the weights pass.
  static constexpr int kBand = 8;

  constexpr int whole_pieces(int worker) const {
    return (tiles() - split_tiles_ - worker + workers() - 1) / workers_;
  }

  constexpr int run_start(int worker) const {
    return worker * run_units_ + worker * spare_units_ / split_workers_;
  }

  int row_tiles_ = 0;
  int token_tiles_ = 0;
  int split_tiles_ = 0;
  Divisor units_;
  Divisor workers_;
  Divisor split_workers_;
  Divisor band_tiles_;
  int run_units_ = 0;
  int spare_units_ = 0;
};

}  // namespace qmill
