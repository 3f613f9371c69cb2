// The ops that steer a round of speculative decoding.
//
// Each row of a round brings its sequence's latest token and some drafts. These are the row's
// places, counted from 0. The model draws a token after each place, and a draft is accepted if it
// equals the token that was drawn before it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "args/sample.h"
#include "base/rows.h"
#include "qmill/tensor.h"

namespace qmill {

/// What became of the draft that stands where a token was drawn.
enum class Verdict : int32_t {
  kNone,      ///< There is no draft, or the row may go no further.
  kAccepted,  ///< So the row's next draw counts too.
  kRejected,
};

/// What the host knows of a row.
struct RoundRow {
  Sampling sampling{};
  int32_t slot = 0;
  int32_t length = 0;  ///< The tokens before its first place.
  int32_t draw = 0;    ///< The number of the draw after that place.
  /// Not zero if the host has not yet heard of the sequence's last round, which `length` and `draw`
  /// then leave out.
  int32_t behind = 0;
  int32_t stop = 0;           ///< The greatest length that the round may give it.
  int32_t alternatives = -1;  ///< As `LogprobArgs` takes them.
};

struct RoundDraw {
  int32_t token = 0;
  Verdict verdict = Verdict::kNone;
};

/// A round's tables, in the device's memory.
struct Round {
  static constexpr int kMaxRows = 16;
  /// Attention and the delta rule take so many tokens of a sequence in their decoding kernels.
  static constexpr int kMaxPlaces = 16;
  static constexpr int kMaxTokens = 64;

  RoundRow rows[kMaxRows];  ///< Brought up to date.
  int32_t row_starts[kMaxRows + 1];
  int32_t kept[kMaxRows];    ///< The places that enter the sequence,
  int32_t unkept[kMaxRows];  ///< and the others. Until the drafts are judged, that is all of them.

  // For each place and row, which is the order in which drafts are made.
  int32_t place_ids[kMaxPlaces][kMaxRows];
  int32_t place_lengths[kMaxPlaces][kMaxRows];  ///< They count the place itself.
  int32_t place_draws[kMaxPlaces][kMaxRows];
  // The last two tokens of each row's text, as a packed batch.
  int32_t pair_ids[2 * kMaxRows];
  int32_t pair_starts[kMaxRows + 1];

  // For each row and place, packed, which is the order in which they are verified.
  Sampling settings[kMaxTokens];
  int32_t ids[kMaxTokens];
  int32_t draws[kMaxTokens];
  int32_t alternatives[kMaxTokens];
  int32_t drawn[kMaxTokens];
};

/// What all of these ops take.
struct RoundArgs {
  Round* round = nullptr;
  int rows = 0;
  int places = 0;
  /// i32 [slots, context + 1]: each sequence's tokens, and then its latest sample.
  TensorView texts{};
  TensorView lengths{};  ///< i32 [slots]: as each sequence's last round left it.

  constexpr int32_t* text_of(int64_t row) const {
    return row_of<int32_t>(texts, round->rows[row].slot);
  }
};

/// Fills in all tables but those of the drafts and the draws.
struct BeginRoundArgs : RoundArgs {
  const RoundRow* given = nullptr;  ///< [rows], in pinned host memory.

  constexpr void apply(int64_t row) const {
    RoundRow own = given[row];
    if (own.behind != 0) {
      const int32_t length = *row_of<int32_t>(lengths, own.slot);
      own.draw = after(own.draw, length - own.length);
      own.length = length;
    }
    round->rows[row] = own;
    round->unkept[row] = places;
    if (row == 0) round->row_starts[0] = round->pair_starts[0] = 0;
    round->row_starts[row + 1] = static_cast<int32_t>(row + 1) * places;
    round->pair_starts[row + 1] = static_cast<int32_t>(row + 1) * 2;
    round->pair_ids[2 * row] = text_of(row)[own.length - 1];
    round->pair_ids[2 * row + 1] = round->place_ids[0][row] = text_of(row)[own.length];
    for (int place = 0; place < places; ++place) {
      const int64_t token = row * places + place;
      round->place_lengths[place][row] = own.length + place + 1;
      round->place_draws[place][row] = round->draws[token] = after(own.draw, place);
      round->settings[token] = own.sampling;
      round->alternatives[token] = own.alternatives;
    }
  }

 private:
  /// The numbers of draws wrap around.
  static constexpr int32_t after(int32_t draw, int count) {
    return static_cast<int32_t>(int64_t{draw} + count);
  }
};

/// Drafts every place from the row's own text: it finds the longest run of up to `kLongestMatch`
/// earlier tokens that the text ends with, the latest in a tie, and repeats what followed that.
struct MatchNgramsArgs : RoundArgs {
  static constexpr int kLongestMatch = 16;

  /// The positions before this one are the candidates for a run's end.
  constexpr int latest(int64_t row) const { return round->rows[row].length; }

  /// The best candidate has the greatest rank.
  constexpr uint32_t rank(int64_t row, int position) const {
    const int32_t* text = text_of(row);
    const int most = position < kLongestMatch ? position + 1 : kLongestMatch;
    int matched = 0;
    while (matched < most && text[position - matched] == text[latest(row) - matched]) ++matched;
    return static_cast<uint32_t>(matched) << kPositionBits | static_cast<uint32_t>(position);
  }

  /// A continuation that reaches the end of the text goes on from its own start.
  constexpr void draft(int64_t row, int place, uint32_t best) const {
    const int position = static_cast<int>(best & ((1U << kPositionBits) - 1));
    round->place_ids[place][row] =
        text_of(row)[position + 1 + (place - 1) % (latest(row) - position)];
  }

 private:
  static constexpr int kPositionBits = 24;  ///< No context is longer.
};

/// Copies `place_ids` to `ids`.
struct PackDraftsArgs : RoundArgs {
  constexpr void apply(int64_t token) const {
    round->ids[token] = round->place_ids[token % places][token / places];
  }
};

/// Compares `drawn` with the drafts, up to each row's first verdict other than `kAccepted`, and
/// appends those draws to its text. It may be repeated after later places are drawn anew.
struct JudgeDraftsArgs : RoundArgs {
  RoundDraw* results = nullptr;  ///< [rows, places], in pinned host memory.
  /// If not negative, each draft is accepted with this probability, whatever it is.
  float synthetic_rate = -1;

  constexpr void apply(int64_t row) const {
    const RoundRow& own = round->rows[row];
    const int most = std::min(places, own.stop - own.length);
    int kept = 0;
    for (Verdict verdict = Verdict::kAccepted; verdict == Verdict::kAccepted;) {
      const int64_t token = row * places + kept++;
      const int32_t drawn = round->drawn[token];
      verdict = kept >= most || drawn == kNoToken ? Verdict::kNone
                : accepts(token)                  ? Verdict::kAccepted
                                                  : Verdict::kRejected;
      text_of(row)[own.length + kept] = drawn;
      results[token] = {drawn, verdict};
    }
    round->kept[row] = kept;
    round->unkept[row] = places - kept;
    *row_of<int32_t>(lengths, own.slot) = own.length + kept;
  }

 private:
  constexpr bool accepts(int64_t token) const {
    if (synthetic_rate < 0) return round->drawn[token] == round->ids[token + 1];
    return TokenNoise(round->settings[token].seed, round->draws[token])(-1) < synthetic_rate;
  }
};

}  // namespace qmill
