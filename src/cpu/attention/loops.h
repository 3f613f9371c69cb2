// Attention over one chunk of keys, written once over an instruction set `V`. A vector of scores
// holds two keys by four rows.
//
// This is compiled once for each instruction set, so everything in it is a template on `V`, and it
// includes only what those source files have included before it.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/attention/kernels.h"
#include "cpu/simd/exp.h"
#include "cpu/simd/vectors.h"

namespace qmill::cpu {

template <class V, class T>
class ChunkLoops {
 public:
  static void score(const Chunk& keys, float factor, QueryRows& rows) {
    for (int key = 0; key < keys.keys; key += 2) {
      const T* first = row(keys, key);
      const T* second = row(keys, std::min(key + 1, keys.keys - 1));
      F32x8 parts[2][kRows] = {};
      for (int col = 0; col < keys.width; col += kLanes) {
        const F32x8 pair[2] = {V::load(first + col), V::load(second + col)};
        for (int r = 0; r < kRows; ++r) {
          const F32x8 query = V::load(&rows.queries[r * keys.width + col]);
          for (int k = 0; k < 2; ++k) parts[k][r] = V::fma(pair[k], query, parts[k][r]);
        }
      }
      V::store(&rows.score(key, 0), add_lanes(parts) * factor);
    }
  }

  static void accumulate(const Chunk& values, QueryRows& rows) {
    const F32x8 shrink = weigh(values.keys, rows);
    int col = 0;
    for (; col + 2 * kLanes <= values.width; col += 2 * kLanes) add<2>(values, shrink, col, rows);
    if (col < values.width) add<1>(values, shrink, col, rows);
  }

 private:
  static constexpr int kRows = QueryRows::kRows;
  static_assert(2 * kRows == kLanes);

  static const T* row(const Chunk& chunk, int key) {
    return reinterpret_cast<const T*>(chunk.data + key * chunk.stride_bytes);
  }

  /// Within each half, the sums of the neighbours in `a`, then of those in `b`.
  static F32x8 add_neighbours(F32x8 a, F32x8 b) {
    return __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
           __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  }

  /// Lane 4k + r is the sum of all the lanes of `parts[k][r]`.
  static F32x8 add_lanes(const F32x8 (&parts)[2][kRows]) {
    F32x8 keys[2];
    for (int k = 0; k < 2; ++k) {
      keys[k] = add_neighbours(add_neighbours(parts[k][0], parts[k][1]),
                               add_neighbours(parts[k][2], parts[k][3]));
    }
    return __builtin_shufflevector(keys[0], keys[1], 0, 1, 2, 3, 8, 9, 10, 11) +
           __builtin_shufflevector(keys[0], keys[1], 4, 5, 6, 7, 12, 13, 14, 15);
  }

  static F32x8 swap_halves(F32x8 x) {
    return __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3);
  }
  static F32x8 larger(F32x8 a, F32x8 b) { return a > b ? a : b; }

  /// Turns scores into weights, and returns the factors by which each row's earlier ones shrink.
  static F32x8 weigh(int keys, QueryRows& rows) {
    if (keys % 2 == 1) std::fill_n(&rows.score(keys, 0), kRows, -INFINITY);
    F32x8 previous{};
    for (int lane = 0; lane < kLanes; ++lane) previous[lane] = rows.max[lane % kRows];
    F32x8 max = previous;
    for (int key = 0; key < keys; key += 2) max = larger(V::load(&rows.score(key, 0)), max);
    max = larger(max, swap_halves(max));

    F32x8 sum{};
    for (int key = 0; key < keys; key += 2) {
      const F32x8 weights = exp2_of_negative<V>(V::load(&rows.score(key, 0)) - max);
      V::store(&rows.score(key, 0), weights);
      sum += weights;
    }
    sum += swap_halves(sum);
    const F32x8 shrink = exp2_of_negative<V>(previous - max);
    for (int r = 0; r < kRows; ++r) {
      rows.max[r] = max[r];
      rows.sum[r] = rows.sum[r] * shrink[r] + sum[r];
    }
    return shrink;
  }

  template <int Vectors>
  static void add(const Chunk& values, F32x8 shrink, int col, QueryRows& rows) {
    F32x8 sums[kRows][Vectors] = {};
    for (int key = 0; key < values.keys; ++key) {
      for (int v = 0; v < Vectors; ++v) {
        const F32x8 value = V::load(row(values, key) + col + v * kLanes);
        for (int r = 0; r < kRows; ++r) {
          sums[r][v] = V::fma(V::splat(rows.score(key, r)), value, sums[r][v]);
        }
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < Vectors; ++v) {
        float* out = &rows.out[r * values.width + col + v * kLanes];
        V::store(out, V::fma(V::load(out), V::splat(shrink[r]), sums[r][v]));
      }
    }
  }
};

template <class V, class T>
constexpr ChunkKernels kChunkKernels = {ChunkLoops<V, T>::score, ChunkLoops<V, T>::accumulate};

template <class V>
constexpr AttentionKernels attention_kernels(const char* name) {
  return {name, kChunkKernels<V, float>, kChunkKernels<V, Half>, kChunkKernels<V, BFloat16>};
}

}  // namespace qmill::cpu
