// Random masks and score modifiers, as an op's arguments and in double precision.
#pragma once

#include <gtest/gtest.h>

#include <iosfwd>
#include <list>
#include <optional>
#include <vector>

#include "qmill/attention.h"
#include "support/attention_reference.h"
#include "support/device_tensor.h"
#include "support/random.h"

namespace qmill::test {

struct RulesSpec {
  std::optional<float> scale{};
  int window = 0;
  int sink_tokens = 0;
  BlockSparsity blocks{};
  float soft_cap = 0;
  bool alibi = false;
  bool sink_logits = false;
  int relative_radius = 0;
  bool bias = false;
  bool keep = false;
  DType table_type = DType::kF32;
  bool broadcast = false;  ///< Whether the bias is one for all heads, and the mask for all queries.

  static RulesSpec random(Random& random, bool causal);
};

std::ostream& operator<<(std::ostream& out, const RulesSpec& spec);

/// The extents of the tensors that have an entry for each score.
struct RulesShape {
  int sequences, heads, queries, keys;
};

struct TestQuery {
  int sequence, head, token, position;
};

class AttentionRules {
 public:
  AttentionRules(Context& ctx, const RulesSpec& spec, bool causal, RulesShape shape,
                 Random& random);

  AttentionMask mask;
  AttentionScores scores;

  /// The score of a scaled dot product, or minus infinity if the key is hidden.
  double score(const TestQuery& query, int key, double product) const;

  /// The score of the key without a value, or minus infinity if there is none.
  double sink(const TestQuery& query) const {
    return spec_.sink_logits ? sinks_[query.head] : -INFINITY;
  }

  template <class Key, class Value>
  AttentionResult attend(const TestQuery& query, const Head& q, int keys, size_t value_dim, Key key,
                         Value value) const {
    return test::attend(
        q, keys, spec_.scale.value_or(1 / std::sqrt(q.size())), value_dim, key, value,
        [&](int j, double product) { return score(query, j, product); }, sink(query));
  }

 private:
  bool sees(const TestQuery& query, int key) const;
  static size_t entry(const TensorView& table, const TestQuery& query, int key);

  RulesSpec spec_;
  bool causal_;
  int heads_;
  std::vector<double> slopes_, sinks_, relative_, bias_, keep_;
  std::list<DeviceTensor> tensors_;
};

/// Bounds what fp32 arithmetic, sines and exponentials add to a relative error.
inline constexpr double kFloatError = 2e-6;

/// The error of rounding `value` to `type`, subnormal results included.
double rounding_error(DType type, double value);

/// Whether `out`, of `type`, is `expected` if the channels of the query and the weights have a
/// relative error of `unit`.
testing::AssertionResult within(const double* out, const AttentionResult& expected, double unit,
                                DType type);

}  // namespace qmill::test
