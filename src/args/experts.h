// What the back ends need of the expert ops, beyond their public arguments.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/float_key.h"
#include "base/integer.h"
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
  TensorView y;          ///< [tokens, cols].
  bool accumulate;
};

}  // namespace qmill
