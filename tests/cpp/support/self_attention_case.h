// A self-attention call on random data, and its check against double precision.
#pragma once

#include <gtest/gtest.h>

#include <iosfwd>
#include <optional>
#include <vector>

#include "qmill/self_attention.h"
#include "support/attention_rules.h"
#include "support/device_tensor.h"
#include "support/kv_pages.h"
#include "support/random.h"

namespace qmill::test {

struct TestSequence {
  int length;  ///< Counting the new tokens.
  int tokens = 1;
  /// Its first `shared_pages` pages are those of the earlier sequence `like`. They hold no new
  /// token of either.
  int shared_pages = 0;
  int like = 0;
};

struct SelfAttentionSpec {
  std::vector<TestSequence> sequences{};
  bool ragged = true;
  int heads = 4;
  int kv_heads = 2;
  int head_dim = 64;
  KvType cache_type = KvType::kF16;
  std::optional<KvType> value_type{};  ///< If it is not that of the keys.
  float fixed_scale = 0;
  DType row_type = DType::kF16;  ///< Of `qkv` and `out`.
  Placement placement{};         ///< Likewise.
  int spare_rows = 0;            ///< After the last sequence's.
  int rope_width = -1;           ///< The whole head if negative.
  RopePairing pairing = RopePairing::kHalves;
  bool query_norm = false;
  bool key_norm = false;
  bool value_norm = false;
  RowHeads row_heads = RowHeads::kQkv;
  float rope_amplitude = 1;
  bool hadamard = false;
  RulesSpec rules{};
  bool settled = false;
  bool finds_prefixes = false;  ///< Whether the call gets `shared_prefixes`.
  int max_new_tokens = 0;
  AttentionPath path = AttentionPath::kAuto;
  int min_pages = 0;    ///< Columns that the page table has at least.
  int check_every = 1;  ///< The other rows are only checked to be finite.
};

std::ostream& operator<<(std::ostream& out, const SelfAttentionSpec& spec);

/// Pages are shuffled. Whatever the call must not use is NaN, or a wild page number.
class SelfAttentionCase {
 public:
  SelfAttentionCase(Context& ctx, SelfAttentionSpec spec, uint64_t seed = 1);

  /// May be changed before `run`.
  SelfAttentionArgs args;

  Workspace workspace() const { return workspace_.workspace(); }
  void run() { self_attention(ctx_, args, workspace()); }

  /// Takes the cache as it now is for the past, and has each sequence bring its tokens again.
  void advance();

  /// Whether the output is right, and the cache has the new tokens and is otherwise unchanged.
  testing::AssertionResult matches() const;

  std::vector<double> output() const { return out_.download(); }
  DeviceTensor& lengths() { return lengths_; }
  DeviceTensor& page_table() { return page_table_; }
  DeviceTensor& row_starts() { return row_starts_; }
  DeviceTensor& shared_prefixes() { return shared_prefixes_; }

  /// Gives `shared_prefixes` what `find_shared_prefixes` finds, and returns the keys that it
  /// spares.
  int64_t find_prefixes();

 private:
  struct Token {
    int row, sequence, index, position;
  };

  SelfAttentionArgs make_args() const;
  /// Counted in heads.
  int64_t slot(int sequence, int kv_head, int position) const;
  TestPages random_past(KvType type);
  std::vector<Token> new_tokens() const;
  Head head_of(const Token& token, int head) const;
  Head prepared(const Token& token, int head, const std::vector<double>& norm) const;
  testing::AssertionResult cache_matches(const std::vector<double>& cache, bool keys) const;

  Context& ctx_;
  SelfAttentionSpec spec_;
  Random random_;
  int rows_, columns_, pages_;
  std::vector<double> host_table_, host_qkv_;
  TestPages keys_, values_;
  std::vector<double> host_keys_, host_values_;
  AttentionRules rules_;
  std::vector<double> host_query_norm_, host_key_norm_, host_value_norm_;
  DeviceTensor qkv_, out_, lengths_, page_table_, row_starts_, shared_prefixes_;
  DeviceTensor frequencies_, query_norm_, key_norm_, value_norm_;
  GuardedBuffer workspace_;
};

}  // namespace qmill::test
