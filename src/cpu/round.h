// The CPU back end's ops for speculative decoding. The front doors have checked the arguments.
#pragma once

#include "args/round.h"

namespace qmill::cpu {

void begin_round(const BeginRoundArgs& args);
void match_ngrams(const MatchNgramsArgs& args);
void pack_drafts(const PackDraftsArgs& args);
void judge_drafts(const JudgeDraftsArgs& args);

}  // namespace qmill::cpu
