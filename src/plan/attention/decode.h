// How the decode kernel divides a batch among its blocks.
//
// A row is one head of one query token. A unit is the rows that one block can hold over the same
// keys: all of a sequence's queries, for some query heads of one KV head. If a KV head's query
// heads do not all fit, they are cut into parts, with a unit for each. A long unit is cut along its
// keys into splits (split-KV), and each split leaves its partial result in a slot of the workspace.
// In one round, each warp of a block takes one tile of keys and values.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/divisor.h"
#include "base/integer.h"
#include "plan/attention/tiles.h"
#include "plan/device_info.h"

namespace qmill::attn {

/// The most queries of one sequence that the decode kernel takes.
inline constexpr int kMaxDecodeTokens = 16;

/// The tile sizes of a decode kernel. The narrow kernel takes one query of each sequence, and the
/// wide kernel several.
struct DecodeShape {
  int dim;                 ///< The padded head size.
  bool wide;               ///< Whether a sequence may have several queries.
  bool quantized = false;  ///< Whether the KV cache is quantized. Only the kernel sets this.
  bool turing = false;     ///< As in `DeviceInfo`.
  /// Whether a block has half the warps, so that twice as many fit on a multiprocessor. Short
  /// sequences are bound by latency, and a large batch of them then takes half as many waves.
  bool small = false;

  constexpr bool may_be_small() const { return !wide && !large() && !turing; }
  constexpr int multiprocessor_blocks() const { return small ? 4 : 2; }

  // With these warps and tile sizes, a block has 64 KB of 16-bit keys and values in flight. A small
  // block, or one on Turing, has half of that.
  constexpr int warps() const { return (dim <= 128 ? 8 : 4) / (turing || small ? 2 : 1); }
  /// A tile of codes has half the bytes, so the narrow kernel takes twice the keys in a step. The
  /// softmax's fixed work for each step would otherwise keep it from memory speed.
  constexpr int tile_keys() const {
    return dim <= 64 || (quantized && !wide && !large() && !turing) ? 32 : 16;
  }

  /// With heads of 512, eight rows fill a warp's registers and one 16-bit tile its shared memory.
  constexpr bool large() const { return dim > 256; }
  /// Whether warps can form teams, whose members multiply different rows with the same keys. A team
  /// has up to half of a block's warps.
  constexpr bool has_teams() const { return wide && !large(); }

  constexpr int warp_rows() const { return has_teams() ? 16 : 8; }
  constexpr int rows() const { return has_teams() ? warp_rows() * warps() / 2 : warp_rows(); }
  constexpr int tokens() const { return wide ? std::min(rows(), int{kMaxDecodeTokens}) : 1; }

  /// A block's result for one row: its unnormalized output and its softmax state.
  constexpr size_t partial_bytes() const { return (dim + 4) * sizeof(float); }
};

/// What a block does at a time: a unit, or one of its splits.
struct DecodePiece {
  int sequence_index = -1;  ///< Negative for no work.
  int kv_head = 0;
  int part = 0;
  int split = 0;
  int splits = 1;
  /// With several splits, split s leaves its results in slot `first_slot + s`.
  int first_slot = 0;

  constexpr bool exists() const { return sequence_index >= 0; }
};

/// A sequence as the decode kernel sees it.
template <DecodeShape Shape>
struct DecodeSequence : Sequence {
  int tokens;                          ///< The query tokens that get output, padding included.
  KeyChunks<Shape.tile_keys()> tiles;  ///< The tiles of keys, without those of a shared prefix.

  constexpr DecodeSequence(const Problem& problem, int number)
      : Sequence(problem.batch.sequence(number)),
        tokens(problem.batch.ragged ? queries.tokens : problem.batch.queries.limit),
        tiles(problem.visibility, position(0), keys.tokens - 1,
              queries.tokens > 0 ? keys.tokens : 0,
              Shape.wide ? 0 : problem.batch.prefixes.shared_keys(number, keys.tokens)) {}
};

/// `DecodeSplit` scans a batch with one sequence in each lane of a warp. This stands in for the
/// warp on the host.
struct OneLane {
  static constexpr int kCount = 1;

