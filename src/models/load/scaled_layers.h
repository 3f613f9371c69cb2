// The layers of FP8, int8 and NVFP4 checkpoints, from either container.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "models/load/order.h"
#include "models/load/quantization.h"
#include "models/load/tensor_set.h"
#include "qmill/scaled.h"

namespace qmill::models {

struct ScaledLayer : ScaledTensors {
  /// The tensors that are not the file's own bytes.
  std::vector<std::shared_ptr<const void>> copies{};
};

/// The tensors of one matrix, or of a stack of experts' matrices.
class ScaledModule {
 public:
  /// Nothing if the tensor `weight` has no format of qmill/scaled.h under any of its names. This
  /// uses no tensor.
  static std::optional<ScaledModule> find(const TensorSet& tensors,
                                          const Quantization& quantization, const Name& weight);

  const io::StoredTensor& codes() const { return *codes_; }
  /// The checked tensors of a matrix [rows, cols]: the only one, or that of `expert` among `count`.
  ScaledLayer layer(int64_t rows, int64_t cols, std::optional<int64_t> expert = {},
                    int64_t count = 1) const;
  /// Marks the tensors as used. They stand for `parameters` values.
  void use(TensorSet& tensors, int64_t parameters) const;

 private:
  ScaledModule(const io::Checkpoint& checkpoint, const Quantization& quantization)
      : checkpoint_(&checkpoint), quantization_(&quantization) {}

  ScaledLayer unchecked_layer(std::optional<int64_t> expert, int64_t count) const;

  const io::Checkpoint* checkpoint_;
  const Quantization* quantization_;
  std::vector<Name> names_;
  const io::StoredTensor* codes_ = nullptr;
  const io::StoredTensor* group_scales_ = nullptr;
  const io::StoredTensor* scales_ = nullptr;
  bool divides_ = false;  ///< Whether `scales_` holds their reciprocals.
};

/// Rows [first, first + count).
ScaledLayer sliced_rows(const ScaledLayer& layer, int64_t first, int64_t count);
ScaledLayer reordered_rows(const ScaledLayer& layer, const Order& order);

}  // namespace qmill::models
