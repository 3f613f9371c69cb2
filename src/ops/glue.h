#pragma once

#include "args/glue.h"
#include "qmill/context.h"

namespace qmill {

void select_rows(Context& ctx, const SelectRowsArgs& args);
void apply_gate(Context& ctx, const GateArgs& args);
void rescale(Context& ctx, const RescaleArgs& args);
void advance(Context& ctx, const AdvanceArgs& args);

}  // namespace qmill
