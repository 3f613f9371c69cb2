#pragma once

#include <cstdint>

namespace qmill::cuda {

/// Every lane of a warp calls it and gets the result.
__device__ inline uint64_t warp_max(uint64_t value) {
  const auto own_high = static_cast<uint32_t>(value >> 32);
  const uint32_t high = __reduce_max_sync(~0U, own_high);
  const uint32_t low = __reduce_max_sync(~0U, own_high == high ? static_cast<uint32_t>(value) : 0);
  return uint64_t{high} << 32 | low;
}

}  // namespace qmill::cuda
