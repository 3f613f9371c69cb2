// An attention call on random data, and its check against double precision.
#pragma once

#include <gtest/gtest.h>

#include <iosfwd>
#include <optional>
#include <vector>

#include "qmill/attention.h"
#include "support/attention_rules.h"

namespace qmill::test {

enum class Bounds : uint8_t { kNone, kLengths, kStarts };

struct Lengths {
  int queries;
  int keys;
};

struct AttentionSpec {
  std::vector<Lengths> sequences{};  ///< They may differ only on a side that has bounds.
  int heads = 2;
  int kv_heads = 2;
  int head_dim = 64;
  int value_dim = 0;  ///< `head_dim` if 0.
  DType type = DType::kF16;
  std::optional<DType> out_type{};
  bool causal = false;
  RulesSpec rules{};
  Bounds query_bounds = Bounds::kNone;
  Bounds key_bounds = Bounds::kNone;
  int spare_keys = 0;  ///< With lengths, the padding after the longest sequence's keys.
  Placement placement{};
  AttentionPath path = AttentionPath::kAuto;
  int check_every = 1;  ///< The other queries are only checked to be finite.
};

std::ostream& operator<<(std::ostream& out, const AttentionSpec& spec);

/// Tokens past a sequence's length are NaN.
class AttentionCase {
 public:
  AttentionCase(Context& ctx, AttentionSpec spec, uint64_t seed = 1);

  /// May be changed before `run`.
  AttentionArgs args;

  void run();
  testing::AssertionResult matches() const;
  std::vector<double> output() const { return out_.download(); }

 private:
  /// The queries or the keys.
  struct Side {
    Side(Context& ctx, const AttentionSpec& spec, Bounds kind, int Lengths::*member, int spare = 0);

    std::vector<int64_t> shape(std::initializer_list<int64_t> inner) const;
    SequenceBounds bounds() const;

    Bounds kind;
    std::vector<int> lengths;
    int padded;                  ///< The tokens of each sequence, unless they lie end to end.
    std::vector<double> starts;  ///< In tokens of the whole tensor, padding included.
    DeviceTensor tensor;
  };

  std::vector<double> random_heads(const Side& side, int64_t width);
  testing::AssertionResult query_matches(const TestQuery& query, const double* out,
                                         double log_sum_exp) const;

  Context& ctx_;
  AttentionSpec spec_;
  Random random_;
  Side queries_, keys_;
  std::vector<double> host_q_, host_k_, host_v_;
  DeviceTensor q_, k_, v_, out_, log_sum_exp_;
  AttentionRules rules_;
  std::optional<GuardedBuffer> workspace_;
};

}  // namespace qmill::test
