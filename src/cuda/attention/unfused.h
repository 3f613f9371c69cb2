#pragma once

#include "cuda/device_context.h"
#include "plan/attention/conversion.h"
#include "plan/attention/problem.h"

namespace qmill::cuda {

/// `problem.queries` holds the dot products of queries and keys, with a row for each query.
void softmax(const DeviceContext& ctx, const attn::Problem& problem);
void convert(const DeviceContext& ctx, const attn::Conversion& conversion);

}  // namespace qmill::cuda