  static constexpr int index() { return 0; }
  static constexpr int sum(int value) { return value; }
  static constexpr int sum_before(int /*value*/) { return 0; }
};

/// The grid depends on shapes alone, so that a CUDA graph can replay it. Each block works out its
/// own splits from the lengths on the device.
///
/// Block u takes unit u if that stays whole. A long sequence's units are instead split in
/// proportion to its share of all long sequences' keys. Their splits fill the slots, which go to
/// the blocks from the last slot down, since a batch's padding is at its end. A block thus has at
/// most two pieces, and finds them by itself.
struct DecodeSplit {
  int max_tokens = 0;  ///< Sequences with more are left to the tile kernel. 0 without decoding.
  int units = 0;
  /// At least one for each multiprocessor. Under dependent launch, one that had none would take two
  /// blocks of the next kernel, and so double its time.
  int blocks = 0;
  int head_slots = 0;    ///< The workspace slots for the splits of one KV head.
  int whole_rounds = 0;  ///< A unit of up to this many rounds is never split.
  int max_weight = 0;    ///< Caps `Load::weight`, so that its sums and products fit in 32 bits.
  Divisor kv_heads{1};
  Divisor max_parts{1};
  /// Entry i is for a sequence of i + 1 query tokens: the query heads in a part, and the parts of a
  /// KV head.
  uint8_t part_heads[kMaxDecodeTokens] = {};
  int parts[kMaxDecodeTokens] = {};

  struct Pieces {
    DecodePiece whole;
    DecodePiece split;
  };

  static DecodeSplit of(const Problem& problem, DecodeShape shape, int max_tokens,
                        const DeviceInfo& device);

  /// The most splits of a launch. It is the number of resident blocks, so that all run at once.
  static constexpr int max_slots(DecodeShape shape, const DeviceInfo& device) {
    return shape.multiprocessor_blocks() * device.multiprocessors;
  }

  constexpr int slots() const { return head_slots * kv_heads.value(); }

  /// The parts of a KV head for a sequence of `tokens` queries, or 0 if this kernel skips that
  /// sequence.
  constexpr int parts_for(DecodeShape shape, int tokens) const {
    return tokens > 0 && tokens <= max_tokens ? parts[shape.wide ? tokens - 1 : 0] : 0;
  }

  /// The work of `block`. All lanes of `Lanes` make this call, and get the same result. `whole` may
  /// name a part that its sequence does not have, and the block then skips it.
  template <DecodeShape Shape, class Lanes = OneLane>
  constexpr Pieces pieces(const Problem& problem, int block) const {
    DecodePiece whole;
    if (const int head = block / max_parts; block < units)
      whole = {head / kv_heads, head % kv_heads, block % max_parts};
    const int slot = slots() - 1 - block;
    if (problem.batch.sequences == 1) return alone<Shape>(problem, whole, slot);
    if (!may_split<Shape, Lanes>(problem.batch, whole, slot)) return {whole, {}};
    return among_others<Shape, Lanes>(problem, whole, slot);
  }

 private:
  struct Load {
    int parts;
    int weight;  ///< The rounds of a unit, or 0 if it is too short to split.
  };

  /// How the long units' shares of the slots become whole numbers.
  struct Rounding {
    unsigned offset = 0;  ///< Added to a share before it is rounded down, in units of 1 / total.
    /// Whether there are slots for all long units. Those that stay whole then take one too, and so
    /// share no block with a split.
    bool all_fit = false;
  };

  /// The case of one sequence, which needs no scan and so has less latency than `among_others`.
  template <DecodeShape Shape>
  constexpr Pieces alone(const Problem& problem, const DecodePiece& whole, int slot) const {
    const Load only = load<Shape>(problem, 0);
    const int count = only.weight > 0 ? splits(only, only.parts * only.weight, 0) : 1;
    if (count == 1) return {whole, {}};
    if (slot < 0 || slot / kv_heads >= count * only.parts) return {};
    return {{}, piece_in(slot, 0, slot / kv_heads, count)};
  }

  /// False if the lengths alone show that the block has no split to take and keeps its whole unit.
  /// A block without a slot reads only the length of its own sequence.
  template <DecodeShape Shape, class Lanes>
  constexpr bool may_split(const Batch& batch, const DecodePiece& whole, int slot) const {
    const int whole_keys = whole_rounds * Shape.warps() * Shape.tile_keys();
    const int last = slot < 0 ? whole.sequence_index : batch.sequences - 1;
    bool any_long = false;
    for (int first = slot < 0 ? std::max(last, 0) : 0; first <= last; first += Lanes::kCount)
      any_long |= batch.keys.span(std::min(first + Lanes::index(), last)).tokens > whole_keys;
    return Lanes::sum(any_long) > 0;
  }

