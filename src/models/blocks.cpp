#include "models/blocks.h"

#include <algorithm>

#include "base/require.h"

namespace qmill::models {
namespace {

Norm load_output_norm(Loader& loader, const DecoderConfig& config, const BlockNames& names) {
  return names.output_norm ? Norm(loader, config, *names.output_norm, config.hidden) : Norm();
}

int64_t reordered_head(const AttentionConfig& config) {
  return config.pairing == RopePairing::kAdjacent ? config.head_dim : 0;
}

}  // namespace

Rope load_rope(Loader& loader, RopeConfig config, RopePairing pairing) {
  const int pairs = config.width / 2;
  if (const Name factors{"rope_freqs.weight", {}}; loader.find(factors)) {
    config.pair_factors = loader.floats(factors, {pairs});
  }
  std::vector<RopeFrequency> frequencies;
  float amplitude = 1;
  try {
    frequencies = rope_frequencies(config);
    amplitude = rope_amplitude(config);
  } catch (const InvalidArgument& error) {
    fail<FileError>(loader.checkpoint().name, ": ", error.what());
  }
  return {loader.constant(frequencies.data(), DType::kI32, {pairs, 2}), pairing, amplitude};
}

Attention::Attention(Loader& loader, const DecoderConfig& config, const BlockNames& names,
                     int window, const Rope& rope)
    : config_(config.attention),
      window_(window),
      rope_(rope),
      query_key_value_(loader,
                       {.parts = {{names.prefix + Name{"attn_q", "q_proj"}, config_.query_width(),
                                   reordered_head(config_)},
                                  {names.prefix + Name{"attn_k", "k_proj"}, config_.kv_width(),
                                   reordered_head(config_)},
                                  {names.prefix + Name{"attn_v", "v_proj"}, config_.kv_width()}},
                        .cols = config.hidden,
                        .bias = config_.input_bias,
                        .norm = {loader, config, names.input_norm, config.hidden}}),
      output_(loader, {.parts = {{names.prefix + Name{"attn_output", "o_proj"}, config.hidden}},
                       .cols = config_.query_width(),
                       .bias = config_.output_bias}),
      output_norm_(load_output_norm(loader, config, names)) {
  if (config_.head_norms) {
    query_norm_ = {loader, config, names.prefix + Name{"attn_q_norm", "q_norm"}, config_.head_dim};
    key_norm_ = {loader, config, names.prefix + Name{"attn_k_norm", "k_norm"}, config_.head_dim};
  }
  // Old versions of transformers saved this, and later ones derive it from the settings.
  loader.skip({{}, names.prefix.hf + "rotary_emb.inv_freq"});
}

Rope Attention::rope(KvType type) const {
  Rope rope = rope_;
  // Keys have a few large channels, beside which four bits leave little of the others.
  rope.hadamard = type == KvType::kNvfp4;
  return rope;
}

void Attention::operator()(Runner& run, const SequenceBatch& batch, const KvCache& cache,
                           const TensorView& residual, const Projection* next) const {
  const Arena::Scope scope(run.scratch());
  const auto activations = [&](int64_t width) {
    return run.scratch().tensor(run.attention_type(), {residual.shape[0], width});
  };
  const TensorView qkv = activations(config_.query_width() + 2 * config_.kv_width());
  const TensorView attended = activations(config_.query_width());
  query_key_value_(run, residual, qkv);
  run.self_attention({.qkv = qkv,
                      .out = attended,
                      .heads = config_.heads,
                      .cache = cache,
                      .batch = batch,
                      .rope = rope(cache.keys.type),
                      .norm = {query_norm_.weight, key_norm_.weight, query_norm_.eps},
                      .mask = {.window = window_},
                      .scores = {.scale = config_.scale, .soft_cap = config_.soft_cap}});
  output_.add_to(run, attended, residual, output_norm_, next);
}

FeedForward::FeedForward(Loader& loader, const DecoderConfig& config, const BlockNames& names)
    : width_(config.feed_forward),
      gate_up_(loader, {.parts = {{names.prefix + Name{"ffn_gate", "gate_proj"}, width_},
                                  {names.prefix + Name{"ffn_up", "up_proj"}, width_}},
                        .cols = config.hidden,
                        .bias = config.feed_forward_bias,
                        .norm = {loader, config, names.input_norm, config.hidden},
                        .gate = config.activation}),
      down_(loader, {.parts = {{names.prefix + Name{"ffn_down", "down_proj"}, config.hidden}},
                     .cols = width_,
                     .bias = config.feed_forward_bias}),
      output_norm_(load_output_norm(loader, config, names)) {}

void FeedForward::operator()(Runner& run, const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const TensorView gated = run.scratch().tensor(run.gated_type(), {residual.shape[0], width_});
  gate_up_(run, residual, gated, &down_);
  down_.add_to(run, gated, residual, output_norm_);
}

ExpertFeedForward::ExpertFeedForward(Loader& loader, const DecoderConfig& config,
                                     const BlockNames& names)
    : config_(config), norm_(loader, config, names.input_norm, config.hidden) {
  const ExpertConfig& experts = config.experts;
  router_ = loader.matrix(names.prefix + Name{"ffn_gate_inp", "gate"}, experts.count, config.hidden,
                          Loader::Role::kRouter);
  const auto module = [&](const char* gguf, const char* hf, const char* numbered) {
    return Name{gguf, experts.numbered_names ? numbered : hf};
  };
  gate_up_ = loader.experts(
      names.prefix,
      {module("ffn_gate_exps", "gate_proj", "w1"), module("ffn_up_exps", "up_proj", "w3")},
      experts.count, experts.width, config.hidden);
  down_ = loader.experts(names.prefix, {module("ffn_down_exps", "down_proj", "w2")}, experts.count,
                         config.hidden, experts.width);
}

void ExpertFeedForward::operator()(Runner& run, const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const int64_t tokens = residual.shape[0];
  const ExpertConfig& experts = config_.experts;
  const TensorView logits = run.scratch().tensor(DType::kF32, {tokens, experts.count});
  const TensorView weights = run.scratch().tensor(DType::kF32, {tokens, experts.used});
  const TensorView ids = run.scratch().tensor(DType::kI32, {tokens, experts.used});
  run.matmul({.x = residual,
              .weights = {&router_, 1},
              .y = logits,
              .norm_weight = norm_.weight,
              .norm_eps = norm_.eps});
  run.route({.logits = logits, .weights = weights, .ids = ids, .renormalize = experts.renormalize});
  run.expert_feed_forward({.x = residual,
                           .gate_up = gate_up_,
                           .down = down_,
                           .weights = weights,
                           .ids = ids,
                           .y = residual,
                           .norm_weight = norm_.weight,
                           .norm_eps = norm_.eps,
                           .gate = config_.activation,
                           .accumulate = true});
}

Vocabulary::Vocabulary(Loader& loader, const DecoderConfig& config, const Name& norm)
    : config_(config), norm_(loader, config, norm, config.hidden) {
  const Name embedding{"token_embd", "model.embed_tokens"};
  const Name head{"output", "lm_head"};
  if (const auto* a = loader.find(embedding + ".weight"), *b = loader.find(head + ".weight");
      config.tied_head && a && b && a->type == b->type && std::ranges::equal(a->data, b->data)) {
    loader.skip(head + ".weight");  // Some writers store a tied matrix under both names.
  }
  const bool tied = config.tied_head && !loader.has_matrix(head);
  using enum Loader::Role;
  embedding_ = loader.matrix(embedding, config.vocab, config.hidden, tied ? kHead : kOther);
  head_ = tied ? embedding_ : loader.matrix(head, config.vocab, config.hidden, kHead);
}

void Vocabulary::embed(Runner& run, const TensorView& ids, const TensorView& residual) const {
  run.gather_rows(embedding_, ids, residual);
  if (config_.embedding_scale != 1) run.rescale({.x = residual, .factor = config_.embedding_scale});
}

void Vocabulary::project(Runner& run, const TensorView& rows, const TensorView& logits) const {
  run.matmul({.x = rows,
              .weights = {&head_, 1},
              .y = logits,
              .norm_weight = norm_.weight,
              .norm_eps = norm_.eps});
  if (config_.logit_cap != 0) run.rescale({.x = logits, .soft_cap = config_.logit_cap});
}

}  // namespace qmill::models
