// A product's arguments, in the form in which its kernels take them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "formats/tiled/shape.h"
#include "qmill/matmul.h"

namespace qmill::cuda {

/// The activations, and the norm to apply to them.
struct Input {
  explicit Input(const MatmulArgs& args);

  const void* x;
  int64_t stride;
  int64_t tokens;
  int cols;
  DType dtype;
  bool aligned;  ///< Whether every run of eight columns is whole and starts on 16 bytes.
  const float* norm_weight;
  bool norm_aligned;
  float norm_eps;
  double inverse_cols;
};

/// The weights, with their rows numbered through in groups: slabs or panels.
struct WeightList {
  /// `first_row` is the place of the first weight's first row in the whole product.
  WeightList(std::span<const Weight> weights, int group_rows, int first_row = 0);

  struct Part {
    const std::byte* slabs;
    const float* row_scales;
    int64_t slab_bytes;
    tiled::Shape shape;
    Format format;
    int rows;
    int first_row;
    int first_group;
  };

  constexpr const Part& part_of(int group) const {
    static_assert(MatmulArgs::kMaxWeights == 3);
    return parts[(group >= parts[1].first_group ? 1 : 0) + (group >= parts[2].first_group ? 1 : 0)];
  }

  std::array<Part, MatmulArgs::kMaxWeights> parts{};
  int groups = 0;
  int steps = 0;  ///< In a slab.
  int tiles = 0;
};

/// Where the sums go, and what happens to them on the way.
struct Output {
  explicit Output(const MatmulArgs& args);

  void* y;
  int64_t stride;
  const float* bias;
  DType dtype;
  Activation gate;
  bool accumulate;
  bool paired;  ///< Whether each row pair's two results can be stored as one aligned vector.
};

}  // namespace qmill::cuda
