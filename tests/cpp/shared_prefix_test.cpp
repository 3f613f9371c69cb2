// Decoding with `shared_prefixes`, and the choice of the sequences that read a prefix together.
#include <numeric>

#include "qmill/self_attention.h"
#include "support/device_test.h"
#include "support/random_cases.h"
#include "support/self_attention_case.h"

namespace qmill::test {
namespace {

/// `count` sequences that start with the same `pages` pages, and go on for different lengths.
SelfAttentionSpec on_one_prefix(int count, int pages, SelfAttentionSpec spec = {}) {
  spec.ragged = false;
  spec.finds_prefixes = true;
  for (int s = 0; s < count; ++s) {
    spec.sequences.push_back(
        {.length = pages * kPageTokens + 1 + s * 37 % 150, .shared_pages = s > 0 ? pages : 0});
  }
  return spec;
}

/// A forest of prefixes, with padding and sequences that share nothing in between.
std::vector<TestSequence> random_forest(Random& random, int count, int most_pages) {
  std::vector<TestSequence> sequences;
  for (int s = 0; s < count; ++s) {
    TestSequence sequence{.length = 0, .like = random.count(0, std::max(s - 1, 0))};
    const int whole = s > 0 ? std::max(sequences[sequence.like].length - 1, 0) / kPageTokens : 0;
    if (s == 0 || random.count(0, 9) > 0) {
      sequence.shared_pages = random.pick({whole, whole, random.count(0, whole), 0});
      const int own = sequence.shared_pages == 0 ? most_pages : random.pick({0, 0, 1, 9});
      sequence.length =
          (sequence.shared_pages + random.count(own / 2, own)) * kPageTokens + random.count(1, 64);
    }
    sequences.push_back(sequence);
  }
  return sequences;
}

class SharedPrefixes : public DeviceTest {
 protected:
  testing::AssertionResult matches(const SelfAttentionSpec& spec, uint64_t seed = 1) {
    SelfAttentionCase call(ctx(), spec, seed);
    call.run();
    return call.matches();
  }
};
QMILL_TEST_ON_EVERY_DEVICE(SharedPrefixes);

TEST_P(SharedPrefixes, AnyCountOfSequencesMatches) {
  for (const int count : {2, 3, 8, 16, 17, 33, 70})
    EXPECT_TRUE(matches(on_one_prefix(count, 12, {.heads = 8, .head_dim = 16})));
}

TEST_P(SharedPrefixes, EveryTypeOfCacheAndHeadSizeMatches) {
  for (const KvType type : kKvTypes) {
    for (const int head_dim : {64, 128, 256}) {
      EXPECT_TRUE(matches(on_one_prefix(5, 11,
                                        {.heads = 5,
                                         .kv_heads = 1,
                                         .head_dim = head_dim,
                                         .cache_type = type,
                                         .query_norm = true,
                                         .rules = {.soft_cap = 20, .sink_logits = true}})));
    }
  }
}

TEST_P(SharedPrefixes, RandomForestsMatch) {
  int64_t spared = 0;
  for_random_cases(40, [&](Random& random, uint64_t seed) {
    const int count = random.pick({random.count(1, 6), random.count(2, 40)});
    SelfAttentionSpec spec{
        .sequences = random_forest(random, count, count > 6 ? 10 : 24),
        .ragged = false,
        .kv_heads = random.count(1, 2),
        .head_dim = count > 6 ? 16 : random.pick({64, 128, random.count(2, 300)}),
        .cache_type = random.pick(kKvTypes),
        .row_type = random.pick({DType::kF16, DType::kBF16, DType::kF32}),
        .placement = {random.pick({0, 1}), random.pick({0, 3})},
        .query_norm = random.coin(),
        .row_heads = random.pick({RowHeads::kQkv, RowHeads::kQk, RowHeads::kQ}),
        .rules = random.count(0, 3) == 0 ? RulesSpec::random(random, true) : RulesSpec{},
        .settled = random.coin(),
        .finds_prefixes = true};
    spec.heads = spec.kv_heads * random.count(1, 9);
    spec.rules.bias = spec.rules.keep = false;  // They would be large.
    SelfAttentionCase call(ctx(), spec, seed);
    spared += call.find_prefixes();
    call.run();
    EXPECT_TRUE(call.matches());
  });
  EXPECT_GT(spared, 0);
}

TEST_P(SharedPrefixes, OneGraphServesAnyTableAndGrowingLengths) {
  SelfAttentionCase call(ctx(), on_one_prefix(6, 9, {.settled = true, .min_pages = 12}));
  const Graph graph(ctx(), [&] { call.run(); });
  for (int step = 0; step < 4; ++step, call.advance()) {
    if (step == 2)
      call.shared_prefixes().upload(std::vector<double>(size_t{kSharedPrefixRows} * 6));
    if (step == 3) call.find_prefixes();
    graph.replay(ctx());
    ASSERT_TRUE(call.matches()) << "step " << step;
  }
}

TEST_P(SharedPrefixes, RepeatsBitForBit) {
  SelfAttentionCase call(ctx(), on_one_prefix(20, 40, {.heads = 8}));
  call.run();
  const std::vector<double> first = call.output();
  for (int i = 0; i < 20; ++i) {
    call.run();
    ASSERT_EQ(call.output(), first);
  }
}

// A member's own entries for the prefix are wild, so its result is right only if it was never read
// through them.
TEST_P(SharedPrefixes, AGpuReadsThePrefixThroughOneMember) {
  if (!device().is_cuda()) GTEST_SKIP() << "the CPU reads each sequence's own pages";
  SelfAttentionCase call(ctx(), on_one_prefix(2, 10));
  const std::vector<double> members = call.shared_prefixes().download();
  std::vector<double> table = call.page_table().download();
  const auto second = static_cast<int>(members[2 * 2 + 1]);
  std::fill_n(table.begin() + second * std::ssize(table) / 2, 10, -1);
  call.page_table().upload(table);
  call.run();
  EXPECT_TRUE(call.matches());
}

TEST_P(SharedPrefixes, AWrongTableTouchesNothingElse) {
  for_random_cases(20, [&](Random& random, uint64_t seed) {
    SelfAttentionCase call(ctx(), on_one_prefix(7, 5), seed);
    std::vector<double> table = call.shared_prefixes().download();
    for (double& word : table)
      word = random.pick<double>({word, word, -1, 1.0 * random.count(0, 8), 64, 1 << 30});
    table.back() = 1;  // No prefix has this length.
    call.shared_prefixes().upload(table);
    if (device().is_cuda()) {
      call.run();  // The guards around each tensor are checked at the end of the scope.
    } else {
      EXPECT_THAT([&] { call.run(); }, Rejects("shared_prefixes does not describe"));
    }
  });
}

TEST_P(SharedPrefixes, RejectsWrongArgumentsByName) {
  SelfAttentionCase call(ctx(), on_one_prefix(3, 4));
  SelfAttentionArgs args = call.args;
  const auto run = [&] { self_attention(ctx(), args, call.workspace()); };
  args.batch.shared_prefixes.shape[1] = 2;
  EXPECT_THAT(run, Rejects("batch.shared_prefixes is"));
  args.batch.row_starts = call.row_starts().view();
  EXPECT_THAT(run, Rejects("cannot go with row_starts"));
}

/// What `find_shared_prefixes` spares sequences with these pages, and one token after them.
int64_t spared_keys(const std::vector<std::vector<int32_t>>& pages, int extra_tokens = 1) {
  constexpr int64_t kColumns = 200;
  const int64_t count = std::ssize(pages);
  std::vector<int32_t> table(count * kColumns), lengths, out(count * kSharedPrefixRows);
  for (int64_t s = 0; s < count; ++s) {
    std::ranges::copy(pages[s], table.begin() + s * kColumns);
    lengths.push_back(static_cast<int>(pages[s].size()) * kPageTokens + extra_tokens);
  }
  const auto view = [](std::vector<int32_t>& words, std::initializer_list<int64_t> shape) {
    return TensorView::contiguous(words.data(), DType::kI32, Device::cpu(), shape);
  };
  return find_shared_prefixes(view(table, {count, kColumns}), view(lengths, {count}),
                              view(out, {kSharedPrefixRows, count}));
}

/// `count` pages from `first` on, after those of `before`.
std::vector<int32_t> pages_from(int first, int count, std::vector<int32_t> before = {}) {
  before.resize(before.size() + count);
  std::iota(before.end() - count, before.end(), first);
  return before;
}

TEST(FindSharedPrefixes, SparesEachReadingButOneInSixteen) {
  const std::vector<int32_t> prefix = pages_from(0, 100);
  EXPECT_EQ(spared_keys(std::vector(16, prefix)), 15 * 6400);
  EXPECT_EQ(spared_keys(std::vector(64, prefix)), 60 * 6400);
  EXPECT_EQ(spared_keys({prefix, pages_from(500, 100), prefix}), 6400);
  EXPECT_EQ(spared_keys({prefix, pages_from(500, 100)}), 0);
  EXPECT_EQ(spared_keys({prefix}), 0);
}

TEST(FindSharedPrefixes, NeverSharesThePageOfTheNewestToken) {
  EXPECT_EQ(spared_keys(std::vector(2, pages_from(0, 100)), 0), 99 * kPageTokens);
}

TEST(FindSharedPrefixes, PrefersLongBranchesToAShortTrunk) {
  const std::vector<int32_t> trunk = pages_from(0, 10);
  const std::vector<int32_t> left = pages_from(100, 90, trunk), right = pages_from(300, 90, trunk);
  EXPECT_EQ(spared_keys({left, right, left, right}), 2 * 6400);
}

TEST(FindSharedPrefixes, RejectsALengthBeyondThePageTable) {
  EXPECT_THAT([] { spared_keys({pages_from(0, 200)}); }, Rejects("room for 12800"));
}

}  // namespace
}  // namespace qmill::test
