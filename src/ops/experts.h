#pragma once

#include "qmill/experts.h"

namespace qmill {

/// As `route`, where the last expert is shared. It takes no part in the choice or in the sum of the
/// weights, and it is every token's last entry, with the sigmoid of its logit as its weight.
void route_with_shared(Context& ctx, const RouteArgs& args);

}  // namespace qmill
