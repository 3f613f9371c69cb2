#include "models/blocks/rg_lru.h"

#include <numeric>
#include <utility>
#include <vector>

#include "models/blocks/views.h"

namespace qmill::models {

RgLru::RgLru(Loader& loader, const DecoderConfig& config, const BlockNames& names)
    : width_(config.recurrent_width),
      taps_(config.conv_width),
      blocks_(config.attention.heads),
      input_(loader,
             {.parts = {{names.prefix + "linear_x", width_}, {names.prefix + "linear_y", width_}},
              .cols = config.hidden,
              .bias = true,
              .norm = names.load_input_norm(loader, config)}),
      output_(
          loader,
          {.parts = {{names.prefix + "linear_out", config.hidden}}, .cols = width_, .bias = true}) {
  const Name& at = names.prefix;
  const auto taps = loader.floats(at + "conv_1d.weight", {width_, 1, taps_});
  conv_weight_ = loader.constant(taps.data(), DType::kF32, {width_, taps_});
  conv_bias_ = loader.constant(loader.floats(at + "conv_1d.bias", {width_}));
  decay_ = loader.constant(loader.floats(at + "rg_lru.recurrent_param", {width_}));
  load_gates(loader, at + "rg_lru.");
}

/// The file has [block, input, output] for each gate. The ops take [block, gate, output, input].
void RgLru::load_gates(Loader& loader, const Name& at) {
  const int64_t block = width_ / blocks_;
  const io::StoredTensor* stored = loader.find(at + "input_gate_weight");
  std::vector<std::vector<float>> weights, biases;
  for (const Name& gate : {at + "input_gate_", at + "recurrent_gate_"}) {
    weights.push_back(loader.floats(gate + "weight", {blocks_, block, block}));
    biases.push_back(loader.floats(gate + "bias", {blocks_, block}));
  }
  std::vector<float> rows, bias;
  for (int64_t first = 0; first < width_; first += block) {
    for (const int gate : {0, 1}) {
      for (int64_t output = 0; output < block; ++output) {
        bias.push_back(biases[gate][first + output]);
        for (int64_t input = first; input < first + block; ++input) {
          rows.push_back(weights[gate][input * block + output]);
        }
      }
    }
  }
  gate_weights_ = loader.derived_experts(rows, *stored->format, blocks_, 2 * block, block);
  gate_bias_ = loader.constant(bias);
  std::vector<int32_t> numbers(blocks_);
  std::iota(numbers.begin(), numbers.end(), 0);
  block_numbers_ = loader.constant(numbers.data(), DType::kI32, {1, blocks_});
}

void RgLru::enqueue(Runner& run, const BlockState& state, const TensorView& residual) const {
  const Arena::Scope scope(run.scratch());
  const TensorView xy = state.trace.present()
                            ? state.trace
                            : run.scratch().tensor(DType::kF32, {residual.shape[0], 2 * width_});
  input_(run, residual, xy);
  BlockState own = state;
  if (state.drafts.present()) {  // `rg_lru` always stores its state, so it gets a copy.
    const TensorView slots = std::exchange(own.recurrent_batch.slots, {});
    own.recurrent = run.scratch().tensor(DType::kF32, {slots.shape[0], taps_ * width_});
    run.select_rows({state.recurrent, slots, own.recurrent});
  }
  output_.add_to(run, mix(run, own, xy), residual);
}

void RgLru::commit(Runner& run, const BlockState& state, const TensorView& kept) const {
  const Arena::Scope scope(run.scratch());
  mix(run, state, state.trace, kept);
}

TensorView RgLru::mix(Runner& run, const BlockState& state, const TensorView& xy,
                      const TensorView& kept) const {
  RecurrentBatch batch = state.recurrent_batch;
  const int64_t tokens = xy.shape[0];
  const int64_t block = width_ / blocks_;
  const auto floats = [&](int64_t width) {
    return run.scratch().tensor(DType::kF32, {tokens, width});
  };
  const TensorView x = floats(width_);
  const TensorView gates = floats(2 * width_);
  const int64_t past_inputs = (taps_ - 1) * width_;
  const TensorView conv_state = unflatten(state.recurrent, {taps_, width_}).slice(1, 0, taps_ - 1);
  TensorView ids = block_numbers_;
  ids.shape[0] = tokens;
  ids.strides[0] = 0;

  run.causal_conv({.sequences = batch,
                   .x = batched(batch, xy.slice(1, 0, width_)),
                   .weight = conv_weight_,
                   .bias = conv_bias_,
                   .state = conv_state,
                   .out = batched(batch, x),
                   .drafts = state.drafts});
  // A block-diagonal product is one in which every token chooses every expert.
  run.expert_matmul(
      {unflatten(x, {blocks_, block}), gate_weights_, ids, unflatten(gates, {blocks_, 2 * block})});
  batch.lengths = kept;
  run.rg_lru({.sequences = batch,
              .x = batched(batch, x),
              .decay_param = decay_,
              .gates = batched(batch, gates),
              .gates_bias = gate_bias_,
              .gate_block = block,
              .y = batched(batch, xy.slice(1, width_, width_)),
              .state = state.recurrent.slice(1, past_inputs, width_),
              .out = batched(batch, x),
              .gelu = true});
  return x;
}

}  // namespace qmill::models
