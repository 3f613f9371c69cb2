#pragma once

namespace qmill::cuda {

/// The partial results that a split-K product has left for the next kernel to add up.
struct Planes {
  const float* data = nullptr;  ///< [count, tokens, cols], contiguous.
  int count = 0;
  bool accumulate = true;  ///< Whether they add to x, or replace it.
};

}  // namespace qmill::cuda
