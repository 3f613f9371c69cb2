// Checkpoints name and arrange the same language model in several ways. These functions leave a
// `TensorSet` with that model's tensors alone, under the names that the blocks ask for.
#pragma once

#include <string_view>

#include "models/load/config.h"
#include "models/load/settings.h"
#include "models/load/tensor_set.h"

namespace qmill::models {

/// Skips the tensors that text does not pass through, such as a vision tower's, and lifts the rest
/// out of the modules that wrap them. Every name in a folder starts with `root`.
void keep_text_tensors(TensorSet& tensors, std::string_view root = "");

/// Ignores a GGUF file's settings for the parts that `keep_text_tensors` skips.
void keep_text_settings(Settings& settings);

/// Takes the draft (MTP) layers, which a GGUF file counts as its last, out of the model.
void skip_draft_layers(TensorSet& tensors, Settings& settings, DecoderConfig& config);

/// Splits the Q, K and V that a GGUF file stores as one tensor.
void split_fused_qkv(TensorSet& tensors, const DecoderConfig& config);

}  // namespace qmill::models
