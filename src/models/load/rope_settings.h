// How each container states a model's RoPE.
#pragma once

#include "models/load/config.h"
#include "models/load/settings.h"
#include "qmill/rope.h"

namespace qmill::models {

/// Pairs that span the whole head, of which only the first `share` turn.
RopeConfig proportional_rope(int head_dim, double base, double share);

/// `base` stands in for one that the file does not state.
RopeConfig read_gguf_rope(Settings& settings, const DecoderConfig& config,
                          const GgufDefaults& defaults);

/// The RoPE of a config.json's layers, or of those without a window if it has two.
RopeConfig read_hf_rope(Settings& settings, const DecoderConfig& config,
                        const HfDefaults& defaults);

/// The RoPE of the layers with a window, in a config.json that has two.
RopeConfig read_hf_window_rope(Settings& settings, const DecoderConfig& config, double base);

/// The object with the settings of a folder's one RoPE, under either of its names.
inline Settings hf_rope_object(const Settings& settings) {
  return settings.within(settings.within("rope_scaling").unread() ? "rope_scaling"
                                                                  : "rope_parameters");
}

}  // namespace qmill::models