  template <DecodeShape Shape, class Lanes>
  constexpr Pieces among_others(const Problem& problem, const DecodePiece& whole, int slot) const {
    const Batch& batch = problem.batch;
    const int own = whole.sequence_index;
    Pieces found{whole, {}};
    // Scanning backwards ends with the first 32 sequences' loads in `mine`. The next scan starts
    // with those, and most batches have no others.
    Load mine{};
    int total = 0;
    for (int first = (batch.sequences - 1) & -Lanes::kCount; first >= 0; first -= Lanes::kCount) {
      mine = load<Shape>(problem, first + Lanes::index());
      total += mine.parts * mine.weight;
    }
    total = Lanes::sum(total);
    if (total == 0) return found;
    const Rounding rounding = best_rounding<Shape, Lanes>(problem, mine, total);

    // A KV head's slots are ordered by sequence, then part, then split. `ahead` counts the slots
    // that remain before this block's.
    int ahead = slot < 0 ? -1 : slot / kv_heads;
    for (int first = 0;;) {
      const int index = first + Lanes::index();
      const int count = splits(mine, total, rounding.offset);
      const bool takes_slots = count > 1 || (rounding.all_fit && mine.weight > 0);
      const int taken = takes_slots ? count * mine.parts : 0;
      if (Lanes::sum(index == own ? taken : 0) > 0) found.whole = {};
      const int passed = Lanes::sum(taken);
      if (ahead >= 0 && ahead < passed) {
        const int offset = ahead - Lanes::sum_before(taken);
        const auto of_owner = [&](int value) {
          return Lanes::sum(offset >= 0 && offset < taken ? value : 0);
        };
        found.split = piece_in(slot, of_owner(index), of_owner(offset), of_owner(count));
      }
      ahead -= passed;
      first = ahead >= 0 ? first + Lanes::kCount
                         : std::max(first + Lanes::kCount, own & -Lanes::kCount);
      if (first >= batch.sequences || (ahead < 0 && first > own)) return found;
      mine = load<Shape>(problem, first + Lanes::index());
    }
  }

  /// Rounding down would leave a unit whose share is 1.9 slots with one, and twice the others'
  /// time. So shares are rounded to nearest, or else up from three quarters, if the slots suffice
  /// for that. `first_loads` are those of the first sequences, one in each lane.
  template <DecodeShape Shape, class Lanes>
  constexpr Rounding best_rounding(const Problem& problem, const Load& first_loads,
                                   unsigned total) const {
    const int sequences = problem.batch.sequences;
    if (sequences > head_slots) return {};
    for (unsigned offset = total / 2;; offset = offset > total / 4 ? total / 4 : 0) {
      int needed = 0;
      for (int first = 0; first < sequences; first += Lanes::kCount) {
        const Load unit = first == 0 ? first_loads : load<Shape>(problem, first + Lanes::index());
        needed += unit.weight > 0 ? splits(unit, total, offset) * unit.parts : 0;
      }
      if (Lanes::sum(needed) <= head_slots) return {offset, true};
      if (offset == 0) return {};
    }
  }

  template <DecodeShape Shape>
  constexpr Load load(const Problem& problem, int index) const {
    const int last = problem.batch.sequences - 1;
    const DecodeSequence<Shape> sequence(problem, std::min(index, last));
    const int rounds = ceil_div<unsigned>(sequence.tiles.count(), Shape.warps());
    const int count = parts_for(Shape, index <= last ? sequence.tokens : 0);
    return {count, count > 0 && rounds > whole_rounds ? std::min(rounds, max_weight) : 0};
  }

  /// The number of splits of a unit, which is its share of the slots. Splits of a few rounds are
  /// bound by latency, so slots that would not shorten the longest split stay unused. Longer splits
  /// are bound by memory, and use the whole share.
  constexpr int splits(const Load& unit, unsigned total, unsigned offset) const {
    constexpr unsigned kFewRounds = 4;
    const unsigned rounds = unit.weight;
    const unsigned share = (rounds * head_slots + offset) / total;
    if (share < 2) return 1;
    if (rounds >= kFewRounds * share) return static_cast<int>(share);
    return static_cast<int>(share >= rounds ? rounds : ceil_div(rounds, ceil_div(rounds, share)));
  }

  /// The split in `slot`, which is number `offset` among the slots that one KV head of `sequence`
  /// takes. Each of that sequence's units has `count` splits.
  constexpr DecodePiece piece_in(int slot, int sequence, unsigned offset, unsigned count) const {
    const unsigned part = offset < count ? 0 : offset / count;  // Most units have one part.
    const auto split = static_cast<int>(offset - part * count);
    const int kv_head = slot % kv_heads;
    const auto splits = static_cast<int>(count);
    return {.sequence_index = sequence,
            .kv_head = kv_head,
            .part = static_cast<int>(part),
            .split = split,
            .splits = splits,
            .first_slot = (slot / kv_heads - split) * kv_heads.value() + kv_head * splits};
  }
};

}  // namespace qmill::attn
