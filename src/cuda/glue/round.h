// The CUDA back end's ops for speculative decoding. The front doors have checked the arguments.
#pragma once

#include "args/round.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

void begin_round(const DeviceContext& ctx, const BeginRoundArgs& args);
void match_ngrams(const DeviceContext& ctx, const MatchNgramsArgs& args);
void pack_drafts(const DeviceContext& ctx, const PackDraftsArgs& args);
void judge_drafts(const DeviceContext& ctx, const JudgeDraftsArgs& args);

}  // namespace qmill::cuda
