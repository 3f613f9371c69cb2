// The layers of GPTQ and AWQ checkpoints.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "models/load/tensor_set.h"
#include "qmill/grouped.h"

namespace qmill::models {

/// What a `quantization_config` says of every layer.
struct GroupedScheme {
  Format format;
  int64_t group_size;
  bool act_order = false;  ///< Whether a layer cannot do without its `g_idx`.
};

/// Nothing for a checkpoint without one. Throws `FileError` for a quantization that qmill lacks.
std::optional<GroupedScheme> read_grouped_scheme(const io::Checkpoint& checkpoint);

struct GroupedLayer : GroupedTensors {
  /// The tensors that are not the file's own bytes, because those were misaligned or reordered.
  std::vector<std::shared_ptr<std::vector<std::byte>>> copies{};
};

/// The checked tensors of a module [rows, cols]. Its bits and groups are those that their shapes
/// show, because a checkpoint may give single layers their own.
GroupedLayer use_grouped(TensorSet& tensors, const GroupedScheme& scheme, const Name& module,
                         int64_t rows, int64_t cols);

}  // namespace qmill::models
