#pragma once

#include <span>

#include "engine/sequences.h"
#include "models/families/families.h"

namespace qmill::engine {

/// Moves a sequence's tokens from `first + count` on down by `count` slots and positions, in every
/// layer. Waits for the device.
void shift_cache(Context& ctx, std::span<const Rope> ropes, std::span<const KvCache> caches,
                 const Sequence& sequence, int first, int count);

}  // namespace qmill::engine
