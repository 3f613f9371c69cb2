#include "models/decoder.h"

#include <algorithm>

namespace qmill::models {
namespace {

/// Far below any logit. It is finite, so that no sum of logits becomes NaN.
constexpr float kSuppressingBias = -1e4F;

TensorView suppressing_bias(Loader& loader, const DecoderConfig& config) {
  if (config.suppressed_ids.empty()) return {};
  std::vector<float> bias(config.vocab);
  for (const int64_t id : config.suppressed_ids) {
    if (id >= 0 && id < config.vocab) bias[id] = kSuppressingBias;
  }
  return loader.constant(bias);
}

}  // namespace

Decoder::Decoder(Loader& loader, DecoderConfig config, const Name& final_norm)
    : config_(std::move(config)), final_norm_(loader, config_, final_norm, config_.hidden) {
  const Name embedding{"token_embd", "model.embed_tokens"};
  const Name head{"output", "lm_head"};
  if (const auto* a = loader.find(embedding + ".weight"), *b = loader.find(head + ".weight");
      config_.tied_head && a && b && a->type == b->type && std::ranges::equal(a->data, b->data)) {
    loader.skip(head + ".weight");  // Some writers store a tied matrix under both names.
  }
  const bool tied = config_.tied_head && !loader.has_matrix(head);
  using enum Loader::Role;
  {
    const Loader::Placing placing(loader, tied ? Site::kDevice : loader.placement().of_embedding());
    embedding_ = loader.matrix(embedding, config_.vocab, config_.hidden, tied ? kHead : kOther);
  }
  head_ = tied ? embedding_ : loader.matrix(head, config_.vocab, config_.hidden, kHead);
  head_bias_ = suppressing_bias(loader, config_);
  if (config_.layer_input > 0) layer_embedding_.emplace(loader, config_);
}

Decoder::Decoder(const Decoder& trunk, DecoderConfig config, const Norm& final_norm)
    : config_(std::move(config)),
      final_norm_(final_norm),
      embedding_(trunk.embedding_),
      head_(trunk.head_) {}

Name Decoder::begin_layer(Loader& loader, size_t layer) {
  loader.begin_layer(layer);
  stage_ = loader.stage();
  return layer_prefix(layer);
}

std::vector<StateSpec> Decoder::states(KvType kv_type) const {
  std::vector<StateSpec> specs;
  for (const auto& block : blocks_) specs.push_back(block->state(kv_type));
  return specs;
}

void Decoder::embed(Runner& run, const TensorView& ids, const TensorView& residual) const {
  run.gather_rows(embedding_, ids, residual);
  if (config_.embedding_scale != 1) run.rescale({.x = residual, .factor = config_.embedding_scale});
}

void Decoder::visit_blocks(Runner& run, LaterStages* later, std::span<const BlockState> states,
                           const TensorView& carried, const LaterStages::Visit& visit) const {
  run.as_sequence([&] {
    for (size_t i = 0; i < blocks() && block_stages_[i] == 0; ++i)
      visit(run, i, states[i], carried);
  });
  if (later != nullptr) later->visit(block_stages_, states, carried, visit);
}

void Decoder::run_blocks(Runner& run, std::span<const BlockState> states, const TensorView& ids,
                         const TensorView& residual, LaterStages* later) const {
  const Arena::Scope scope(run.scratch());
  std::vector<BlockState> with_inputs;
  if (layer_embedding_) {
    const TensorView inputs = (*layer_embedding_)(run, ids, residual);
    with_inputs.assign(states.begin(), states.end());
    for (BlockState& state : with_inputs) state.layer_inputs = inputs;
    states = with_inputs;
  }
  visit_blocks(run, later, states, residual,
               [&](Runner& own, size_t block, const BlockState& state, const TensorView& x) {
                 blocks_[block]->enqueue(own, state, x);
               });
}

void Decoder::commit(Runner& run, std::span<const BlockState> states, const TensorView& kept,
                     LaterStages* later) const {
  visit_blocks(run, later, states, kept,
               [&](Runner& own, size_t block, const BlockState& state, const TensorView& counts) {
                 blocks_[block]->commit(own, state, counts);
               });
}

void Decoder::project(Runner& run, const TensorView& rows, const TensorView& logits) const {
  run.matmul({.x = rows,
              .weights = {&head_, 1},
              .y = logits,
              .norm_weight = final_norm_.weight,
              .norm_eps = final_norm_.eps,
              .bias = head_bias_});
  if (config_.logit_scale != 1 || config_.logit_cap != 0) {
    run.rescale({.x = logits, .factor = config_.logit_scale, .soft_cap = config_.logit_cap});
  }
}

}  // namespace qmill::models
