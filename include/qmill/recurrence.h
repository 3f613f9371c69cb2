// Ops that carry a state along each sequence: the RG-LRU of Griffin and RecurrentGemma, the gated
// delta rule of Qwen3.5 and Qwen3-Next, and the short convolution before either.
#pragma once

#include <cstddef>
#include <cstdint>

#include "qmill/context.h"
#include "qmill/tensor.h"

namespace qmill {

/// Which tokens and which state belong to each sequence of a batch. The tensors are i32 [batch],
/// and each is optional.
///
/// With `ends`, tokens are packed as [rows, channels]. Without, they are padded as
/// [batch, tokens, channels], and padding is neither read nor written. A decoding step is
/// [batch, 1, channels] with `resume`.
///
/// The CPU refuses lengths and ends that do not fit, and repeated slots. A GPU cannot: its results
/// are then unspecified, but it stays within the tensors.
struct RecurrentBatch {
  TensorView ends{};     ///< Packed: the running total of the lengths, without a leading 0.
  TensorView lengths{};  ///< Padded: the real tokens. By default all are.
  /// The row of `state` that a sequence uses, by default its own number. A sequence whose slot lies
  /// outside `state`, such as -1, is skipped: nothing is written for it.
  TensorView slots{};
  bool resume = false;   ///< Every sequence continues from its state, which is otherwise not read.
  TensorView resumed{};  ///< Instead of `resume`: not zero for each sequence that continues.
};

/// For each channel, token after token:
///
///     a = exp(-8 * softplus(decay_param) * sigmoid(gate_a + gate_a_bias))
///     u = x * sigmoid(gate_x + gate_x_bias)
///     h = a * h + sqrt(1 - a^2) * u      but h = u for the first token of a new sequence
///     out = h,  h * y with `y`,  or  h * gelu_tanh(y + y_bias) with `y_bias` or `gelu` too
///
/// The last h is stored in `state`; a new sequence without tokens stores 0.
///
/// All but `state` have one type, f32, f16 or bf16, and the arithmetic is fp32. Last axes are
/// contiguous, with any other strides and any alignment. `out` may be x or y, and otherwise
/// overlaps nothing. The same call gives the same bits.
struct RgLruArgs {
  RecurrentBatch sequences{};
  TensorView x{};            ///< [..., channels], as `sequences` describes.
  TensorView decay_param{};  ///< [channels].

  TensorView gate_x{};       ///< As x.
  TensorView gate_a{};       ///< As x.
  TensorView gate_x_bias{};  ///< Optional [channels].
  TensorView gate_a_bias{};  ///< Optional [channels].

  /// Instead of those four: [..., 2 * channels], where `gate_block` entries of gate_x alternate
  /// with as many of gate_a.
  TensorView gates{};
  TensorView gates_bias{};  ///< Optional [2 * channels], in the same order.
  int64_t gate_block = 0;   ///< Divides `channels`.

