#pragma once

#include <cstdint>
#include <string>

#include "args/rope.h"
#include "io/checkpoint.h"

namespace qmill::models {

/// What decoder-only transformers have in common.
struct DecoderConfig {
  int layers = 0;
  int hidden = 0;
  int feed_forward = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int vocab = 0;
  int context = 0;
  float norm_eps = 0;
  RopeConfig rope{};
  /// Whether the embedding stands in for an output head that the checkpoint lacks.
  bool tied_head = false;

  int64_t query_width() const { return int64_t{heads} * head_dim; }
  int64_t kv_width() const { return int64_t{kv_heads} * head_dim; }
};

/// GGUF's `general.architecture`, or the `model_type` of a config.json.
std::string architecture_of(const io::Checkpoint& checkpoint);

/// Throws `FileError` for a setting that is missing, out of range or not implemented.
DecoderConfig read_decoder_config(const io::Checkpoint& checkpoint);

}  // namespace qmill::models
