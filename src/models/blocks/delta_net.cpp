#include "models/blocks/delta_net.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "base/float16.h"
#include "base/integer.h"
#include "base/require.h"
#include "models/blocks/views.h"

namespace qmill::models {
namespace {

using Parts = std::vector<Projection::Part>;

/// Rows of tokens and of states start on multiples of this many elements, for wide loads.
constexpr int64_t kRowAlignment = 64;
constexpr Loader::Role kSteering = Loader::Role::kSteering;

/// Modules as the checkpoint has them, and as an adapter does.
struct Modules {
  Parts stored;
  Parts adapted;
};

/// For `first` rows and then `size` for each value head: where transformers has the checkpoint's.
Order grouped_order(const DeltaConfig& config, int64_t size, int64_t first = 0) {
  if (!config.tiled) return {};
  return [=, group = config.value_heads / config.key_heads](int64_t row) {
    if (row < first) return row;
    const int64_t head = (row - first) / size;
    return row + (head % config.key_heads * group + head / config.key_heads - head) * size;
  };
}

/// Those of q, k, v and z.
Modules value_modules(const Loader& loader, const DeltaConfig& config, const Name& at) {
  const int64_t channels = config.channels(), values = config.value_width();
  const Name qkv = at + Name{"attn_qkv", "in_proj_qkv"}, z = at + Name{"attn_gate", "in_proj_z"};
  const Parts two = {{qkv, channels}, {z, values}};
  if (!config.fused) {
    const Name both = at + Name{"attn_qkv_gate", ""};
    return {loader.is_gguf() && loader.has_matrix(both) ? Parts{{both, channels + values}} : two,
            {{qkv, channels, grouped_order(config, config.value_dim, channels - values)},
             {z, values, grouped_order(config, config.value_dim)}}};
  }
  // Only early GGUF files keep this module whole.
  const int64_t group = values / config.key_heads;
  const Parts one = {{at + Name{"ssm_in", "in_proj_qkvz"}, channels + values,
                      by_runs(config.key_heads, {config.key_dim, config.key_dim, group, group})}};
  return {loader.is_gguf() && loader.has_matrix(qkv) ? two : one, one};
}

/// Those of b and a.
Modules gate_modules(const Loader& loader, const DeltaConfig& config, const Name& at) {
  const int64_t heads = config.value_heads, group = heads / config.key_heads;
  if (config.fused) {
    const Parts one = {{at + Name{"ssm_ba", "in_proj_ba"}, 2 * heads,
                        by_runs(config.key_heads, {group, group}), kSteering}};
    return {one, one};
  }
  const Name b = at + Name{"ssm_beta", "in_proj_b"}, a = at + Name{"ssm_alpha", "in_proj_a"};
  const Order order = grouped_order(config, 1);
  const Parts adapted = {{b, heads, order}, {a, heads, order}};
  if (const Name both = at + Name{"ssm_beta_alpha", ""};
      loader.is_gguf() && loader.has_matrix(both)) {
    return {{{both, 2 * heads, {}, kSteering}}, adapted};
  }
  return {{{b, heads, {}, kSteering}, {a, heads, {}, kSteering}}, adapted};
}

std::vector<Projection> load_inputs(Loader& loader, const DecoderConfig& config,
                                    const BlockNames& names) {
  const Norm norm = names.load_input_norm(loader, config);
  const auto load = [&](const Modules& modules) {
    return Projection(loader, {.parts = modules.stored,
                               .cols = config.hidden,
                               .norm = norm,
                               .adapted_parts = modules.adapted});
  };
  Modules modules = value_modules(loader, config.delta, names.prefix);
  const Modules gates = gate_modules(loader, config.delta, names.prefix);
  if (modules.stored.size() + gates.stored.size() > MatmulArgs::kMaxWeights &&
      !loader.can_stack(gates.stored[0].module, gates.stored[1].module)) {
    return {load(modules), load(gates)};
  }
  std::ranges::copy(gates.stored, std::back_inserter(modules.stored));
  std::ranges::copy(gates.adapted, std::back_inserter(modules.adapted));
  return {load(modules)};
}

}  // namespace

DeltaNet::DeltaNet(Loader& loader, const DecoderConfig& config, const BlockNames& names)
    : config_(config.delta),
      taps_(config.conv_width),
      norm_eps_(config.norm_eps),
      inputs_(load_inputs(loader, config, names)),
      output_(loader, {.parts = {{names.prefix + Name{"ssm_out", "out_proj"}, config.hidden}},
                       .cols = config_.value_width(),
                       .adapted_cols = grouped_order(config_, config_.value_dim)}) {
  const Name& at = names.prefix;
  load_conv(loader, at);
  load_decay(loader, at);
  // Unlike the model's other norms, this one has no offset.
  norm_weight_ = loader.constant(
      loader.floats(at + Name{"ssm_norm", "norm"} + ".weight", {config_.value_dim}));
}

void DeltaNet::load_conv(Loader& loader, const Name& at) {
  const Name name = at + Name{"ssm_conv1d", "conv1d"} + ".weight";
  const int64_t channels = config_.channels();
  const std::vector<float> taps = loader.is_gguf() ? loader.floats(name, {channels, taps_})
                                                   : loader.floats(name, {channels, 1, taps_});
  if (Runner::delta_type(loader.device()) == DType::kF32) {
    conv_weight_ = loader.constant(taps.data(), DType::kF32, {channels, taps_});
    return;
  }
  std::vector<Half> halves(taps.size());
  std::ranges::transform(taps, halves.begin(), Half::from_float);
  conv_weight_ = loader.constant(halves.data(), DType::kF16, {channels, taps_});
}

void DeltaNet::load_decay(Loader& loader, const Name& at) {
  std::vector<float> a_log = loader.floats(at + Name{"ssm_a", "A_log"}, {config_.value_heads});
  if (loader.is_gguf()) {
    require<FileError>(std::ranges::all_of(a_log, [](float value) { return value <= 0; }),
                       loader.checkpoint().name, ": tensor ", at.gguf,
                       "ssm_a stands for -exp(A_log), and cannot be positive");
    for (float& value : a_log) value = std::log(-value);
  }
  a_log_ = loader.constant(a_log);
  dt_bias_ =
      loader.constant(loader.floats(at + Name{"ssm_dt.bias", "dt_bias"}, {config_.value_heads}));
}

StateSpec DeltaNet::state(KvType /*kv_type*/) const {
  return RecurrentState{.floats = round_up(matrix_floats() + conv_floats(), kRowAlignment),
                        .trace_width = round_up(projected_width(), kRowAlignment),
                        .trace_type = conv_weight_.dtype};
}

TensorView DeltaNet::activations(Runner& run, int64_t tokens, int64_t width) const {
  return run.scratch()
      .tensor(conv_weight_.dtype, {tokens, round_up(width, kRowAlignment)})
      .slice(1, 0, width);
}

void DeltaNet::enqueue(Runner& run, const BlockState& state, const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const TensorView projected =
      state.trace.present() ? state.trace : activations(run, residual.shape[0], projected_width());
  int64_t first = 0;
  for (const Projection& input : inputs_) {
    input(run, residual, projected.slice(1, first, input.rows()));
    first += input.rows();
  }
  output_.add_to(run, mix(run, state, projected, /*gated=*/true), residual);
}

void DeltaNet::commit(Runner& run, const BlockState& state, const TensorView& kept) const {
  const Arena::Scope scope(run.scratch());
  BlockState accepted = state;
  accepted.recurrent_batch.lengths = kept;
  accepted.drafts = {};
  mix(run, accepted, state.trace, /*gated=*/false);
}

TensorView DeltaNet::mix(Runner& run, const BlockState& state, const TensorView& projected,
                         bool gated) const {
  const RecurrentBatch& batch = state.recurrent_batch;
  const auto part = [&](const TensorView& rows, int64_t first, int64_t width) {
    return batched(batch, rows.slice(1, first, width));
  };
  const int64_t keys = config_.key_width(), values = config_.value_width();
  const int64_t channels = config_.channels(), heads = config_.value_heads;
  const TensorView qkv = activations(run, projected.shape[0], channels);
  const TensorView mixed = activations(run, projected.shape[0], values);
  const CausalConvArgs conv{
      .sequences = batch,
      .x = part(projected, 0, channels),
      .weight = conv_weight_,
      .state = unflatten(state.recurrent.slice(1, matrix_floats(), conv_floats()),
                         {taps_ - 1, channels}),
      .out = batched(batch, qkv),
      .silu = true,
      .drafts = state.drafts};
  run.gated_delta_rule(conv, {.sequences = batch,
                              .q = part(qkv, 0, keys),
                              .k = part(qkv, keys, keys),
                              .v = part(qkv, 2 * keys, values),
                              .a = part(projected, channels + values + heads, heads),
                              .b = part(projected, channels + values, heads),
                              .a_log = a_log_,
                              .dt_bias = dt_bias_,
                              .head_order = config_.tiled ? HeadOrder::kTiled : HeadOrder::kGrouped,
                              .z = gated ? part(projected, channels, values) : TensorView{},
                              .norm_weight = gated ? norm_weight_ : TensorView{},
                              .norm_eps = norm_eps_,
                              .drafts = state.drafts,
                              .state = unflatten(state.recurrent.slice(1, 0, matrix_floats()),
                                                 {heads, config_.key_dim, config_.value_dim}),
                              .out = batched(batch, mixed)});
  return mixed;
}

}  // namespace qmill::models
