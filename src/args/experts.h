// What the back ends need of the expert ops, beyond their public arguments.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/float_key.h"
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

/// The last step of `expert_feed_forward`.
struct ExpertSumArgs {
  const float* outputs;  ///< [tokens, used, cols], contiguous.
  TensorView weights;    ///< f32 [tokens, used].
  TensorView ids;        ///< i32 [tokens, used].
  int experts;
  TensorView y;  ///< [tokens, cols].
  bool accumulate;

  /// A slot without an expert has outputs of zero, and a weight that may be NaN.
  constexpr float weight(int64_t token, int64_t slot) const {
    const float given = row_of<float>(weights, token)[slot];
    const int32_t id = row_of<int32_t>(ids, token)[slot];
    return id >= 0 && id < experts ? given : 0;
  }
};

}  // namespace qmill
