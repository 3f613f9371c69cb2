// RecurrentGemma: most layers mix tokens with a gated linear recurrence, and the others with
// attention over a window.
#include <cmath>
#include <numeric>
#include <variant>
#include <vector>

#include "base/float16.h"
#include "models/architectures.h"
#include "models/blocks.h"

namespace qmill::models {
namespace {

/// residual += out(rg_lru(conv(x)) * gelu(y)), where x and y are projections of norm(residual).
class Recurrence {
 public:
  Recurrence(Loader& loader, const DecoderConfig& config, const BlockNames& names)
      : width_(config.recurrent_width),
        blocks_(config.attention.heads),
        input_(loader,
               {.parts = {{names.prefix + "linear_x", width_}, {names.prefix + "linear_y", width_}},
                .cols = config.hidden,
                .bias = true,
                .norm = {loader, config, names.input_norm, config.hidden}}),
        output_(loader, {.parts = {{names.prefix + "linear_out", config.hidden}},
                         .cols = width_,
                         .bias = true}) {
    const Name& at = names.prefix;
    const auto taps = loader.floats(at + "conv_1d.weight", {width_, 1, config.conv_width});
    conv_weight_ = loader.constant(taps.data(), DType::kF32, {width_, config.conv_width});
    conv_bias_ = loader.constant(loader.floats(at + "conv_1d.bias", {width_}));
    decay_ = loader.constant(loader.floats(at + "rg_lru.recurrent_param", {width_}));
    zeros_ = loader.constant(std::vector<float>(width_));
    load_gates(loader, at + "rg_lru.");
  }

  /// `state` is f32 [slots, conv_width, width]: the convolution's last inputs, and then h.
  void operator()(Runner& run, const RecurrentBatch& batch, const TensorView& state,
                  const TensorView& residual) const {
    const Arena::Scope scope(run.scratch());
    const int64_t tokens = residual.shape[0];
    const int64_t block = width_ / blocks_;
    const auto floats = [&](int64_t width) {
      return run.scratch().tensor(DType::kF32, {tokens, width});
    };
    const TensorView xy = floats(2 * width_);
    const TensorView x = floats(width_);
    const TensorView gates = floats(2 * width_);
    // A step of one token for each sequence is a padded batch.
    const auto batched = [&](const TensorView& rows) {
      return batch.ends.present() ? rows : in_blocks(rows, 1);
    };
    const int64_t taps = state.shape[1] - 1;
    TensorView h = state.slice(1, taps, 1);
    h.rank = 2;
    h.shape[1] = width_;
    h.strides[1] = 1;
    TensorView ids = block_numbers_;
    ids.shape[0] = tokens;
    ids.strides[0] = 0;

    input_(run, residual, xy);
    run.causal_conv({.sequences = batch,
                     .x = batched(xy.slice(1, 0, width_)),
                     .weight = conv_weight_,
                     .bias = conv_bias_,
                     .state = state.slice(1, 0, taps),
                     .out = batched(x)});
    // A block-diagonal product is one in which every token chooses every expert.
    run.expert_matmul({in_blocks(x, blocks_), gate_weights_, ids, in_blocks(gates, blocks_)});
    run.rg_lru({.sequences = batch,
                .x = batched(x),
                .decay_param = decay_,
                .gates = batched(gates),
                .gates_bias = gate_bias_,
                .gate_block = block,
                .y = batched(xy.slice(1, width_, width_)),
                .y_bias = zeros_,  // It asks for the GELU.
                .state = h,
                .out = batched(x)});
    output_.add_to(run, x, residual);
  }

 private:
  /// [tokens, cols] as [tokens, blocks, cols / blocks].
  static TensorView in_blocks(TensorView view, int64_t blocks) {
    const int64_t block = view.shape[1] / blocks;
    view.rank = 3;
    view.shape = {view.shape[0], blocks, block};
    view.strides = {view.strides[0], block, 1};
    return view;
  }

  /// The file has [block, input, output] for each gate. The ops take [block, gate, output, input].
  void load_gates(Loader& loader, const Name& at) {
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

  int64_t width_;
  int64_t blocks_;  ///< Of the gates' block-diagonal matrices.
  Projection input_;
  Projection output_;
  TensorView conv_weight_, conv_bias_, decay_, zeros_, gate_bias_, block_numbers_;
  ExpertWeights gate_weights_;
};

class RecurrentGemma final : public Network {
 public:
  RecurrentGemma(Loader& loader, DecoderConfig described)
      : Network(std::move(described)), vocabulary_(loader, config(), {{}, "model.final_norm"}) {
    const Rope rope = load_rope(loader, config().attention.rope, RopePairing::kHalves);
    for (const LayerConfig& layer : config().layers) {
      const Name at = layer_prefix(layers_.size());
      const BlockNames names{at + "temporal_block.", at + "temporal_pre_norm"};
      layers_.push_back({layer.recurrent
                             ? Temporal(Recurrence(loader, config(), names))
                             : Temporal(Attention(loader, config(), names, layer.window, rope)),
                         {loader, config(), {at + "mlp_block.", at + "channel_pre_norm"}}});
    }
  }

  void forward(Runner& run, const Pass& pass, const TensorView& residual) const override {
    vocabulary_.embed(run, pass.ids, residual);
    auto cache = pass.caches.begin();
    auto state = pass.states.begin();
    for (const Layer& layer : layers_) {
      if (const auto* attention = std::get_if<Attention>(&layer.temporal)) {
        (*attention)(run, pass.batch, *cache++, residual);
      } else {
        std::get<Recurrence>(layer.temporal)(run, pass.recurrent_batch, *state++, residual);
      }
      layer.feed_forward(run, residual);
    }
  }

  void project(Runner& run, const TensorView& rows, const TensorView& logits) const override {
    vocabulary_.project(run, rows, logits);
  }

 private:
  using Temporal = std::variant<Attention, Recurrence>;
  struct Layer {
    Temporal temporal;
    FeedForward feed_forward;
  };

  Vocabulary vocabulary_;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Network> load_recurrent_gemma(Loader& loader, Settings& settings) {
  DecoderConfig config = read_config(loader, settings,
                                     {.context = 1 << 20,  // Nothing in the model limits it.
                                      .rotated_share = 0.5,
                                      .tied_head = true,
                                      .activation = Activation::kGeluTanh});
  settings.expect(config.feed_forward >= 2, "intermediate_size", 1, "must be at least 2");
  config.feed_forward /= 2;  // The setting counts the rows of gate and up together.
  config.feed_forward_bias = config.attention.output_bias = true;
  config.norm_offset = 1;
  config.embedding_scale = BFloat16::from_float(std::sqrt(config.hidden)).to_float();
  config.logit_cap = settings.number("logits_soft_cap", 30);
  config.conv_width = settings.size("conv1d_width", 4, CausalConvArgs::kMaxWidth);
  config.recurrent_width = settings.size("lru_width", config.hidden);
  settings.expect(config.recurrent_width % config.attention.heads == 0, "lru_width",
                  config.recurrent_width, "must be a multiple of num_attention_heads");

  const int window = settings.size("attention_window_size", 2048);
  std::vector<std::string> pattern = settings.choices("block_types", {"recurrent", "attention"});
  if (pattern.empty()) pattern = {"recurrent", "recurrent", "attention"};
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    config.layers[layer] = {.window = window,
                            .recurrent = pattern[layer % pattern.size()] == "recurrent"};
  }
  return std::make_unique<RecurrentGemma>(loader, config);
}

}  // namespace qmill::models
