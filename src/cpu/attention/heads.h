// Moves one head between fp32 and any storage, quantized caches included.
#pragma once

#include <span>

#include "plan/attention/rows.h"

namespace qmill::cpu {

/// Fills the first `rows.dim` channels of `to`.
void load_head(const attn::HeadRows& rows, int outer, int token, int head, std::span<float> to);

/// Stores the first `rows.dim` channels of `from`. `fixed_scale` is that of `KvPages`.
void store_head(std::span<const float> from, const attn::HeadRows& rows, int outer, int token,
                int head, float fixed_scale = 0);

}  // namespace qmill::cpu
