// An attention call as the kernels of both back ends see it, whichever op it came through.
#pragma once

#include <cfloat>

#include "args/self_attention.h"
#include "plan/attention/rows.h"
#include "plan/attention/rules.h"

namespace qmill::attn {

struct Problem {
  HeadRows queries;
  HeadRows keys;
  HeadRows values;
  HeadRows out;
  Batch batch;
  int group;  ///< The query heads of one KV head.
  Visibility visibility;
  HeadRows log_sum_exp;  ///< Heads of one f32, or without data.
  Scoring scoring;

  static Problem of(const AttentionArgs& args);
  /// Its queries are those of `qkv`, which are not yet normed or rotated.
  static Problem of(const SelfAttentionArgs& args);

  /// Ends the softmax of a query whose weights 2^(exponent - `max`) add up to `sum`. Writes the
  /// log-sum-exp if `report`, and returns the factor that normalizes those weights.
  QMILL_HOST_DEVICE float finish(int outer, int token, int head, float max, float sum,
                                 bool report) const {
    float shrink = 1;
    if (scoring.sink_logits != nullptr) {
      const float sink = scoring.sink_logits[head] * kLog2E;
      const float previous = max;
      max = std::max(max, sink);
      shrink = std::exp2(previous - max);
      sum = sum * shrink + std::exp2(sink - max);
    }
    if (report && log_sum_exp.data != nullptr) {
      *reinterpret_cast<float*>(log_sum_exp.row(outer, token, head)) =
          (max + std::log2(sum)) * std::numbers::ln2_v<float>;
    }
    return sum == 0 ? 0 : shrink / sum;
  }
};

}  // namespace qmill::attn
