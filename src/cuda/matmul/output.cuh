// The epilogue of every matmul kernel. A thread finishes one pair of rows for some tokens.
#pragma once

#include <type_traits>

#include "cuda/matmul/operands.h"
#include "cuda/ptx/store.cuh"
#include "cuda/tile/activation.cuh"
#include "cuda/tile/floats.cuh"

namespace qmill::cuda {

/// The bits to store for one value, or for two neighbouring values, as type T.
template <class T>
__device__ inline auto stored(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(value);
  } else {
    const T rounded = static_cast<T>(value);
    return *reinterpret_cast<const uint16_t*>(&rounded);
  }
}

template <class T>
__device__ inline auto stored(float2 pair) {
  if constexpr (std::is_same_v<T, float>) {
    return pair;
  } else {
    return narrow_pair<T>(pair);
  }
}

/// One token's scaled sums for a pair of rows, and the place of the first in y.
struct PairResult {
  float2 sums;
  std::byte* place;
};

/// The token of a thread's i-th result, relative to its first. As in an mma accumulator, a thread
/// has two neighbouring tokens of each eight.
constexpr int token_of_result(int i) { return i / 2 * 8 + i % 2; }

/// In this function and the next, the pair of rows starts at `row` of the product. Its weight has
/// `rows` rows from there on, and `tokens` tokens exist from `first_token` on. All branches lie
/// outside the loops over the results.
template <int N>
__device__ __forceinline__ void apply_bias_and_gate(const Output& out, int row, int rows,
                                                    int first_token, int tokens,
                                                    PairResult (&results)[N]) {
  if (rows <= 0) tokens = 0;
  if (out.bias != nullptr) {
    const float* bias = out.bias + first_token * out.bias_stride + row;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool exists = token_of_result(i) < tokens;
      results[i].sums.x += exists ? bias[0] : 0;
      results[i].sums.y += exists && rows > 1 ? bias[1] : 0;
      bias += i % 2 == 0 ? out.bias_stride : 7 * out.bias_stride;
    }
  }
  if (out.gate != Activation::kNone) {
    const Gate gate(out.gate);
#pragma unroll
    for (PairResult& r : results) r.sums.x = gate(r.sums.x, r.sums.y);
  }
}

template <int N>
__device__ __forceinline__ void store_row_pair(const Output& out, int rows, int tokens,
                                               PairResult (&results)[N]) {
  if (rows <= 0) tokens = 0;
  if (out.gate != Activation::kNone) rows = 1;
  const auto for_each = [&](auto f) {
#pragma unroll
    for (int i = 0; i < N; ++i) f(token_of_result(i) < tokens, results[i]);
  };
  visit_float(out.dtype, [&]<class T>(T) {
    if (out.paired && !out.accumulate) {
      return for_each(
          [](bool exists, PairResult& r) { ptx::st_if(exists, r.place, stored<T>(r.sums)); });
    }
    if (std::is_same_v<T, float> && out.paired) {
      // The residual is updated in place with an atomic add. Each element gets one addend, so the
      // result is deterministic.
      return for_each([](bool exists, PairResult& r) {
        ptx::red_add_if(exists, reinterpret_cast<float*>(r.place), r.sums);
      });
    }
#pragma unroll 1
    for (int i = 0; i < min(rows, 2); ++i) {
      const auto place = [&](const PairResult& r) { return reinterpret_cast<T*>(r.place) + i; };
      if (out.accumulate) {
        for_each([&](bool exists, PairResult& r) {
          r.sums.x += static_cast<float>(exists ? *place(r) : T{});
        });
      }
      for_each([&](bool exists, PairResult& r) {
        ptx::st_if(exists, place(r), stored<T>(r.sums.x));
        r.sums.x = r.sums.y;
      });
    }
  });
}

}  // namespace qmill::cuda
