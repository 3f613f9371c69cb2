// The experts in a folder of gpt-oss: one tensor for each layer and product.
#pragma once

#include <cstdint>

#include "models/load/loader.h"

namespace qmill::models {

/// `count` matrices [rows, cols]. The tensor `name` holds them as [count, cols, rows], or else
/// `name`_blocks and `name`_scales hold them in MXFP4.
Loader::ExpertSources transposed_experts(TensorSet& tensors, const Name& name, int64_t count,
                                         int64_t rows, int64_t cols);

}  // namespace qmill::models
