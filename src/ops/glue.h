#pragma once

#include "args/glue.h"
#include "qmill/context.h"

namespace qmill {

void select_rows(Context& ctx, const SelectRowsArgs& args);
void apply_gate(Context& ctx, const GateArgs& args);
void sigmoid_gate(Context& ctx, const SigmoidGateArgs& args);
void scale_queries(Context& ctx, const ScaleQueriesArgs& args);
void rescale(Context& ctx, const RescaleArgs& args);
void patch(Context& ctx, const PatchArgs& args);
void record_tokens(Context& ctx, const RecordTokensArgs& args);

}  // namespace qmill
