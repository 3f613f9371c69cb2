#pragma once

#include "args/glue.h"
#include "qmill/context.h"

namespace qmill {

void select_rows(Context& ctx, const SelectRowsArgs& args);
void silu_gate(Context& ctx, const SiluGateArgs& args);
void advance(Context& ctx, const AdvanceArgs& args);

}  // namespace qmill
