#include "models/blocks/attention.h"

#include <algorithm>

#include "base/require.h"

namespace qmill::models {
namespace {

/// A quantized key has one scale for all its channels, so its largest channel sets the error of the
/// others. With a channel of 16, int8 moves a score by about 4% of the queries' typical size. The
/// first layer of Qwen2.5-7B has biases of some hundreds.
constexpr float kLargestQuantizedKey = 16;

constexpr int kQueryPart = 0;
constexpr int kKeyPart = 1;

/// All the gates, and then all the queries, so that Q, K and V stay neighbours.
Order gates_first(const AttentionConfig& config) {
  const Order queries_first = by_runs(config.heads, {config.head_dim, config.head_dim});
  return [=, width = config.query_width()](int64_t row) {
    return queries_first((row + width) % (2 * width));
  };
}

Projection::Spec input_spec(const DecoderConfig& decoder, const LayerConfig& layer, const Name& at,
                            const Norm& norm) {
  const AttentionConfig config = decoder.attention.of(layer);
  Projection::Spec spec{.parts = {{at + Name{"attn_q", "q_proj"}, config.query_rows()},
                                  {at + Name{"attn_k", "k_proj"}, config.kv_width()},
                                  {at + Name{"attn_v", "v_proj"}, config.kv_width()}},
                        .cols = decoder.hidden,
                        .bias = config.input_bias,
                        .norm = norm};
  if (config.output_gate) spec.parts[kQueryPart].order = gates_first(config);
  if (config.pairing == RopePairing::kAdjacent) {
    // GGUF has interleaved the halves of each head, and an adapter has not.
    const Order halves = [head = int64_t{config.head_dim}](int64_t row) {
      return row - row % head + row % 2 * head / 2 + row % head / 2;
    };
    spec.adapted_parts = spec.parts;
    spec.adapted_parts[kQueryPart].order = spec.adapted_parts[kKeyPart].order = halves;
  }
  spec.parts.resize(1 + kv_members(layer.projections));
  return spec;
}

std::vector<Rope> load_rope(Loader& loader, RopeConfig config, RopePairing pairing) {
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
  std::vector<Rope> ropes;
  for (const TensorView& copy : loader.shared_constant(frequencies.data(), DType::kI32, {pairs, 2}))
    ropes.push_back({copy, pairing, amplitude});
  return ropes;
}

}  // namespace

Ropes::Ropes(Loader& loader, const AttentionConfig& config)
    : full_(load_rope(loader, config.rope, config.pairing)),
      window_(config.window_rope ? load_rope(loader, *config.window_rope, config.pairing) : full_) {
}

Attention::Attention(Loader& loader, const DecoderConfig& config, const LayerConfig& layer,
                     const Ropes& ropes, const BlockNames& names, size_t lender_distance)
    : config_(config.attention.of(layer)),
      window_(layer.window),
      projections_(layer.projections),
      lender_distance_(lender_distance),
      rope_(ropes.of(layer, loader.stage())),
      query_key_value_(
          loader, input_spec(config, layer, names.prefix, names.load_input_norm(loader, config))),
      output_(loader, {.parts = {{names.prefix + Name{"attn_output", "o_proj"}, config.hidden}},
                       .cols = config_.query_width(),
                       .bias = config_.output_bias}),
      output_norm_(names.load_output_norm(loader, config)) {
  if (config_.head_norms) {
    query_norm_ = {loader, config, names.prefix + Name{"attn_q_norm", "q_norm"}, config_.head_dim};
    if (projections_ != RowHeads::kQ)
      key_norm_ = {loader, config, names.prefix + Name{"attn_k_norm", "k_norm"}, config_.head_dim};
  }
  if (config_.value_norm) value_norm_ = loader.constant(std::vector<float>(config_.head_dim, 1));
  if (config_.sinks) {
    sink_logits_ = loader.constant(
        loader.floats(names.prefix + Name{"attn_sinks.weight", "sinks"}, {config_.heads}));
  }
  if (loader.context() > 0 && loader.context() <= config_.query_interval) config_.query_beta = 0;
}

Rope Attention::rope(KvType type) const {
  Rope rope = rope_;
  // Keys have a few large channels, beside which four bits leave little of the others.
  rope.hadamard = type == KvType::kNvfp4;
  return rope;
}

StateSpec Attention::state(KvType kv_type) const {
  if (projections_ == RowHeads::kQ) return BorrowedKv{lender_distance_};
  const float largest_key = std::max(query_key_value_.largest_bias(kKeyPart), key_norm_.largest);
  if (is_quantized(kv_type) && largest_key > kLargestQuantizedKey) kv_type = KvType::kF16;
  return PagedKv{config_.kv_heads, config_.head_dim, window_, kv_type, rope(kv_type)};
}

void Attention::enqueue(Runner& run, const BlockState& state, const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const KvType kv_type = state.cache.keys.type;
  const auto activations = [&](int64_t width) {
    return run.scratch().tensor(run.attention_type(kv_type), {residual.shape[0], width});
  };
  const int64_t gates = config_.output_gate ? config_.query_width() : 0;
  const TensorView projected = activations(query_key_value_.rows());
  const TensorView attended = activations(config_.query_width());
  query_key_value_(run, residual, projected);
  const TensorView qkv = projected.slice(1, gates, projected.shape[1] - gates);
  if (config_.query_beta != 0) {
    run.scale_queries({qkv.slice(1, 0, config_.query_width()), state.paged_batch.lengths,
                       state.paged_batch.row_starts, config_.query_beta, config_.query_interval});
  }
  run.self_attention({.qkv = qkv,
                      .out = attended,
                      .heads = config_.heads,
                      .cache = state.cache,
                      .batch = state.paged_batch,
                      .rope = rope(kv_type),
                      .norm = {query_norm_.weight, key_norm_.weight, query_norm_.eps, value_norm_},
                      .mask = {.window = window_},
                      .scores = {.scale = config_.scale,
                                 .soft_cap = config_.soft_cap,
                                 .sink_logits = sink_logits_},
                      .row_heads = projections_});
  if (gates > 0) run.sigmoid_gate({attended, projected.slice(1, 0, gates)});
  output_.add_to(run, attended, residual, output_norm_);
}

}  // namespace qmill::models
