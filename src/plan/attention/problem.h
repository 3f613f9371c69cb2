// An attention call as the kernels of both back ends see it, whichever op it came through.
#pragma once

#include <cfloat>
#include <functional>

#include "plan/attention/rows.h"
#include "plan/attention/rules.h"
#include "qmill/prepare_qkv.h"
#include "qmill/self_attention.h"
#include "qmill/unfused.h"

namespace qmill::attn {

struct Problem {
  HeadRows queries;
  HeadRows keys;
  HeadRows values;
  HeadRows out;
  Batch batch;
  bool prepares;     ///< Whether the queries are those of `qkv`, before their norm and RoPE.
  bool appends;      ///< Whether `qkv` also has keys and values to append to the cache.
  int group;         ///< The query heads of one KV head.
  int value_offset;  ///< How many heads after its key a value lies in a row of `qkv`.
  Visibility visibility;
  HeadRows log_sum_exp;  ///< One f32 for each head. Its data is null if it is not wanted.
  Scoring scoring;

  static Problem of(const AttentionArgs& args);
  /// Its queries are those of `qkv`, which are not yet normed or rotated.
  static Problem of(const SelfAttentionArgs& args);
  /// Its queries are those of `qkv` too. Without a cache, `keys` holds only the number of heads.
  static Problem of(const PrepareQkvArgs& args);
  /// Its queries are the rows of dot products, and it has no keys or values.
  static Problem of(const SoftmaxArgs& args);

  // The rows of a [batch, heads, queries, keys] matrix of scores.
  constexpr int64_t score_rows() const { return int64_t{batch.sequences} * out.heads * out.tokens; }
  constexpr Query query_of_row(uint64_t row) const {
    const uint64_t matrix = row / out.tokens;
    return batch.sequence(static_cast<int>(matrix / out.heads))
        .query(static_cast<int>(matrix % out.heads), static_cast<int>(row % out.tokens));
  }

  /// Ends the softmax of a query whose weights 2^(exponent - `max`) add up to `sum`. Writes the
  /// log-sum-exp if `report`, and returns the factor that normalizes those weights.
  template <class Divide = std::divides<>>
  QMILL_HOST_DEVICE float finish(int outer, int token, int head, float max, float sum, bool report,
                                 Divide divide = {}) const {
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
          rescale_score(max + std::log2(sum), std::numbers::ln2_v<float>);
    }
    return sum == 0 ? 0 : divide(shrink, sum);
  }
};

}  // namespace qmill::attn
