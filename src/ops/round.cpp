#include "ops/round.h"

#include <string_view>

#include "base/require.h"
#include "cpu/round.h"
#include "cuda/glue/round.h"
#include "ops/checks.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

void check(std::string_view op, const Context& ctx, const RoundArgs& args) {
  const Checks checks(op, ctx);
  checks.output("texts", args.texts, {DType::kI32}, {Checks::kAny, Checks::kAny});
  checks.output("lengths", args.lengths, {DType::kI32}, {args.texts.shape[0]});
  require(args.rows >= 1 && args.rows <= Round::kMaxRows && args.places >= 2 &&
              args.places <= Round::kMaxPlaces && args.rows * args.places <= Round::kMaxTokens,
          op, ": a round cannot have ", args.rows, " rows of ", args.places, " places");
}

}  // namespace

void begin_round(Context& ctx, const BeginRoundArgs& args) {
  check("begin_round", ctx, args);
  dispatch(
      ctx, [&](auto&) { cpu::begin_round(args); },
      [&](auto& gpu) { cuda::begin_round(gpu, args); });
}

void match_ngrams(Context& ctx, const MatchNgramsArgs& args) {
  check("match_ngrams", ctx, args);
  dispatch(
      ctx, [&](auto&) { cpu::match_ngrams(args); },
      [&](auto& gpu) { cuda::match_ngrams(gpu, args); });
}

void pack_drafts(Context& ctx, const PackDraftsArgs& args) {
  check("pack_drafts", ctx, args);
  dispatch(
      ctx, [&](auto&) { cpu::pack_drafts(args); },
      [&](auto& gpu) { cuda::pack_drafts(gpu, args); });
}

void judge_drafts(Context& ctx, const JudgeDraftsArgs& args) {
  check("judge_drafts", ctx, args);
  dispatch(
      ctx, [&](auto&) { cpu::judge_drafts(args); },
      [&](auto& gpu) { cuda::judge_drafts(gpu, args); });
}

}  // namespace qmill
