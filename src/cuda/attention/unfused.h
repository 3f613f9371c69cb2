#pragma once

#include "cuda/device_context.h"
#include "plan/attention/conversion.h"
#include "plan/attention/problem.h"

namespace qmill::cuda {

/// The rows of `problem.queries` are those of the dot products.
void softmax(const DeviceContext& ctx, const attn::Problem& problem);
void convert(const DeviceContext& ctx, const attn::Conversion& conversion);

}  // namespace qmill::cuda
