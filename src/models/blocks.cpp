#include "models/blocks.h"

#include <algorithm>

#include "base/require.h"

namespace qmill::models {

Rope load_rope(Loader& loader, RopeConfig config, RopePairing pairing) {
  const int pairs = config.width / 2;
  if (const TensorName factors{"rope_freqs.weight", {}}; loader.find(factors)) {
    config.pair_factors = loader.host_vector(factors, pairs);
  }
  std::vector<RopeFrequency> frequencies;
  try {
    frequencies = rope_frequencies(config);
  } catch (const InvalidArgument& error) {
    fail<FileError>(loader.checkpoint().name, ": ", error.what());
  }
  return {loader.constant(frequencies.data(), DType::kI32, {pairs, 2}), pairing};
}

Attention::Attention(Loader& loader, const DecoderConfig& config, int layer, const Rope& rope)
    : config_(config), layer_(layer), rope_(rope) {
  const auto matrix = [&](const char* gguf, const char* hf, int64_t rows, int64_t cols) {
    return loader.matrix(layer_tensor(layer, gguf, hf), rows, cols);
  };
  norm_ = loader.vector(layer_tensor(layer, "attn_norm", "input_layernorm"), config.hidden);
  query_key_value_ = {matrix("attn_q", "self_attn.q_proj", config.query_width(), config.hidden),
                      matrix("attn_k", "self_attn.k_proj", config.kv_width(), config.hidden),
                      matrix("attn_v", "self_attn.v_proj", config.kv_width(), config.hidden)};
  output_ = matrix("attn_output", "self_attn.o_proj", config.hidden, config.query_width());
  // Old versions of transformers saved this, and later ones derive it from the settings.
  loader.skip({{}, concat("model.layers.", layer, ".self_attn.rotary_emb.inv_freq")});
}

void Attention::operator()(Runner& run, const Pass& pass, const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const auto activations = [&](int64_t width) {
    return run.scratch().tensor(run.attention_type(), {residual.shape[0], width});
  };
  const TensorView qkv = activations(config_.query_width() + 2 * config_.kv_width());
  const TensorView attended = activations(config_.query_width());
  run.matmul({.x = residual,
              .weights = query_key_value_,
              .y = qkv,
              .norm_weight = norm_,
              .norm_eps = config_.norm_eps});
  run.self_attention({.qkv = qkv,
                      .out = attended,
                      .heads = config_.heads,
                      .head_dim = config_.head_dim,
                      .cache = pass.caches[layer_],
                      .batch = pass.batch,
                      .rope = rope_});
  run.matmul({.x = attended, .weights = {&output_, 1}, .y = residual, .accumulate = true});
}

FeedForward::FeedForward(Loader& loader, const DecoderConfig& config, int layer) : config_(config) {
  const auto name = [&](const char* gguf, const char* hf) { return layer_tensor(layer, gguf, hf); };
  norm_ = loader.vector(name("ffn_norm", "post_attention_layernorm"), config.hidden);
  gate_up_ = loader.gated(name("ffn_gate", "mlp.gate_proj"), name("ffn_up", "mlp.up_proj"),
                          config.feed_forward, config.hidden);
  down_ = loader.matrix(name("ffn_down", "mlp.down_proj"), config.hidden, config.feed_forward);
}

void FeedForward::operator()(Runner& run, const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const int64_t tokens = residual.shape[0];
  const int64_t width = config_.feed_forward;
  const TensorView gated = run.scratch().tensor(run.gated_type(), {tokens, width});
  const bool fused = gate_up_.size() == 1;
  const TensorView product = fused ? gated : run.scratch().tensor(DType::kF32, {tokens, 2 * width});
  run.matmul({.x = residual,
              .weights = gate_up_,
              .y = product,
              .norm_weight = norm_,
              .norm_eps = config_.norm_eps,
              .gate = fused ? Activation::kSilu : Activation::kNone});
  if (!fused) run.silu_gate({product.slice(1, 0, width), product.slice(1, width, width), gated});
  run.matmul({.x = gated, .weights = {&down_, 1}, .y = residual, .accumulate = true});
}

Vocabulary::Vocabulary(Loader& loader, const DecoderConfig& config) : config_(config) {
  const TensorName embedding{"token_embd.weight", "model.embed_tokens.weight"};
  const TensorName head{"output.weight", "lm_head.weight"};
  if (const io::StoredTensor* a = loader.find(embedding), *b = loader.find(head);
      config.tied_head && a && b && a->type == b->type && std::ranges::equal(a->data, b->data)) {
    loader.skip(head);  // Some writers store a tied matrix under both names.
  }
  const bool tied = config.tied_head && !loader.find(head);
  using enum Loader::Role;
  embedding_ = loader.matrix(embedding, config.vocab, config.hidden, tied ? kHead : kOther);
  norm_ = loader.vector({"output_norm.weight", "model.norm.weight"}, config.hidden);
  head_ = tied ? embedding_ : loader.matrix(head, config.vocab, config.hidden, kHead);
}

void Vocabulary::embed(Runner& run, const TensorView& ids, const TensorView& residual) const {
  run.gather_rows(embedding_, ids, residual);
}

void Vocabulary::project(Runner& run, const TensorView& rows, const TensorView& logits) const {
  run.matmul({.x = rows,
              .weights = {&head_, 1},
              .y = logits,
              .norm_weight = norm_,
              .norm_eps = config_.norm_eps});
}

}  // namespace qmill::models
