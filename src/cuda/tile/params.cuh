#pragma once

#include <cstdint>

#include "cuda/ptx/bits.cuh"

namespace qmill::cuda {

/// Prefetches the kernel's parameters. They start in no cache, so a warp would stall at each of
/// their cache lines in turn. Here each warp reads a different line, so that those stalls overlap.
template <class Params>
__device__ inline void prefetch_params(const Params& params, int warp) {
  constexpr int kLineWords = 16;
  constexpr int kLastWord = sizeof(Params) / 4 - 1;
  ptx::keep(reinterpret_cast<const uint32_t*>(&params)[min(warp * kLineWords, kLastWord)]);
}

}  // namespace qmill::cuda
