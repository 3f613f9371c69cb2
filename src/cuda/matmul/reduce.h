#pragma once

#include "cuda/matmul/planes.h"
#include "cuda/matmul/prepare.h"

namespace qmill::cuda {

/// Whether `launch_reduce` takes these activations.
bool can_reduce(const DeviceContext& ctx, const Input& in);

/// Adds `planes` to the f32 activations in place, and then prepares those as fp16 rows.
void launch_reduce(const DeviceContext& ctx, const Input& in, const Planes& planes,
                   const Rows& rows);

}  // namespace qmill::cuda
