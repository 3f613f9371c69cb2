// Ops that carry a state along each sequence: the RG-LRU of Griffin and RecurrentGemma, and the
// short convolution before it.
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
///     out = h,  h * y with `y`,  or  h * gelu_tanh(y + y_bias) with `y_bias` too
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
};

/// The size of the workspace that `rg_lru` needs. It also serves the same call with fewer tokens or
/// sequences, and depends on no data pointer.
size_t rg_lru_workspace_bytes(const Context& ctx, const RgLruArgs& args);

void rg_lru(Context& ctx, const RgLruArgs& args, Workspace workspace);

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
};

void causal_conv(Context& ctx, const CausalConvArgs& args);

}  // namespace qmill
