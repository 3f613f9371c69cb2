// The layers of integers in GPTQ, AWQ and compressed-tensors checkpoints.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "models/load/quantization.h"
#include "models/load/tensor_set.h"
#include "qmill/grouped.h"

namespace qmill::models {

struct GroupedLayer : GroupedTensors {
  /// The tensors that are not the file's own bytes, because those were misaligned or reordered.
  std::vector<std::shared_ptr<std::vector<std::byte>>> copies{};
};

/// The tensor of a module's codes, or null if the module is not stored as such a layer.
const io::StoredTensor* find_grouped(const TensorSet& tensors, const GroupedScheme& scheme,
                                     const Name& module);

/// The checked tensors of a module [rows, cols]. Its bits and groups are those that their shapes
/// show, because a checkpoint may give single layers their own.
GroupedLayer use_grouped(TensorSet& tensors, const GroupedScheme& scheme, const Name& module,
                         int64_t rows, int64_t cols);

}  // namespace qmill::models
