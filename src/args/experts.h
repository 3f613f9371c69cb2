// What the back ends need of the expert ops, beyond their public arguments.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/float_key.h"
#include "base/has_index.h"
#include "base/integer.h"
#include "base/rows.h"
#include "qmill/experts.h"

namespace qmill {

inline constexpr int64_t kMaxExperts = 4096;

/// The bytes from one expert to the next.
inline size_t expert_stride(const ExpertWeights& experts) {
  return round_up(packed_bytes(experts.first), 256);
}

/// A positive number that is larger for the expert that `route` prefers.
constexpr uint64_t route_rank(float logit, int expert) {
  const uint32_t key = logit != logit ? ~0U : key_of(logit);  // A NaN of either sign leads.
  return uint64_t{key} << 32 | ~static_cast<uint32_t>(expert);
}

constexpr int ranked_expert(uint64_t rank) { return static_cast<int>(~rank); }
constexpr float ranked_logit(uint64_t rank) { return value_of(static_cast<uint32_t>(rank >> 32)); }

/// The experts that `route` chooses among, and how many of them it chooses.
constexpr int routed_experts(const RouteArgs& args) {
  return static_cast<int>(args.logits.shape[1]) - args.shared;
}
constexpr int routed_choices(const RouteArgs& args) {
  return static_cast<int>(args.ids.shape[1]) - args.shared;
}

constexpr float route_bias(const RouteArgs& args, int expert) {
  return args.bias.rank > 0 ? *row_of<float>(args.bias, expert) : 0;
}
constexpr float route_scale(const RouteArgs& args, int expert) {
  return args.scales.rank > 0 ? *row_of<float>(args.scales, expert) : 1;
}

/// Entry `col` of an expert's bias. It is 0 without a bias, and for an id that names no expert.
constexpr float expert_bias(const TensorView& bias, int32_t id, int64_t col) {
  return bias.rank > 0 && has_index(bias, 0, id) ? row_of<float>(bias, id)[col] : 0;
}

struct GateOperands {
  float gate, up;
};

/// What the plain activation(gate) * up must be given to compute `swiglu`. That serves any alpha,
/// because g * sigmoid(alpha * g) = silu(alpha * g) / alpha.
constexpr GateOperands plain_operands(const Swiglu& swiglu, float gate, float up) {
  const float limit = swiglu.limit;
  return {swiglu.alpha * std::min(gate, limit),
          (std::max(std::min(up, limit), -limit) + swiglu.beta) / swiglu.alpha};
}

/// The activation of `expert_feed_forward`, where the first product cannot apply it.
struct ExpertGateArgs {
  const float* products;  ///< [tokens, used, 2 * cols], contiguous.
  float* out;             ///< [tokens, used, cols], contiguous.
  int64_t cols;
  TensorView ids;   ///< i32 [tokens, used].
  TensorView bias;  ///< Optional f32 [experts, 2 * cols].
  Activation activation;
  Swiglu swiglu;

  constexpr int64_t slots() const { return ids.shape[0] * ids.shape[1]; }
  constexpr int32_t id_of(int64_t slot) const {
    return row_of<int32_t>(ids, slot / ids.shape[1])[slot % ids.shape[1]];
  }

  /// From the two products of output `col`.
  constexpr GateOperands operands(int32_t id, int64_t col, float gate, float up) const {
    return plain_operands(swiglu, gate + expert_bias(bias, id, 2 * col),
                          up + expert_bias(bias, id, 2 * col + 1));
  }
};

/// The last step of `expert_feed_forward`.
struct ExpertSumArgs {
  const void* outputs;  ///< [tokens, used, cols], contiguous.
  TensorView weights;   ///< f32 [tokens, used].
  TensorView ids;       ///< i32 [tokens, used].
  int experts;
  TensorView y;  ///< [tokens, cols].
  bool accumulate;
  TensorView bias;  ///< Optional f32 [experts, cols].
  /// f32. On a GPU it may be bf16, if `cols` is a multiple of 8.
  DType outputs_type = DType::kF32;

  constexpr int32_t id_of(int64_t token, int64_t slot) const {
    return row_of<int32_t>(ids, token)[slot];
  }

  /// A slot without an expert has outputs of zero, and a weight that may be NaN.
  constexpr float weight(int64_t token, int64_t slot) const {
    const float given = row_of<float>(weights, token)[slot];
    const int32_t id = id_of(token, slot);
    return id >= 0 && id < experts ? given : 0;
  }
};

}  // namespace qmill
