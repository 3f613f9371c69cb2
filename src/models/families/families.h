// A family is two functions: one interprets a checkpoint's settings, and one composes the blocks.
#pragma once

#include <string>

#include "models/decoder.h"

namespace qmill::models {

using ReadFamily = DecoderConfig(Loader& loader, Settings& settings);
using BuildFamily = Decoder(Loader& loader, const DecoderConfig& config);

ReadFamily read_llama, read_mistral, read_mixtral, read_mistral_3, read_ministral_3;
ReadFamily read_qwen2, read_qwen3, read_qwen3_moe;
ReadFamily read_qwen3_next, read_qwen3_5, read_qwen3_5_moe;
ReadFamily read_gemma2, read_gemma3, read_gemma4, read_gemma4_unified, read_recurrent_gemma;
ReadFamily read_granite, read_granite_4, read_gpt_oss;

BuildFamily build_llama, build_qwen3_next, build_gemma, build_gemma4, build_recurrent_gemma,
    build_granite, build_gpt_oss;

/// Adds a layer's feed-forward, which is dense or a mixture of experts.
void add_feed_forward(Decoder& decoder, Loader& loader, const LayerConfig& layer,
                      const BlockNames& names);

/// GGUF's `general.architecture`, or the `model_type` of a config.json.
std::string architecture_of(const io::Checkpoint& checkpoint);

/// Interprets the settings of the loader's checkpoint, and skips the tensors that text never meets.
DecoderConfig read_decoder_config(Loader& loader);

/// Does that and loads the weights. Throws `FileError` unless it uses every tensor.
Decoder load_decoder(Loader& loader);

}  // namespace qmill::models
