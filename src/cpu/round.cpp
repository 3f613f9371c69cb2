#include "cpu/round.h"

#include <algorithm>

namespace qmill::cpu {

void begin_round(const BeginRoundArgs& args) {
  for (int row = 0; row < args.rows; ++row) args.apply(row);
}

void match_ngrams(const MatchNgramsArgs& args) {
  for (int row = 0; row < args.rows; ++row) {
    uint32_t best = 0;
    for (int position = 0; position < args.latest(row); ++position)
      best = std::max(best, args.rank(row, position));
    for (int place = 1; place < args.places; ++place) args.draft(row, place, best);
  }
}

void pack_drafts(const PackDraftsArgs& args) {
  for (int token = 0; token < args.rows * args.places; ++token) args.apply(token);
}

void judge_drafts(const JudgeDraftsArgs& args) {
  for (int row = 0; row < args.rows; ++row) args.apply(row);
}

}  // namespace qmill::cpu
