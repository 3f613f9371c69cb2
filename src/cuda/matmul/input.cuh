// Converts activations of any float type to fp16 without overflow. A group of values is multiplied
// by the power of two that puts its largest magnitude near the top of fp16's range, and their dot
// products are later multiplied by the inverse. The division of an RMS norm is deferred in the same
// way.
#pragma once

#include <type_traits>

#include "cuda/matmul/operands.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/tile/floats.cuh"
#include "cuda/tile/half2.cuh"
#include "cuda/tile/packed.cuh"
#include "cuda/tile/peak.cuh"
#include "cuda/tile/prefetch.cuh"

namespace qmill::cuda {

/// Eight neighbouring columns of one row.
struct Run {
  static constexpr int kCols = kOctet;

  Octet value;

  Run() = default;

  template <class T>
  __device__ explicit Run(const Packed<T>& stored) {
#pragma unroll
    for (int i = 0; i < kCols; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        value[i] = stored[i];
      } else {
        const float2 two = widen_pair<T>(stored.words[i / 2]);
        value[i] = i % 2 == 0 ? two.x : two.y;
      }
    }
  }

  __device__ void multiply(const Run& other) {
#pragma unroll
    for (int i = 0; i < kCols; ++i) value[i] *= other.value[i];
  }

  /// The result must be multiplied by `peak.scale()` to get the original values.
  __device__ uint4 to_fp16(Peak peak) const {
    const auto pair = [&](int i) {
      return as_word(__floats2half2_rn(value[2 * i] * peak.gain(), value[2 * i + 1] * peak.gain()));
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

/// The run of `row` that starts at `column`. Columns from `cols` on read as zero.
template <bool Aligned, class T>
__device__ inline Packed<T> load_run(const T* row, int column, int cols) {
  if (Aligned)
    return column < cols ? *reinterpret_cast<const Packed<T>*>(row + column) : Packed<T>{};
  return Packed<T>::of([&](int i) { return column + i < cols ? row[column + i] : T{}; });
}

__device__ inline void prefetch_norm_weights(const Input& in) {
  if (in.norm_weight != nullptr) prefetch_floats(in.norm_weight, in.cols);
}

__device__ inline float norm_factor(const Input& in, double squares) {
  const double variance = fma(squares, in.inverse_cols, double{in.norm_eps});
  return variance == 0 ? 0 : static_cast<float>(rsqrt(variance));
}

/// The sum of squares over a warp. The square of a float can overflow or underflow, so the values
/// are scaled by their largest magnitude and the result is a double. The scaled sums are rounded to
/// integers, which keeps at least 17 bits and lets one `redux` instruction add them.
__device__ inline double warp_sum_of_squares(const Run& run) {
  constexpr float kUnit = 128;
  Peak peak;
  peak.add(run.value);
  peak.reduce_over_warp();
  float squares = 0;
#pragma unroll
  for (int i = 0; i < Run::kCols; ++i) {
    const float scaled = run.value[i] * peak.gain();
    squares = fmaf(scaled, scaled, squares);
  }
  const double units = ptx::redux_add(__float2uint_rn(squares / kUnit));
  return units * kUnit * peak.scale() * peak.scale();
}

/// A lane's eight fp16 values of a tile of 256 columns, with the tile's scale and sum of squares.
struct ConvertedTile {
  uint4 values;
  float scale;
  double squares;  ///< 0 if there is no norm.
};

__device__ inline ConvertedTile convert_tile(Run values, bool norm, const Packed<float>& weights) {
  double squares = 0;
  if (norm) {
    squares = warp_sum_of_squares(values);
    values.multiply(Run(weights));
  }
  Peak peak;
  peak.add(values.value);
  peak.reduce_over_warp();
  return {values.to_fp16(peak), peak.scale(), squares};
}

}  // namespace qmill::cuda
