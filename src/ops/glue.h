#pragma once

#include "args/glue.h"
#include "qmill/context.h"

namespace qmill {

void select_rows(Context& ctx, const SelectRowsArgs& args);
void apply_gate(Context& ctx, const GateArgs& args);
void sigmoid_gate(Context& ctx, const SigmoidGateArgs& args);
void scale_queries(Context& ctx, const ScaleQueriesArgs& args);
void clamped_swiglu(Context& ctx, const ClampedSwigluArgs& args);
void add_biased_experts(Context& ctx, const AddBiasedExpertsArgs& args);
void rescale(Context& ctx, const RescaleArgs& args);
void patch(Context& ctx, const PatchArgs& args);
void record_tokens(Context& ctx, const RecordTokensArgs& args);

}  // namespace qmill
