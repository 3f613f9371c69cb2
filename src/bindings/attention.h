// What the bindings of the attention ops share.
#pragma once

#include "bindings/records.h"
#include "qmill/attention.h"

namespace qmill::bindings {

struct AttentionRules {
  AttentionMask mask{};
  AttentionScores scores{};
  AttentionPath path = AttentionPath::kAuto;
};

template <>
void list_fields(Fields& field, AttentionRules& rules);
template <>
void list_fields(Fields& field, KvCache& cache);

/// The field `rules`, for the arguments of an op that has all of their members.
template <class Args>
void list_rules(Fields& field, Args& args) {
  AttentionRules rules;
  field("rules", rules);
  args.mask = rules.mask;
  args.scores = rules.scores;
  args.path = rules.path;
}

}  // namespace qmill::bindings
