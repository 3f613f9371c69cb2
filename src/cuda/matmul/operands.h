// A product's arguments, in the form in which its kernels take them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "formats/tiled/shape.h"
#include "qmill/activation.h"
#include "qmill/weight.h"

namespace qmill {
struct ExpertMatmulArgs;
struct MatmulArgs;
}  // namespace qmill

namespace qmill::cuda {

/// The activations, and the norm to apply to them.
struct Input {
  explicit Input(const MatmulArgs& args);
  explicit Input(const ExpertMatmulArgs& args);

  const void* x;
  int64_t stride;
  int64_t tokens;
  int cols;
  DType dtype;
  bool aligned;  ///< Whether each run of 8 values or norm weights is whole and starts on 16 bytes.
  const float* norm_weight;

  float norm_eps;
  double inverse_cols;

  /// Whether the values are fp16 that need no conversion.
  constexpr bool is_plain() const {
    return dtype == DType::kF16 && aligned && norm_weight == nullptr;
  }
};

/// The weights of a product. Their rows are cut into groups, such as slabs or panels, which are
/// numbered consecutively across all weights.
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
    int table;  ///< The offset of its lookup table within one copy of all tables.
  };

  constexpr int part_index(int group) const {
    return (group >= parts[1].first_group ? 1 : 0) + (group >= parts[2].first_group ? 1 : 0);
  }
  constexpr const Part& part_of(int group) const { return parts[part_index(group)]; }

  std::array<Part, 3> parts{};
  int groups = 0;
  int steps = 0;  ///< The steps in one slab.
  int tiles = 0;
  int table_bytes;
};

/// The output tensor and the epilogue: bias, gate and accumulation.
struct Output {
  explicit Output(const MatmulArgs& args);
  explicit Output(const ExpertMatmulArgs& args);

  /// The byte offset of the result of weight row `row` within a token's results.
  constexpr int64_t column_offset(int row) const { return int64_t{row} * row_bytes; }

  std::byte* y;
  int64_t stride;  ///< In bytes.
  int row_bytes;   ///< The output bytes for each weight row. With a gate, that is half an element.
  const float* bias;
  int64_t bias_stride;  ///< 0 if all tokens share one.
  DType dtype;
  Activation gate;
  bool accumulate;
  bool paired;  ///< Whether each row pair's two results can be stored as one aligned vector.
};

/// The expert ids of an expert product. A slot is one use of an expert by one token. `Input` and
/// `Output` describe each token's first slot, and the strides here lead to its others.
struct Routing {
  Routing() = default;
  explicit Routing(const ExpertMatmulArgs& args);

  constexpr bool present() const { return ids != nullptr; }

  /// The expert of a slot, or a negative number if its id is out of range.
  constexpr int expert(int64_t token, int use) const {
    const int id = ids[token * ids_stride + use];
    return id < experts ? id : -1;
  }

  const int32_t* ids = nullptr;
  int64_t ids_stride = 0;
  int experts = 0;
  int used = 0;
  int inputs = 0;
  int64_t expert_bytes = 0;
  int64_t input_stride = 0;  ///< The elements between the inputs of a token.
  int64_t use_stride = 0;    ///< The bytes between the outputs of a token.
};

}  // namespace qmill::cuda
