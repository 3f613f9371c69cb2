#include "qmill/self_attention.h"

#include "cpu/attention/attention.h"
#include "runtime/context_state.h"
#include "support/attention_fixture.h"
#include "support/device_rope.h"
#include "support/random_cases.h"
#include "support/self_attention_case.h"

namespace qmill::test {
namespace {

class SelfAttention : public AttentionFixture {
 protected:
  static bool ragged() { return !GetParam().decodes; }

  static SelfAttentionSpec adapted(SelfAttentionSpec spec) {
    spec.ragged = ragged();
    spec.path = GetParam().path;
    if (spec.path == AttentionPath::kWgmma && is_quantized(spec.cache_type))
      spec.path = AttentionPath::kAuto;
    if (spec.ragged) return spec;
    spec.spare_rows = 0;
    for (TestSequence& sequence : spec.sequences) sequence.tokens = 1;
    return spec;
  }

  testing::AssertionResult matches(const SelfAttentionSpec& spec, uint64_t seed = 1) {
    SelfAttentionCase call(ctx(), adapted(spec), seed);
    call.run();
    return call.matches();
  }
};

INSTANTIATE_TEST_SUITE_P(
    , SelfAttention,
    testing::ValuesIn(std::vector<AttentionKernel>{
        {.name = "cpu_decode", .device = Device::cpu(), .decodes = true},
        {.name = "cpu_prefill", .device = Device::cpu()},
        {.name = "cuda_decode", .device = Device::cuda(), .decodes = true},
        {.name = "cuda_mixed", .device = Device::cuda()},
        {.name = "cuda_mma", .device = Device::cuda(), .path = AttentionPath::kMma},
        {.name = "cuda_wgmma", .device = Device::cuda(), .path = AttentionPath::kWgmma}}),
    AttentionFixture::name);

TEST_P(SelfAttention, WholePromptsMatchAtTileEdges) {
  for (const int head_dim : {64, 128}) {
    for (const int length : {1, 2, 15, 16, 17, 33, 63, 64, 65, 127, 128, 129, 256, 257, 513}) {
      EXPECT_TRUE(matches({.sequences = {{length, length}},
                           .head_dim = head_dim,
                           .check_every = length < 100 ? 1 : 7}));
    }
  }
}

TEST_P(SelfAttention, ChunksSeeTheirPast) {
  for (const KvType type : {KvType::kF16, KvType::kBF16}) {
    EXPECT_TRUE(matches({.sequences = {{300, 70}, {192, 64}, {130, 3}, {1000, 2}},
                         .head_dim = 128,
                         .cache_type = type,
                         .row_type = cache_dtype(type)}));
  }
}

TEST_P(SelfAttention, LongSequencesMatch) {
  for (const int head_dim : {64, 128, 256, 512}) {
    EXPECT_TRUE(
        matches({.sequences = {{5000, 2}}, .heads = 3, .kv_heads = 1, .head_dim = head_dim}));
  }
  EXPECT_TRUE(matches(
      {.sequences = {{9000, 2}, {7, 2}, {700}}, .heads = 8, .kv_heads = 4, .head_dim = 72}));
}

TEST_P(SelfAttention, EachCountOfAFewTokensMatches) {
  constexpr int kGroups[] = {4, 1, 8, 3, 5};
  for (int tokens = 1; tokens <= 17; ++tokens) {
    for (const int head_dim : {40, 72, 136}) {
      const int count = tokens + head_dim;
      // The second sequence's tokens straddle two pages, and the third is long enough to split.
      EXPECT_TRUE(matches({.sequences = {{tokens, tokens}, {65, tokens}, {530, (tokens + 1) / 2}},
                           .heads = kGroups[count % std::size(kGroups)],
                           .kv_heads = 1,
                           .head_dim = head_dim,
                           .cache_type = kKvTypes.begin()[count / 2 % std::size(kKvTypes)],
                           .max_new_tokens = tokens}));
    }
  }
}

// On an H100 the long sequences' splits go to blocks that have a short sequence as well.
TEST_P(SelfAttention, LongSequencesAmongManyShortOnesMatch) {
  for (const int count : {9, 40, 100}) {
    SelfAttentionSpec spec{.heads = 8, .kv_heads = 4, .head_dim = 8, .max_new_tokens = 6};
    for (int s = 0; s < count; ++s) spec.sequences.push_back({s % 7 * 15, 1 + s % 6});
    spec.sequences[2].length = 6000;
    spec.sequences[count - 2].length = 9000;
    EXPECT_TRUE(matches(spec));
  }
}

// On an H100 these take small blocks, and the long sequence is split.
TEST_P(SelfAttention, LargeBatchesOfOneTokenMatch) {
  for (const int head_dim : {64, 128, 256}) {
    for (const KvType type : kKvTypes) {
      SelfAttentionSpec spec{.heads = 24,
                             .kv_heads = 8,
                             .head_dim = head_dim,
                             .cache_type = type,
                             .row_type = type == KvType::kF16 ? DType::kF16 : DType::kBF16,
                             .settled = head_dim == 128,
                             .max_new_tokens = 1,
                             .check_every = 3};
      for (int s = 0; s < 36; ++s) spec.sequences.push_back({1 + s % 8 * s / 2, 1});
      spec.sequences[3].length = 1200;
      EXPECT_TRUE(matches(spec));
    }
  }
}

// With more KV heads than half an H100's multiprocessors, one block walks all keys of each.
TEST_P(SelfAttention, LongSequencesThatStayWholeMatch) {
  for (const KvType type : {KvType::kF16, KvType::kInt8}) {
    EXPECT_TRUE(matches({.sequences = {{ragged() ? 1700 : 6500, 16}},
                         .heads = (ragged() ? 3 : 1) * 67,
                         .kv_heads = 67,
                         .head_dim = 8,
                         .cache_type = type,
                         .check_every = 15}));
  }
}

TEST_P(SelfAttention, LargeBatchesOfAFewTokensMatch) {
  for (const int tokens : {3, 12}) {
    SelfAttentionSpec spec{
        .heads = 32, .kv_heads = 4, .head_dim = 8, .max_new_tokens = tokens, .check_every = 5};
    for (int s = 0; s < 40; ++s) spec.sequences.push_back({12 + 9 * s, s % 9 == 0 ? 1 : tokens});
    EXPECT_TRUE(matches(spec));
  }
}

TEST_P(SelfAttention, RandomStepsOfAFewTokensMatch) {
  for_random_cases(30, [&](Random& random, uint64_t seed) {
    const int most = random.pick({2, 4, 16, random.count(1, 16), 40});
    const int sequences = random.pick({1, random.count(2, 6), random.count(2, 70)});
    SelfAttentionSpec spec{
        .kv_heads = random.count(1, 2),
        .head_dim = sequences > 6 ? 16 : random.pick({64, 128, random.count(2, kMaxHeadDim)}),
        .cache_type = random.pick(kKvTypes),
        .spare_rows = random.count(0, 2),
        .query_norm = random.coin(),
        .key_norm = random.coin(),
        .rules = random.coin() ? RulesSpec::random(random, true) : RulesSpec{},
        .settled = random.coin(),
        .max_new_tokens = random.pick({0, most}),
        .check_every = ragged() ? 5 : 1};
    spec.heads = spec.kv_heads * random.count(1, 9);
    spec.row_heads = random.pick({RowHeads::kQkv, RowHeads::kQk, RowHeads::kQ});
    if (sequences > 6) spec.rules.bias = spec.rules.keep = false;  // They would be large.
    for (int s = 0; s < sequences; ++s) {
      const int tokens = random.pick({most, random.count(0, most)});
      const bool is_long = random.count(0, sequences) < 2;
      const int length = tokens + random.count(0, is_long ? 3000 : 80);
      spec.sequences.push_back({random.count(0, 9) == 0 ? 0 : length, tokens});
    }
    EXPECT_TRUE(matches(spec, seed));
  });
}

TEST_P(SelfAttention, TheHadamardTransformMixesQueriesAndKeys) {
  for (const RopePairing pairing : {RopePairing::kHalves, RopePairing::kAdjacent}) {
    for (const auto& [head_dim, width] : {std::pair{64, 64},
                                          {128, 128},
                                          {256, 256},
                                          {512, 512},
                                          {256, 128},
                                          {200, 192},
                                          {80, 80},
                                          {16, 6}}) {
      EXPECT_TRUE(matches({.sequences = {{90, 5}, {3, 3}},
                           .head_dim = head_dim,
                           .cache_type = KvType::kInt8,
                           .rope_width = width,
                           .pairing = pairing,
                           .hadamard = true}));
    }
  }
}

TEST_P(SelfAttention, AnyGroupRatioMatches) {
  for (const auto& [heads, kv_heads] :
       {std::pair{3, 3}, {9, 3}, {28, 4}, {24, 8}, {10, 1}, {64, 4}, {130, 1}}) {
    EXPECT_TRUE(matches({.sequences = {{600, 21}, {40, 40}},
                         .heads = heads,
                         .kv_heads = kv_heads,
                         .check_every = ragged() ? 5 : 1}));
  }
}

TEST_P(SelfAttention, AnyHeadSizeMatches) {
  for (const int head_dim : {1, 7, 8, 32, 72, 80, 96, 100, 129, 160, 256, 257, 300, 512}) {
    EXPECT_TRUE(matches({.sequences = {{150, 40}, {3, 3}},
                         .head_dim = head_dim,
                         .query_norm = true,
                         .key_norm = true,
                         .value_norm = true}));
  }
}

// The first sequence is split over blocks. The tokens of the second straddle two pages, and those
// of the third two tiles of keys.
TEST_P(SelfAttention, HeadsOf512MatchInEveryTypeOfCache) {
  for (const KvType type : kKvTypes) {
    for (const int tokens : {1, 3, 8, 9, 40}) {
      if (tokens > 1 && !ragged()) break;
      EXPECT_TRUE(matches({.sequences = {{700, (tokens + 1) / 2}, {65, tokens}, {49, tokens}, {1}},
                           .heads = tokens == 1 ? 16 : 3,
                           .kv_heads = 1,
                           .head_dim = 512,
                           .cache_type = type,
                           .row_type = type == KvType::kF16 ? DType::kF16 : DType::kBF16,
                           .settled = tokens % 2 == 1,
                           .max_new_tokens = tokens,
                           .check_every = tokens > 9 ? 3 : 1}));
    }
  }
}

// With so many query heads, one block of an H100 walks all the keys, in more than one run of steps.
TEST_P(SelfAttention, HeadsOf512ThatStayWholeMatch) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU splits sequences";
  for (const KvType type : {KvType::kF16, KvType::kFp8}) {
    EXPECT_TRUE(matches({.sequences = {{1700, 8}},
                         .heads = (ragged() ? 1 : 8) * 67,
                         .kv_heads = 1,
                         .head_dim = 512,
                         .cache_type = type,
                         .check_every = 7}));
  }
}

TEST_P(SelfAttention, RowsWithoutValuesOrWithQueriesAloneMatch) {
  for (const RowHeads heads : {RowHeads::kQk, RowHeads::kQ}) {
    for (const KvType type : {KvType::kF16, KvType::kInt8}) {
      for (const int head_dim : {72, 512}) {
        EXPECT_TRUE(matches({.sequences = {{400, 2}, {0, 1}, {70, 20}, {1}},
                             .head_dim = head_dim,
                             .cache_type = type,
                             .spare_rows = 1,
                             .query_norm = true,
                             .key_norm = true,
                             .value_norm = true,
                             .row_heads = heads,
                             .rules = {.window = head_dim == 72 ? 50 : 0}}));
      }
    }
  }
}

TEST_P(SelfAttention, PaddingYieldsZerosAndLeavesTheCacheAlone) {
  for (const int promise : {0, 5}) {
    EXPECT_TRUE(matches({.sequences = {{0, 0}, {20, 5}, {0, 1}, {9, 0}, {0, 3}, {70, 1}, {0, 0}},
                         .spare_rows = 300,
                         .max_new_tokens = promise}));
  }
  EXPECT_TRUE(
      matches({.sequences = {{9, 0}, {0, 1}, {70, 1}}, .spare_rows = 2, .max_new_tokens = 1}));
  EXPECT_TRUE(matches({.sequences = {{0, 2}}}));
}

TEST_P(SelfAttention, MoreTilesThanMultiprocessorsMatch) {
  SelfAttentionSpec spec{
      .heads = 16, .kv_heads = 4, .head_dim = 72, .check_every = ragged() ? 23 : 1};
  for (int s = 0; s < 48; ++s) spec.sequences.push_back({40 + 7 * s, 1 + s % 6 * 7});
  EXPECT_TRUE(matches(spec));
}

TEST_P(SelfAttention, ScoresFarApartMatch) {
  EXPECT_TRUE(matches({.sequences = {{700, 9}}, .rules = {.scale = 3.0F}}));
}

TEST_P(SelfAttention, WindowsAndSinksMatch) {
  for (const auto& [window, sinks] : {std::pair{1, 0}, {4, 0}, {64, 4}, {200, 70}, {3000, 1}}) {
    EXPECT_TRUE(matches(
        {.sequences = {{4096, 3}, {300, 40}, {11}, {1}},
         .rules = {
             .window = window, .sink_tokens = sinks, .soft_cap = 20, .sink_logits = sinks == 4}}));
  }
}

TEST_P(SelfAttention, EachSinkCountsOnceInEveryTypeOfCache) {
  for (const KvType type : kKvTypes) {
    EXPECT_TRUE(matches({.sequences = {{1}, {4096, 2}},
                         .heads = 2,
                         .kv_heads = 1,
                         .cache_type = type,
                         .rules = {.window = 4, .sink_tokens = 4, .sink_logits = true}}));
    EXPECT_TRUE(matches({.sequences = {{1}, {4096, 2}},
                         .heads = 2,
                         .kv_heads = 1,
                         .cache_type = type,
                         .rules = {.sink_logits = true}}));
  }
}

TEST_P(SelfAttention, UnusedSlotsChangeNoBit) {
  for (const KvType type : kKvTypes) {
    const std::vector<TestSequence> sequences = {{17, 17}, {65, 65}};
    SelfAttentionCase call(ctx(), adapted({.sequences = sequences, .cache_type = type}));
    if (!ragged()) call.lengths().upload({1, 1});  // So that no token has a past.
    call.run();
    const std::vector<double> among_nans = call.output();
    for (const TensorView& pages : {call.args.cache.keys.data, call.args.cache.values.data}) {
      fill_bytes(ctx(), pages.data, 0, pages.elements() * size_of(pages.dtype));
    }
    call.run();
    EXPECT_EQ(call.output(), among_nans);
  }
}

TEST_P(SelfAttention, SeventyThousandTokensMatch) {
  EXPECT_TRUE(matches({.sequences = {{70000, 70000}},
                       .heads = 1,
                       .kv_heads = 1,
                       .head_dim = 8,
                       .rules = {.window = 3},
                       .check_every = ragged() ? 6999 : 1}));
}

TEST_P(SelfAttention, PagesBehindTheWindowAreNotNeeded) {
  // The first token's window begins with the sixth page.
  const int length = 5 * kPageTokens + 69 + (ragged() ? 9 : 1);
  for (const bool stale : {false, true}) {
    SelfAttentionCase call(
        ctx(), adapted({.sequences = {{length, 9}}, .rules = {.window = 70, .sink_tokens = 4}}));
    std::vector<double> table = call.page_table().download();
    int page_of_nans = 0;
    while (std::ranges::count(table, page_of_nans) > 0) ++page_of_nans;
    std::fill(&table[1], &table[5], stale ? page_of_nans : -1);
    call.page_table().upload(table);
    call.run();
    EXPECT_TRUE(call.matches());
  }
}

TEST_P(SelfAttention, QuantizedCachesMatch) {
  for (const KvType type : {KvType::kInt8, KvType::kFp8, KvType::kNvfp4}) {
    for (const int head_dim : {64, 72, 128, 256}) {
      EXPECT_TRUE(matches({.sequences = {{1500, 2}, {81, 20}, {17}},
                           .head_dim = head_dim,
                           .cache_type = type,
                           .row_type = DType::kBF16}));
    }
    EXPECT_TRUE(matches({.sequences = {{90, 9}},
                         .heads = 20,
                         .cache_type = KvType::kInt8,
                         .value_type = type,
                         .fixed_scale = 0.04F}));
  }
}

TEST_P(SelfAttention, ZerosStayExactInQuantizedCaches) {
  for (const KvType type : {KvType::kInt8, KvType::kFp8, KvType::kNvfp4}) {
    SelfAttentionCase call(ctx(),
                           adapted({.sequences = {{ragged() ? 20 : 1, 20}}, .cache_type = type}));
    fill_bytes(ctx(), call.args.qkv.data, 0, 2 * call.args.qkv.elements());
    call.run();
    EXPECT_THAT(call.output(), testing::Each(0.0));
  }
}

TEST_P(SelfAttention, RandomCallsMatch) {
  for_random_cases(60, [&](Random& random, uint64_t seed) {
    SelfAttentionSpec spec{
        .kv_heads = random.count(1, 3),
        .head_dim = random.pick({64, 128, random.count(2, kMaxHeadDim)}),
        .cache_type = random.pick({KvType::kF16, KvType::kBF16, KvType::kF16, KvType::kInt8,
                                   KvType::kFp8, KvType::kNvfp4}),
        .row_type = random.pick({DType::kF16, DType::kBF16, DType::kF32}),
        .placement = {random.pick({0, 0, 1}), random.pick({0, 3, 8})},
        .spare_rows = random.count(0, 2),
        .pairing = random.pick({RopePairing::kAdjacent, RopePairing::kHalves}),
        .query_norm = random.coin(),
        .key_norm = random.coin(),
        .value_norm = random.coin(),
        .row_heads = random.pick({RowHeads::kQkv, RowHeads::kQkv, RowHeads::kQk, RowHeads::kQ}),
        .rope_amplitude = random.pick({1.0F, 1.25F}),
        .rules = random.coin() ? RulesSpec::random(random, true) : RulesSpec{},
        .settled = random.coin(),
        .check_every = ragged() ? 3 : 1};
    spec.heads = spec.kv_heads * random.count(1, 9);
    spec.rope_width = random.pick({0, -1, 2 * random.count(1, spec.head_dim / 2)});
    for (int s = random.count(1, 4); s > 0; --s) {
      const int tokens = random.pick({1, random.count(1, 40)});
      spec.sequences.push_back({tokens + random.pick({0, random.count(0, 400)}), tokens});
    }
    spec.hadamard = is_quantized(spec.cache_type) && random.coin();
    EXPECT_TRUE(matches(spec, seed));
  });
}

TEST_P(SelfAttention, RepeatsBitForBit) {
  SelfAttentionCase call(ctx(), adapted({.sequences = {{3000, 20}, {100, 100}, {900}, {2000, 7}}}));
  call.run();
  const std::vector<double> first = call.output();
  for (int i = 0; i < 20; ++i) {
    call.run();
    ASSERT_EQ(call.output(), first);
  }
}

TEST_P(SelfAttention, OneGraphServesGrowingLengths) {
  SelfAttentionCase call(ctx(), adapted({.sequences = {{2, 2}, {62, 2}, {254, 2}},
                                         .head_dim = 128,
                                         .settled = true,
                                         .max_new_tokens = 2,
                                         .min_pages = 5}));
  const Graph graph(ctx(), [&] { call.run(); });
  for (int step = 0; step < 5; ++step, call.advance()) {
    graph.replay(ctx());
    ASSERT_TRUE(call.matches()) << "step " << step;
  }
}

TEST_P(SelfAttention, AnglesAreAccurateAtPositionOneMillion) {
  // Only the last page is real: the others all name the same page of zeros.
  constexpr int kLength = 1'000'001;
  constexpr int kDim = 8;
  constexpr int kTokens = 2;
  const int tokens = ragged() ? kTokens : 1;
  SelfAttentionCase call(
      ctx(),
      adapted({.sequences = {{kTokens, kTokens}}, .heads = 1, .kv_heads = 1, .head_dim = kDim}));
  const std::vector<double> zeros(2 * kPageTokens * kDim);
  const auto keys = DeviceTensor::of(ctx(), DType::kF16, {2, 1, kPageTokens, kDim}, zeros);
  const auto values = DeviceTensor::of(ctx(), DType::kF16, {2, 1, kPageTokens, kDim}, zeros);
  std::vector<double> table(ceil_div(kLength + 1, kPageTokens));
  table.back() = 1;
  const auto pages = DeviceTensor::of(ctx(), DType::kI32, {1, std::ssize(table)}, table);
  const auto qkv = DeviceTensor::of(ctx(), DType::kF32, {tokens, 3 * kDim},
                                    std::vector<double>(tokens * 3 * kDim, 1));
  call.lengths().upload({kLength + 1});
  call.args.qkv = qkv.view();
  call.args.cache = {{keys.view()}, {values.view()}, kDim};
  call.args.batch.page_table = pages.view();
  call.run();

  const Head expected = rotated(Head(kDim, 1), kLength, kDim, kRopeBase, false);
  const std::vector<double> cache = keys.download();
  for (int i = 0; i < kDim; ++i) {
    EXPECT_NEAR(cache[(kPageTokens + kLength % kPageTokens) * kDim + i], expected[i],
                unit_roundoff(DType::kF16) * std::abs(expected[i]) + 2e-6);
  }
}

TEST_P(SelfAttention, PagesBeyondFourBillionElementsMatch) {
  constexpr int64_t kPages = 17000;
  constexpr int kKvHeads = 32;
  constexpr int64_t kPageBytes = kKvHeads * kPageTokens * 128 * 2;
  // The values lie one page after the keys, in memory that is never touched elsewhere.
  if (free_memory(device()) < 1.1 * kPages * kPageBytes) GTEST_SKIP() << "needs 10 GB of memory";
  const Buffer pool(device(), (kPages + 1) * kPageBytes);

  SelfAttentionCase call(ctx(), adapted({.sequences = {{ragged() ? 5 : 1, 5}},
                                         .heads = kKvHeads,
                                         .kv_heads = kKvHeads,
                                         .head_dim = 128}));
  call.run();
  ASSERT_TRUE(call.matches());
  const std::vector<double> expected = call.output();
  fill_bytes(ctx(), call.args.out.data, 0xFF, 2 * expected.size());
  const TensorView pages = pool.view(DType::kF16, {kPages + 1, kKvHeads, kPageTokens, 128});
  call.args.cache = {{pages.slice(0, 0, kPages)}, {pages.slice(0, 1, kPages)}, 128};
  call.page_table().upload({kPages - 1, -1});
  call.run();
  EXPECT_EQ(call.output(), expected);
}

TEST_P(SelfAttention, InconsistentBatchesTouchNothingElse) {
  const auto expect_harmless = [&](const char* cpu_message, auto spoil) {
    SelfAttentionCase call(ctx(), adapted({.sequences = {{70, 4}, {5, 2}}}));
    spoil(call);
    if (device().is_cuda()) {
      call.run();  // The guards around each tensor are checked at the end of the scope.
    } else {
      EXPECT_THAT([&] { call.run(); }, Rejects(cpu_message));
    }
  };
  expect_harmless("room for 192", [](SelfAttentionCase& c) { c.lengths().upload({193, 5}); });
  expect_harmless("has -3 keys", [](SelfAttentionCase& c) { c.lengths().upload({70, -3}); });
  expect_harmless("names page 4", [](SelfAttentionCase& c) {
    c.page_table().upload({0, 4, 0, -2, 0, 0});
  });
  if (!ragged()) return;
  expect_harmless("its length is 3", [](SelfAttentionCase& c) { c.lengths().upload({3, 5}); });
  expect_harmless("brings 4 tokens, and max_new_tokens is 3",
                  [](SelfAttentionCase& c) { c.args.batch.max_new_tokens = 3; });
  expect_harmless("queries from 0 to 900", [](SelfAttentionCase& c) {
    c.row_starts().upload({0, 900, 6});
  });
  expect_harmless("queries from -5 to 4", [](SelfAttentionCase& c) {
    c.row_starts().upload({-5, 4, 2});
  });
}

class SelfAttentionDoor : public DeviceTest {};
QMILL_TEST_ON_EVERY_DEVICE(SelfAttentionDoor);

TEST_P(SelfAttentionDoor, NoTokensIsNoWork) {
  SelfAttentionCase call(ctx(), {.sequences = {{9, 0}}});
  call.run();
  EXPECT_TRUE(call.matches());
}

TEST_P(SelfAttentionDoor, AWorkspaceServesSmallerCalls) {
  const SelfAttentionCase large(ctx(), {.sequences = {{9, 9}, {5, 2}, {3, 1}}});
  for (const bool ragged : {false, true}) {
    SelfAttentionCase small(ctx(), {.sequences = {{900, 1}}, .ragged = ragged});
    self_attention(ctx(), small.args, large.workspace());
    EXPECT_TRUE(small.matches());
  }
}

TEST_P(SelfAttentionDoor, RejectsWrongArgumentsByName) {
  const SelfAttentionCase call(ctx(), {.sequences = {{9, 3}, {4, 1}}, .query_norm = true});
  const auto expect_rejected = [&](const char* message, auto spoil) {
    SelfAttentionArgs args = call.args;
    spoil(args);
    EXPECT_THAT([&] { self_attention(ctx(), args, call.workspace()); }, Rejects(message));
  };
  expect_rejected("head_dim is 513", [](auto& a) { a.cache.head_dim = 513; });
  expect_rejected("heads is 3", [](auto& a) { a.heads = 3; });
  expect_rejected("qkv is", [](auto& a) { a.heads = 2; });
  expect_rejected("qkv is", [](auto& a) { a.row_heads = RowHeads::kQk; });
  expect_rejected("norm.value_weight is", [](auto& a) { a.norm.value_weight = a.qkv; });
  expect_rejected("out is", [](auto& a) { a.out = a.out.slice(0, 0, 3); });
  expect_rejected("cache.keys is f32", [](auto& a) { a.cache.keys.data.dtype = DType::kF32; });
  expect_rejected("cache.values is bf16",
                  [](auto& a) { a.cache.values.data.dtype = DType::kBF16; });
  expect_rejected("must be contiguous", [](auto& a) { a.cache.keys.data.strides[1] *= 2; });
  expect_rejected("aligned to 16", [](auto& a) {
    a.cache.keys.data.data = static_cast<char*>(a.cache.keys.data.data) + 2;
  });
  expect_rejected("share their pages", [](auto& a) { a.cache.keys = a.cache.values; });
  expect_rejected("batch.lengths is", [](auto& a) { a.batch.row_starts = {}; });
  expect_rejected("batch.row_starts is", [](auto& a) { a.batch.row_starts.shape[0] = 2; });
  expect_rejected("max_new_tokens is -1", [](auto& a) { a.batch.max_new_tokens = -1; });
  expect_rejected("RoPE has 33 pairs", [](auto& a) { a.rope.frequencies.shape[0] = 33; });
  expect_rejected("is for a quantized cache", [](auto& a) { a.rope.hadamard = true; });
  expect_rejected("norm.query_weight is", [](auto& a) { a.norm.query_weight.shape[0] = 63; });
  expect_rejected("norm.eps is -1", [](auto& a) { a.norm.eps = -1; });
  expect_rejected("norm.eps is 0", [](auto& a) { a.norm.eps = 0; });
  expect_rejected("out overlaps qkv", [](auto& a) { a.out = a.qkv.slice(1, 0, a.out.shape[1]); });
  expect_rejected("scale is 0", [](auto& a) { a.scores.scale = 0; });
  expect_rejected("window is -1", [](auto& a) { a.mask.window = -1; });
  expect_rejected("needs a quantized type", [](auto& a) { a.cache.keys.fixed_scale = 1; });
  expect_rejected("only if both are quantized", [](auto& a) {
    a.cache.values.type = KvType::kBF16;
    a.cache.values.data.dtype = DType::kBF16;
  });
  EXPECT_THAT([&] { self_attention(ctx(), call.args, {}); }, Rejects("the workspace has 0 bytes"));
}

TEST(SelfAttentionOnCpu, PortableLoopsMatch) {
  Context ctx(Device::cpu(), 2);
  for (const KvType type : {KvType::kF16, KvType::kBF16}) {
    SelfAttentionCase call(ctx, {.sequences = {{131, 9}, {1}},
                                 .heads = 6,
                                 .head_dim = 100,
                                 .cache_type = type,
                                 .row_type = DType::kF32});
    cpu::attention(*ctx.state().pool, attn::Problem::of(call.args),
                   attn::Preparation::of(call.args), call.workspace(), cpu::Isa::kPortable);
    EXPECT_TRUE(call.matches());
  }
}

}  // namespace
}  // namespace qmill::test
