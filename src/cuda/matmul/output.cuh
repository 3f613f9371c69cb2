// The epilogue of both kernels. A thread finishes one pair of rows for some tokens.
#pragma once

#include <type_traits>

#include "cuda/matmul/operands.h"
#include "cuda/ptx/store.cuh"
#include "cuda/tile/activation.cuh"
#include "cuda/tile/floats.cuh"

namespace qmill::cuda {

/// What to store for one value, or for two neighbours, of type T.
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

/// Applies bias and gate to the scaled sums of rows `row` and `row + 1` of `part`, and stores them.
///
/// As in an accumulator, `sums` has two neighbouring tokens of each eight, from `first_token` on.
/// Only the first `tokens` from there exist. Every choice is made outside the loops over them.
template <int N>
__device__ __forceinline__ void store_row_pair(const Output& out, const WeightList::Part& part,
                                               int row, int64_t first_token, int tokens,
                                               float2 (&sums)[N]) {
  int column = part.first_row + row;
  const int rows = part.rows - row;
  if (out.bias != nullptr) {
    const float2 bias{rows > 0 ? out.bias[column] : 0, rows > 1 ? out.bias[column + 1] : 0};
#pragma unroll
    for (float2& sum : sums) sum = {sum.x + bias.x, sum.y + bias.y};
  }
  if (out.gate != Activation::kNone) {
    const Gate gate(out.gate);
#pragma unroll
    for (float2& sum : sums) sum.x = gate(sum.x, sum.y);
    column /= 2;
  }

  visit_float(out.dtype, [&]<class T>(T) {
    // Calls `f(exists, place, sum)` for each token, in the pair's first or second column.
    const auto for_each_token = [&](int second, auto f) {
      const int64_t stride = ptx::opaque(out.stride);
      const int count = ptx::opaque(second < rows ? tokens : 0);
      T* place = static_cast<T*>(out.y) + first_token * stride + column + second;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        f(i / 2 * 8 + i % 2 < count, place, sums[i]);
        place += i % 2 == 0 ? stride : 7 * stride;
      }
    };

    if (out.paired && !out.accumulate) {
      for_each_token(
          0, [](bool exists, T* place, float2 sum) { ptx::st_if(exists, place, stored<T>(sum)); });
      return;
    }
    if constexpr (std::is_same_v<T, float>) {
      // A residual is added to where it lies. Each element gets one addend, so timing cannot
      // matter.
      if (out.paired) {
        for_each_token(
            0, [](bool exists, T* place, float2 sum) { ptx::red_add_if(exists, place, sum); });
        return;
      }
    }
#pragma unroll 1
    for (int second = 0; second < (out.gate == Activation::kNone ? 2 : 1); ++second) {
      if (out.accumulate) {
        for_each_token(second, [](bool exists, const T* place, float2& sum) {
          sum.x += static_cast<float>(exists ? *place : T{});
        });
      }
      for_each_token(second, [](bool exists, T* place, float2& sum) {
        ptx::st_if(exists, place, stored<T>(sum.x));
        sum.x = sum.y;
      });
    }
  });
}

}  // namespace qmill::cuda
