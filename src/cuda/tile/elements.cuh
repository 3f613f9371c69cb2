// Loads and stores single elements of an f32, f16 or bf16 matrix, for latency-bound kernels.
#pragma once

#include <cstdint>

#include "base/rows.h"
#include "cuda/tile/floats.cuh"

namespace qmill::cuda {

__device__ inline float load_float(const TensorView& view, int64_t row, int64_t col) {
  float value = 0;
  visit_float(view.dtype, [&]<class T>(T) { value = row_of<T>(view, row)[col]; });
  return value;
}

__device__ inline void store_float(const TensorView& view, int64_t row, int64_t col, float value) {
  visit_float(view.dtype, [&]<class T>(T) { row_of<T>(view, row)[col] = T(value); });
}

}  // namespace qmill::cuda
