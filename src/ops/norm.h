#pragma once

#include "args/norm.h"
#include "qmill/context.h"

namespace qmill {

void add_normed_sum(Context& ctx, const AddNormedSumArgs& args);

}  // namespace qmill
