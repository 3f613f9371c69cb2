// Mixtures of experts. Expert ids stay on the device, so a CUDA graph can capture each op and
// replay it with other ids. The same call gives the same bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>

#include "qmill/context.h"
#include "qmill/matmul.h"
#include "qmill/tensor.h"
#include "qmill/weight.h"

namespace qmill {

/// Weights of one format and shape in one buffer of `packed_bytes(*this)` bytes, which starts at
/// `first.data`. Pack each as the ordinary weight that it is:
///
///     pack_weight(ctx, blocks_of(e), experts[e]);
struct ExpertWeights {
  Weight first{};
  int64_t count = 0;

  /// Throws `InvalidArgument` unless `expert` is in [0, count).
  Weight operator[](int64_t expert) const;
};

size_t packed_bytes(const ExpertWeights& experts);

enum class RouteScore : uint8_t { kSoftmax, kSigmoid };

/// Chooses the `used` experts with the largest logits for each token: best first, and the lower id
/// first among equals. A NaN counts as the largest, so it reaches the weights and never the ids.
struct RouteArgs {
  TensorView logits{};   ///< f32, f16 or bf16 [tokens, experts].
  TensorView weights{};  ///< f32 [tokens, used]: the scores of the chosen experts.
  TensorView ids{};      ///< i32 [tokens, used].
  RouteScore score = RouteScore::kSoftmax;
  bool renormalize = true;  ///< Divides a token's weights by their sum.
  TensorView bias{};        ///< Optional f32 [experts], added to the logits first.
  TensorView scales{};      ///< Optional f32 [experts], which multiply the weights last.
  /// Whether the last expert is shared by all tokens. It takes no part in the choice or in the sum
  /// of the weights. It is each token's last entry, and its score is the sigmoid of its logit.
  bool shared = false;
};

void route(Context& ctx, const RouteArgs& args);

/// y[t, u, :] = matmul(x[t, u % inputs, :], experts[ids[t, u]]), with the norm and the gate of
/// `MatmulArgs`. An id may repeat, and one outside [0, count) gives a row of zeros.
///
/// x and y are f32, f16 or bf16. The last axis of each tensor is contiguous, and the others have
/// any stride. y overlaps no input.
struct ExpertMatmulArgs {
  TensorView x{};  ///< [tokens, inputs, cols], where `inputs` divides `used`.
  ExpertWeights experts{};
  TensorView ids{};          ///< i32 [tokens, used].
  TensorView y{};            ///< [tokens, used, rows], or [tokens, used, rows / 2] with `gate`.
  TensorView norm_weight{};  ///< Optional f32 [cols].
  float norm_eps = 1e-5F;
  Activation gate = Activation::kNone;  ///< Takes experts from `pack_gated_weight`.
  MatmulPath path = MatmulPath::kAuto;
  Precision precision = Precision::k16Bit;
};

/// The size of the workspace that `expert_matmul` needs. It also serves the same call with fewer
/// tokens, and depends on no data pointer and no id.
size_t expert_matmul_workspace_bytes(const Context& ctx, const ExpertMatmulArgs& args);

/// As `describe_matmul`.
std::string describe_expert_matmul(const Context& ctx, const ExpertMatmulArgs& args);

void expert_matmul(Context& ctx, const ExpertMatmulArgs& args, Workspace workspace);

/// The variants of SiLU's gated product. The defaults give the plain one, and gpt-oss has
/// {1.702, 1, 7}.
///
///     g = min(gate, limit)
///     result = g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + beta)
struct Swiglu {
  float alpha = 1;  ///< Positive.
  float beta = 0;
  float limit = std::numeric_limits<float>::infinity();  ///< Positive.

  bool operator==(const Swiglu&) const = default;
};

/// The feed-forward of each token's chosen experts, summed in fp32. With e = ids[t, u]:
///
///     a    = norm(x[t]) * gate_up[e]^T + gate_up_bias[e]
///     h[u] = gate(a[2i]) * a[2i + 1] for each i
///     z    = sum over u of weights[t, u] * (h[u] * down[e]^T + down_bias[e])
///     y[t] = z, or y[t] + z with `accumulate`
///
/// On a GPU, a few tokens take two kernels. On Hopper, a batch that gives each expert a few tokens
/// takes one.
///
/// x and y are f32, f16 or bf16. y may be x, which updates a residual stream in place.
struct ExpertFeedForwardArgs {
  TensorView x{};            ///< [tokens, gate_up's cols].
  ExpertWeights gate_up{};   ///< From `pack_gated_weight`.
  ExpertWeights down{};      ///< As many, with a column for every two rows of `gate_up`.
  TensorView weights{};      ///< f32 [tokens, used], as `route` gives.
  TensorView ids{};          ///< i32 [tokens, used]. An id outside [0, count) adds nothing.
  TensorView y{};            ///< [tokens, down's rows].
  TensorView norm_weight{};  ///< Optional f32 [gate_up's cols].
  float norm_eps = 1e-5F;
  Activation gate = Activation::kSilu;
  bool accumulate = false;
  TensorView gate_up_bias{};  ///< Optional f32 [count, gate_up's rows], in the order of those rows.
  TensorView down_bias{};     ///< Optional f32 [count, down's rows].
  Swiglu swiglu{};            ///< For `Activation::kSilu` alone.
  Precision precision = Precision::k16Bit;
  /// Allows h and each expert's product with it to be rounded to bf16. A GPU does so for many
  /// tokens, where those would otherwise be most of what it writes and reads.
  bool bf16_intermediates = false;
};

/// As `expert_matmul_workspace_bytes`.
size_t expert_feed_forward_workspace_bytes(const Context& ctx, const ExpertFeedForwardArgs& args);

void expert_feed_forward(Context& ctx, const ExpertFeedForwardArgs& args, Workspace workspace);

/// `route(ctx, choice)` and then the call above, which must take that one's weights and ids. Where
/// that takes one or two kernels, they also route.
void expert_feed_forward(Context& ctx, const RouteArgs& choice, const ExpertFeedForwardArgs& args,
                         Workspace workspace);

}  // namespace qmill
