#include "models/mtp.h"

#include <algorithm>
#include <string>

#include "base/integer.h"
#include "base/require.h"
#include "models/blocks/views.h"
#include "models/families/families.h"
#include "models/load/text_model.h"

namespace qmill::models {
namespace {

/// The places of the layer's states.
constexpr size_t kCache = 0;
constexpr size_t kLastHidden = 1;

constexpr int64_t kStateAlignment = 64;

}  // namespace

bool has_mtp_layer(const io::Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors, [](const io::StoredTensor& tensor) {
    return tensor.name.ends_with(".nextn.eh_proj.weight") ||
           tensor.name.find("mtp.fc.") != tensor.name.npos;
  });
}

/// The layer's settings and names.
struct MtpLayer::Layout {
  Layout(Loader& loader, const DecoderConfig& trunk)
      : config(trunk), layer{layer_prefix(trunk.layers.size()).gguf, "mtp.layers.0."} {
    require(trunk.delta.key_heads > 0, "cannot use the MTP layer of ", loader.checkpoint().name,
            ": qmill implements those of Qwen3.5 and Qwen3-Next, for models of these families");
    loader.rename_all("model.mtp.", "mtp.");
    // A file of its own repeats the trunk's embedding and head.
    loader.skip(module({"embed_tokens.weight", "embed_tokens.weight"}));
    loader.skip(module({"shared_head_head.weight", "lm_head.weight"}));
    loader.skip_if([&](const io::StoredTensor& tensor) {
      return loader.is_gguf()
                 ? !tensor.name.starts_with(layer.gguf)
                 : tensor.name.find(layer.hf) == tensor.name.npos && !is_own_module(tensor.name);
    });
    const LayerConfig own{.experts = trunk.layers.back().experts};
    config.layers.push_back(own);
    if (loader.is_gguf()) split_fused_qkv(loader, config);
    config.layers = {own};
    config.norm_offset = loader.is_gguf() ? 0 : 1;
  }

  static bool is_own_module(const std::string& name) {
    return name.find("mtp.") != name.npos && name.find("mtp.layers.") == name.npos;
  }
  Name module(const Name& name) const { return Name{layer.gguf + "nextn.", "mtp."} + name; }
  Norm norm(Loader& loader, const Name& name) const {
    return {loader, config, module(name), config.hidden};
  }
  Norm final_norm(Loader& loader, const Decoder& trunk) const {
    const Name name{"shared_head_norm", "norm"};
    return loader.find(module(name) + ".weight") ? norm(loader, name) : trunk.final_norm();
  }

  DecoderConfig config;
  Name layer;
};

MtpLayer::MtpLayer(Loader& loader, const Decoder& trunk)
    : MtpLayer(loader, trunk, Layout(loader, trunk.config())) {}

MtpLayer::MtpLayer(Loader& loader, const Decoder& trunk, const Layout& layout)
    : trunk_norm_(trunk.final_norm()),
      embedding_norm_(layout.norm(loader, {"enorm", "pre_fc_norm_embedding"})),
      hidden_norm_(layout.norm(loader, {"hnorm", "pre_fc_norm_hidden"})),
      join_(loader, {.parts = {{layout.module({"eh_proj", "fc"}), layout.config.hidden}},
                     .cols = 2 * layout.config.hidden}),
      attention_(loader, layout.config, layout.config.layers[0],
                 Ropes(loader, layout.config.attention),
                 {layout.layer + Name{"", "self_attn."},
                  layout.layer + Name{"attn_norm", "input_layernorm"}}),
      rest_(trunk, layout.config, layout.final_norm(loader, trunk)) {
  add_feed_forward(rest_, loader, config().layers[0],
                   {layout.layer + Name{"", "mlp."},
                    layout.layer + Name{"post_attention_norm", "post_attention_layernorm"}});
  std::vector<float> taps(2 * config().hidden);
  for (size_t i = 0; i < taps.size(); i += 2) taps[i] = 1;
  delay_ = loader.constant(taps.data(), DType::kF32, {config().hidden, 2});
  loader.finish();
}

std::vector<StateSpec> MtpLayer::states(KvType kv_type) const {
  return {attention_.state(kv_type),
          RecurrentState{round_up(int64_t{config().hidden}, kStateAlignment)}};
}

TensorView MtpLayer::attend(Runner& run, const BlockState& state, const TensorView& ids,
                            const TensorView& hidden) const {
  const int64_t tokens = ids.shape[0], width = config().hidden;
  const TensorView residual = run.scratch().tensor(DType::kF32, {tokens, width});
  const Arena::Scope scope(run.scratch());
  const TensorView joined = run.scratch().tensor(DType::kF32, {tokens, 2 * width});
  rest_.embed(run, ids, residual);
  embedding_norm_(run, residual, joined.slice(1, 0, width));
  hidden_norm_(run, hidden, joined.slice(1, width, width));
  join_(run, joined, residual);
  attention_.enqueue(run, state, residual);
  return residual;
}

void MtpLayer::follow(Runner& run, std::span<const BlockState> states, const TensorView& ids,
                      const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const BlockState& last = states[kLastHidden];
  const int64_t width = config().hidden;
  const TensorView hidden = run.scratch().tensor(DType::kF32, {ids.shape[0], width});
  const TensorView before = run.scratch().tensor(DType::kF32, {ids.shape[0], width});
  trunk_norm_(run, residual, hidden);
  run.causal_conv({.sequences = last.recurrent_batch,
                   .x = batched(last.recurrent_batch, hidden),
                   .weight = delay_,
                   .state = unflatten(last.recurrent.slice(1, 0, width), {1, width}),
                   .out = batched(last.recurrent_batch, before),
                   .drafts = last.drafts});
  attend(run, states[kCache], ids, before);
}

void MtpLayer::recall(Runner& run, std::span<const BlockState> states,
                      const TensorView& hidden) const {
  const BlockState& last = states[kLastHidden];
  run.select_rows(
      {last.recurrent.slice(1, 0, config().hidden), last.recurrent_batch.slots, hidden});
}

void MtpLayer::predict(Runner& run, std::span<const BlockState> states, const TensorView& ids,
                       const TensorView& hidden, const TensorView& logits) const {
  const Arena::Scope scope(run.scratch());
  const TensorView residual = attend(run, states[kCache], ids, hidden);
  const BlockState stateless[1];
  rest_.run_blocks(run, stateless, ids, residual);
  rest_.project(run, residual, logits);
  rest_.final_norm()(run, residual, hidden);
}

}  // namespace qmill::models
