// What the front doors of `attention` and `self_attention` share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "ops/cache_checks.h"
#include "plan/attention/preparation.h"
#include "qmill/attention.h"

namespace qmill {

/// The shape of a call's scores. `Checks::kAny` stands for lengths that only the device knows.
struct ScoreShape {
  int64_t sequences;
  int64_t heads;
  int64_t queries;
  int64_t keys;
};

void check_mask(std::string_view op, const Checks& checks, const AttentionMask& mask, bool causal,
                const ScoreShape& shape);
void check_scores(std::string_view op, const Checks& checks, const AttentionScores& scores,
                  const ScoreShape& shape);

/// Checks the lengths, starts and pages of a batch in host memory.
void check_batch_contents(std::string_view op, const attn::Problem& problem);

/// A checked call, on its way to a back end.
struct AttentionCall {
  std::string_view op;
  attn::Problem problem;
  attn::Preparation preparation;
  AttentionPath path;

  size_t workspace_bytes(const Context& ctx) const;
  std::string describe(const Context& ctx) const;
  void run(Context& ctx, Workspace workspace) const;
};

}  // namespace qmill
