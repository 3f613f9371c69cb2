#pragma once

#include "args/round.h"
#include "qmill/context.h"

namespace qmill {

void begin_round(Context& ctx, const BeginRoundArgs& args);
void match_ngrams(Context& ctx, const MatchNgramsArgs& args);
void pack_drafts(Context& ctx, const PackDraftsArgs& args);
void judge_drafts(Context& ctx, const JudgeDraftsArgs& args);

}  // namespace qmill
