#pragma once

#include "args/logits.h"
#include "qmill/context.h"

namespace qmill {

void edit_logits(Context& ctx, const EditLogitsArgs& args);
void mask_logits(Context& ctx, const MaskLogitsArgs& args);
void log_probabilities(Context& ctx, const LogprobArgs& args);

}  // namespace qmill
