#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/tiled/shape.h"

namespace qmill::cuda {

/// A warp's tensor-core A operands for one step: 16 rows by 64 columns of fp16.
using StepFragments = uint32_t[tiled::kStepFragments][4];

/// The register of `fragments` that holds a column pair of the even (0) or odd (1) row.
__device__ inline uint32_t& fragment_register(StepFragments& fragments, int column_pair, int odd) {
  return fragments[column_pair / 2][2 * (column_pair % 2) + odd];
}

/// N words from shared memory, read with the widest loads there are.
template <int N>
struct alignas(N >= 4 ? 16 : 4 * N) Words {
  uint32_t word[N];

  __device__ uint32_t operator[](int i) const { return word[i]; }

  /// Entry `index` of an array of these.
  __device__ static Words load(const std::byte* array, int index) {
    return reinterpret_cast<const Words*>(array)[index];
  }

  /// A lane's words, where each run of four is interleaved with those of the other lanes.
  __device__ static Words load_interleaved(const std::byte* array, int lane) {
    if constexpr (N <= 4) {
      return load(array, lane);
    } else {
      Words words;
#pragma unroll
      for (int run = 0; run < N / 4; ++run) {
        const Words<4> four = Words<4>::load(array, run * tiled::kLanes + lane);
#pragma unroll
        for (int i = 0; i < 4; ++i) words.word[4 * run + i] = four[i];
      }
      return words;
    }
  }
};

}  // namespace qmill::cuda
