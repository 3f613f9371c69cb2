// Each function reads one architecture's settings, and loads its weights.
#pragma once

#include <memory>

#include "models/network.h"

namespace qmill::models {

using Architecture = std::unique_ptr<Network>(Loader& loader, Settings& settings);

Architecture load_llama, load_mistral, load_mixtral;
Architecture load_qwen2, load_qwen3, load_qwen3_moe;
Architecture load_gemma2, load_gemma3, load_recurrent_gemma;

/// The network that most of them share: layers of attention, each followed by a feed-forward.
std::unique_ptr<Network> load_transformer(Loader& loader, DecoderConfig config);

}  // namespace qmill::models