  TensorView y{};       ///< Optional, as x.
  TensorView y_bias{};  ///< Optional [channels].
  TensorView state{};   ///< f32 [slots, channels].
  TensorView out{};     ///< As x.
  bool gelu = false;    ///< Applies the GELU to `y`, which a `y_bias` does too.
};

/// The size of the workspace that `rg_lru` needs. It also serves the same call with fewer tokens or
/// sequences, and depends on no data pointer.
size_t rg_lru_workspace_bytes(const Context& ctx, const RgLruArgs& args);

void rg_lru(Context& ctx, const RgLruArgs& args, Workspace workspace);

/// Which value heads share a key head.
enum class HeadOrder : uint8_t {
  kGrouped,  ///< Consecutive ones, as in transformers: head h has h / (value_heads / key_heads).
  kTiled,    ///< As in GGUF files of Qwen3.5: head h has h % key_heads.
};

/// For each value head, whose state S is [key_dim, value_dim], token after token:
///
///     q = l2norm(q) / sqrt(key_dim),  k = l2norm(k)      l2norm(x) = x / sqrt(|x|^2 + 1e-6)
///     S = S * exp(-exp(a_log) * softplus(a + dt_bias))
///     S = S + k (sigmoid(b) * (v - S^T k))^T
///     out = S^T q,  or with `z`  rms_norm(S^T q) * norm_weight * silu(z)
///
/// A new sequence starts from S = 0, and the last S is stored in `state`, whose shape gives the
/// sizes of the heads. `key_heads` follows from the width of q, and divides `value_heads`.
///
/// The tensors with a row for each token have one type, f32, f16 or bf16. Each parameter has any of
/// the three. Last axes are contiguous, with any other strides and any alignment. `out` overlaps
/// nothing. The same call gives the same bits.
///
/// The arithmetic is fp32, except that a GPU takes sequences of more than 16 tokens through tensor
/// cores, with bf16 operands and many times faster. That needs f16 or bf16 tokens, head sizes that
/// are multiples of 8, and rows of q, k, v, z and out that start on multiples of 16 bytes.
struct GatedDeltaRuleArgs {
  static constexpr int kMaxHeadDim = 128;

  RecurrentBatch sequences{};
  TensorView q{};        ///< [..., key_heads * key_dim], as `sequences` describes.
  TensorView k{};        ///< As q.
  TensorView v{};        ///< [..., value_heads * value_dim].
  TensorView a{};        ///< [..., value_heads].
  TensorView b{};        ///< As a.
  TensorView a_log{};    ///< [value_heads].
  TensorView dt_bias{};  ///< [value_heads].
  HeadOrder head_order = HeadOrder::kGrouped;

  TensorView z{};            ///< Optional, as v.
  TensorView norm_weight{};  ///< [value_dim], with `z`.
  float norm_eps = 1e-6F;

  /// Optional i32 [batch]: how many of each sequence's last tokens are drafts. They get outputs but
  /// stay out of the stored state, so a rejected draft needs no undoing. The caller passes the
  /// accepted ones again, at the start of the next call.
  TensorView drafts{};

  TensorView state{};  ///< f32 [slots, value_heads, key_dim, value_dim].
  TensorView out{};    ///< As v.
};

/// The size of the workspace that `gated_delta_rule` needs. It also serves the same call with fewer
/// tokens or sequences, and depends on no data pointer.
size_t gated_delta_rule_workspace_bytes(const Context& ctx, const GatedDeltaRuleArgs& args);

void gated_delta_rule(Context& ctx, const GatedDeltaRuleArgs& args, Workspace workspace);

/// out[t, c] = bias[c] + the sum over j < width of weight[c, j] * x[t - (width - 1) + j, c]
///
/// The tokens before a new sequence are 0. The last width - 1 tokens are stored in `state`, the
/// oldest first. Types and strides are as for `rg_lru`, but `out` overlaps nothing.
struct CausalConvArgs {
  static constexpr int kMaxWidth = 8;

  RecurrentBatch sequences{};
  TensorView x{};       ///< [..., channels], as `sequences` describes.
  TensorView weight{};  ///< [channels, width].
  TensorView bias{};    ///< Optional [channels].
  TensorView state{};   ///< f32 [slots, width - 1, channels].
  TensorView out{};     ///< As x.
  bool silu = false;    ///< Applies SiLU to the output.
  TensorView drafts{};  ///< Optional, as for `gated_delta_rule`.
};

void causal_conv(Context& ctx, const CausalConvArgs& args);

/// `causal_conv(ctx, conv)` and then `gated_delta_rule`. No output or state of either may overlap a
/// tensor of the other, except that q, k and v may lie in `conv.out`. If that is those three side
/// by side, a GPU takes a few short sequences through both in one kernel.
void gated_delta_rule(Context& ctx, const CausalConvArgs& conv, const GatedDeltaRuleArgs& args,
                      Workspace workspace);

}  // namespace qmill
