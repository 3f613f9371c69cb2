#pragma once

#include <cstdint>

#include "cuda/ptx/bits.cuh"

namespace qmill::cuda {

/// A launch's parameters start in no cache, and a warp stalls at each line of them in turn. Here
/// each warp asks for a different line, so that those waits overlap.
template <class Params>
__device__ inline void prefetch_params(const Params& params, int warp) {
  constexpr int kLineWords = 16;
  constexpr int kLastWord = sizeof(Params) / 4 - 1;
  ptx::keep(reinterpret_cast<const uint32_t*>(&params)[min(warp * kLineWords, kLastWord)]);
}

}  // namespace qmill::cuda
