#include "qmill/attention.h"

#include <cmath>
#include <tuple>

#include "support/attention_case.h"
#include "support/attention_fixture.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

class Attention : public AttentionFixture {
 protected:
  static AttentionSpec adapted(AttentionSpec spec) {
    const bool pieces =
        (spec.head_dim | spec.value_dim | spec.placement.offset | spec.placement.row_gap) % 8 == 0;
    const bool fits = pieces && std::max(spec.head_dim, spec.value_dim) <= 512;
    if (fits || GetParam().path != AttentionPath::kWgmma) spec.path = GetParam().path;
    if (GetParam().f32) spec.type = DType::kF32;
    if (!GetParam().decodes) return spec;
    for (Lengths& sequence : spec.sequences) sequence.queries = std::min(sequence.queries, 1);
    if (spec.query_bounds == Bounds::kStarts) spec.query_bounds = Bounds::kLengths;
    return spec;
  }

  testing::AssertionResult matches(const AttentionSpec& spec, uint64_t seed = 1) {
    AttentionCase call(ctx(), adapted(spec), seed);
    call.run();
    return call.matches();
  }
};

INSTANTIATE_TEST_SUITE_P(
    , Attention,
    testing::ValuesIn(std::vector<AttentionKernel>{
        {.name = "cpu", .device = Device::cpu()},
        {.name = "cpu_f32", .device = Device::cpu(), .f32 = true},
        {.name = "cuda_f32", .device = Device::cuda(), .f32 = true},
        {.name = "cuda_decode", .device = Device::cuda(), .decodes = true},
        {.name = "cuda_auto", .device = Device::cuda()},
        {.name = "cuda_mma", .device = Device::cuda(), .path = AttentionPath::kMma},
        {.name = "cuda_wgmma", .device = Device::cuda(), .path = AttentionPath::kWgmma}}),
    AttentionFixture::name);

TEST_P(Attention, TileEdgesMatch) {
  for (const bool causal : {false, true}) {
    for (const Lengths lengths :
         {Lengths{1, 1}, {4, 2}, {63, 65}, {128, 128}, {129, 77}, {200, 257}, {5, 3000}}) {
      EXPECT_TRUE(matches({.sequences = {lengths, lengths},
                           .causal = causal,
                           .check_every = lengths.queries > 100 ? 4 : 1}));
    }
  }
}

TEST_P(Attention, AnyHeadSizeMatches) {
  for (const auto& [head_dim, value_dim] : {std::pair{1, 1},
                                            {40, 40},
                                            {72, 72},
                                            {80, 80},
                                            {100, 100},
                                            {160, 160},
                                            {192, 128},
                                            {64, 200},
                                            {256, 256},
                                            {512, 512},
                                            {576, 512},
                                            {8, 300},
                                            {259, 3}}) {
    EXPECT_TRUE(matches({.sequences = {{140, 150}},
                         .kv_heads = 1,
                         .head_dim = head_dim,
                         .value_dim = value_dim,
                         .type = DType::kBF16,
                         .causal = head_dim % 16 == 8,
                         .check_every = 9}));
  }
}

TEST_P(Attention, AnyGroupRatioMatches) {
  for (const auto& [heads, kv_heads] : {std::pair{28, 4}, {24, 8}, {10, 1}, {64, 4}, {17, 1}}) {
    EXPECT_TRUE(matches({.sequences = {{45, 70}},
                         .heads = heads,
                         .kv_heads = kv_heads,
                         .causal = true,
                         .check_every = 4}));
  }
}

TEST_P(Attention, SequencesOfDifferentLengthsMatch) {
  for (const Bounds queries : {Bounds::kLengths, Bounds::kStarts}) {
    for (const Bounds keys : {Bounds::kLengths, Bounds::kStarts}) {
      EXPECT_TRUE(matches({.sequences = {{0, 9}, {150, 17}, {3, 0}, {1, 300}, {70, 130}, {0, 0}},
                           .head_dim = 128,
                           .causal = queries == keys,
                           .query_bounds = queries,
                           .key_bounds = keys,
                           .check_every = 3}));
    }
  }
}

TEST_P(Attention, WithoutKeysTheOutputIsZero) {
  EXPECT_TRUE(matches({.sequences = {{5, 0}}}));
  EXPECT_TRUE(matches({.sequences = {{5, 0}}, .key_bounds = Bounds::kStarts}));
}

TEST_P(Attention, EachRuleMatches) {
  for (const RulesSpec& rules :
       std::initializer_list<RulesSpec>{{.scale = 2.0F},
                                        {.window = 4},
                                        {.window = 130, .sink_tokens = 3},
                                        {.blocks = {64, 2, 3, false}},
                                        {.blocks = {24, 1, 5, true}},
                                        {.soft_cap = 2},
                                        {.alibi = true},
                                        {.sink_logits = true},
                                        {.relative_radius = 30},
                                        {.bias = true},
                                        {.keep = true, .broadcast = true}}) {
    for (const bool causal : {true, false}) {
      if (!causal && rules.blocks.block_size > 0) continue;
      EXPECT_TRUE(matches({.sequences = {{260, 700}},
                           .kv_heads = 1,
                           .causal = causal,
                           .rules = rules,
                           .check_every = 13}));
    }
  }
}

// Powers of two change no rounding, so these results must have the same digits.
TEST_P(Attention, Bf16KeepsItsRange) {
  constexpr int kKeys = 300, kDim = 64;
  AttentionCase call(
      ctx(),
      adapted({.sequences = {{40, kKeys}}, .heads = 1, .kv_heads = 1, .type = DType::kBF16}));
  const int64_t queries = call.args.q.shape[1];
  // Even channels are multiplied by `factor`, and odd ones by its inverse.
  const auto scaled = [](std::vector<double> values, double factor) {
    for (size_t i = 0; i < values.size(); ++i) values[i] *= i % 2 == 0 ? factor : 1 / factor;
    return values;
  };
  const auto attend = [&](double factor) {
    Random random(1);
    const auto tensor = [&](int64_t tokens, double own_factor) {
      const auto values = rounded(DType::kBF16, random.normals(tokens * kDim));
      return DeviceTensor::of(ctx(), call.args.q.dtype, {1, tokens, 1, kDim},
                              scaled(values, own_factor));
    };
    const auto q = tensor(queries, 1 / factor), k = tensor(kKeys, factor);
    const auto v = tensor(kKeys, factor);
    call.args.q = q.view();
    call.args.k = k.view();
    call.args.v = v.view();
    call.run();
    return call.output();
  };
  const std::vector<double> plain = attend(1);
  EXPECT_GT(largest_magnitude(plain), 0);
  EXPECT_TRUE(attend(0x1p80) == scaled(plain, 0x1p80));
}

TEST_P(Attention, HugeScoresGiveTheMeanOfTheBestKeysValues) {
  constexpr int kKeys = 1400, kDim = 64;
  for (const float scale : {1.1e4F, 1.3e5F, 3.3e9F, 7.7e30F}) {
    for (const int least : {1, -900}) {
      AttentionCase call(
          ctx(),
          adapted(
              {.sequences = {{20, kKeys}}, .heads = 1, .kv_heads = 1, .rules = {.scale = scale}}));
      // Keys 227 and 927 have the largest product, and the values 227 and 927.
      std::vector<double> keys(kKeys * kDim), values;
      for (int j = 0; j < kKeys; ++j) {
        keys[j * kDim] = least + j * 37 % 700;
        values.insert(values.end(), kDim, j);
      }
      const int64_t queries = call.args.q.shape[1];
      const auto tensor = [&](int64_t tokens, const std::vector<double>& data) {
        return DeviceTensor::of(ctx(), call.args.q.dtype, {1, tokens, 1, kDim}, data);
      };
      const auto q = tensor(queries, std::vector<double>(queries * kDim, 3));
      const auto k = tensor(kKeys, keys), v = tensor(kKeys, values);
      call.args.q = q.view();
      call.args.k = k.view();
      call.args.v = v.view();
      call.run();
      constexpr double kMean = (227 + 927) / 2.0;
      const double bound = kMean * (kFloatError + 2 * unit_roundoff(call.args.q.dtype));
      EXPECT_THAT(call.output(), testing::Each(testing::DoubleNear(kMean, bound)))
          << "scale " << scale << ", products from " << 3 * least;
    }
  }
}

// These shapes lead to a relay on an H100, and may not where the multiprocessors number otherwise.
TEST_P(Attention, TilesThatBlocksPassOnMatch) {
  if (GetParam().path != AttentionPath::kWgmma) GTEST_SKIP() << "only that kernel has a relay";
  constexpr int kKeys = 700;
  for (const int head_dim : {64, 128, 256, 512}) {
    // Only the device knows that one batch is shorter than planned, and the last too uneven.
    for (const auto& [bounds, first, second] : {std::tuple{Bounds::kNone, kKeys, kKeys},
                                                {Bounds::kLengths, kKeys, kKeys},
                                                {Bounds::kLengths, 355, 355},
                                                {Bounds::kLengths, kKeys, 200}}) {
      const int heads = head_dim == 64 ? 10 : 6;
      EXPECT_TRUE(matches({.sequences = {{1500, first}, {1500, second}},
                           .heads = heads,
                           .kv_heads = heads / 2,
                           .head_dim = head_dim,
                           .rules = {.alibi = head_dim == 128},
                           .key_bounds = bounds,
                           .spare_keys = kKeys - first,
                           .check_every = 61}));
    }
  }
}

// The wgmma kernel keeps the maximum of the newest keys until older ones pass it by much. At these
// scales they do so never, now and then, and in most steps.
TEST_P(Attention, MaximaThatComeLateMatch) {
  for (const int head_dim : {64, 128, 256, 512}) {
    for (const float spread : {1.0F, 5.0F, 30.0F}) {
      EXPECT_TRUE(matches({.sequences = {{40, 1500}},
                           .head_dim = head_dim,
                           .rules = {.scale = spread / std::sqrt(static_cast<float>(head_dim))},
                           .check_every = 3}));
    }
  }
}

// The second block of a sequence's last cluster has few tokens or none.
TEST_P(Attention, TilesThatClustersShareMatch) {
  if (GetParam().path != AttentionPath::kWgmma) GTEST_SKIP() << "only that kernel has clusters";
  for (const int head_dim : {64, 128, 256, 512}) {
    // These deal the tiles out by a relay, and by a counter with and without empty slots.
    for (const auto& [causal, bounds, second] : {std::tuple{false, Bounds::kNone, 1500},
                                                 {true, Bounds::kNone, 1500},
                                                 {true, Bounds::kStarts, 1411}}) {
      EXPECT_TRUE(matches({.sequences = {{1500, 2100}, {second, 2100}},
                           .heads = head_dim == 128 && causal ? 14 : 16,
                           .kv_heads = 2,
                           .head_dim = head_dim,
                           .value_dim = head_dim == 512 ? 264 : 16,
                           .causal = causal,
                           .query_bounds = bounds,
                           .check_every = 499}));
    }
  }
}

TEST_P(Attention, MoreTilesThanMultiprocessorsMatch) {
  for (const int head_dim : {64, 256}) {
    EXPECT_TRUE(matches({.sequences = std::vector<Lengths>(50, {3, 130}),
                         .heads = 6,
                         .kv_heads = 6,
                         .head_dim = head_dim,
                         .value_dim = 16,
                         .check_every = 2}));
  }
}

TEST_P(Attention, SeventyThousandSequencesOrQueriesMatch) {
  for (const auto& sequences : {std::vector<Lengths>(70000, {1, 2}), {{70000, 2}}}) {
    EXPECT_TRUE(matches({.sequences = sequences, .heads = 1, .kv_heads = 1, .head_dim = 8}));
  }
}

TEST_P(Attention, RandomCallsMatch) {
  for_random_cases(80, [&](Random& random, uint64_t seed) {
    const auto bounds = [&] {
      return random.pick({Bounds::kNone, Bounds::kLengths, Bounds::kStarts});
    };
    AttentionSpec spec{
        .kv_heads = random.count(1, 2),
        .head_dim = random.pick({64, 128, 8 * random.count(1, 40), random.count(1, 99)}),
        .value_dim = random.pick({0, 0, 8 * random.count(1, 40)}),
        .type = random.pick({DType::kF16, DType::kBF16}),
        .causal = random.coin(),
        .query_bounds = bounds(),
        .key_bounds = bounds(),
        .placement = {random.pick({0, 0, 0, 8, 1}), random.pick({0, 0, 16, 8, 3})},
        .check_every = 7};
    spec.heads = spec.kv_heads * random.count(1, 4);
    if (random.coin()) spec.out_type = random.pick({DType::kF32, DType::kF16, DType::kBF16});
    spec.rules = RulesSpec::random(random, spec.causal);
    for (int s = random.count(1, 3); s > 0; --s)
      spec.sequences.push_back({random.count(1, 140), random.count(1, 300)});
    EXPECT_TRUE(matches(spec, seed));
  });
}

TEST_P(Attention, AFewQueriesOverManyKeysMatch) {
  for_random_cases(30, [&](Random& random, uint64_t seed) {
    AttentionSpec spec{.kv_heads = random.count(1, 2),
                       .head_dim = random.pick({64, 128, 8 * random.count(1, 32)}),
                       .value_dim = random.pick({0, 8 * random.count(1, 32)}),
                       .type = random.pick({DType::kF16, DType::kBF16}),
                       .causal = random.coin(),
                       .query_bounds = random.pick({Bounds::kLengths, Bounds::kStarts}),
                       .key_bounds = random.pick({Bounds::kLengths, Bounds::kStarts}),
                       .check_every = 3};
    spec.heads = spec.kv_heads * random.count(1, 9);
    spec.rules = RulesSpec::random(random, spec.causal);
    spec.sequences.push_back({random.count(2, 16), random.count(800, 1500)});
    for (int s = random.count(0, 2); s > 0; --s)
      spec.sequences.push_back({random.count(0, 18), random.count(0, random.pick({9, 600}))});
    EXPECT_TRUE(matches(spec, seed));
  });
}

TEST_P(Attention, RepeatsBitForBitInAGraph) {
  AttentionCase call(ctx(), adapted({.sequences = {{150, 2000}}, .causal = true}));
  call.run();
  const std::vector<double> first = call.output();
  const Graph graph(ctx(), [&] { call.run(); });
  for (int i = 0; i < 5; ++i) {
    fill_bytes(ctx(), call.args.out.data, 0xFF, first.size() * size_of(call.args.out.dtype));
    graph.replay(ctx());
    ASSERT_EQ(call.output(), first);
  }
}

TEST_P(Attention, OffsetsBeyondFourBillionElementsMatch) {
  constexpr int64_t kStride = (int64_t{1} << 32) + 64;
  AttentionCase call(ctx(), adapted({.sequences = {{9, 70}, {9, 70}}}));
  const auto element = static_cast<int64_t>(size_of(call.args.k.dtype));
  const int64_t sequence_bytes = call.args.k.strides[0] * element;
  const auto bytes = static_cast<size_t>(kStride * element + sequence_bytes);
  if (free_memory(device()) < bytes + bytes / 8) GTEST_SKIP() << "needs " << bytes << " bytes";
  const Buffer far(device(), bytes);
  for (const int s : {0, 1}) {
    copy_bytes(ctx(), far.data() + s * kStride * element,
               static_cast<std::byte*>(call.args.k.data) + s * sequence_bytes, sequence_bytes);
  }
  call.args.k.data = far.data();
  call.args.k.strides[0] = kStride;
  call.run();
  EXPECT_TRUE(call.matches());
}

TEST_P(Attention, BoundsOutOfRangeTouchNothingElse) {
  const auto expect_harmless = [&](Bounds kind, bool of_keys, const std::vector<double>& values,
                                   const char* cpu_message) {
    AttentionCase call(
        ctx(), adapted({.sequences = {{4, 70}, {2, 5}}, .query_bounds = kind, .key_bounds = kind}));
    const auto spoiled = DeviceTensor::of(ctx(), DType::kI32, {std::ssize(values)}, values);
    SequenceBounds& bounds = of_keys ? call.args.keys : call.args.queries;
    (bounds.starts.present() ? bounds.starts : bounds.lengths) = spoiled.view();
    if (device().is_cuda()) {
      call.run();
      synchronize(ctx());  // The guards around each tensor are checked at the end of the scope.
    } else {
      EXPECT_THAT([&] { call.run(); }, Rejects(cpu_message));
    }
  };
  expect_harmless(Bounds::kLengths, true, {71, -1}, "has 71 keys, and there is room for 70");
  expect_harmless(Bounds::kLengths, false, {-4, 1 << 30}, "has -4 queries");
  expect_harmless(Bounds::kStarts, true, {0, 900, 75}, "keys from 0 to 900 of 75");
  if (!GetParam().decodes)
    expect_harmless(Bounds::kStarts, false, {-7, 4, 2}, "queries from -7 to 4");
}

class AttentionDoor : public DeviceTest {};
QMILL_TEST_ON_EVERY_DEVICE(AttentionDoor);

TEST_P(AttentionDoor, NoQueriesIsNoWork) {
  AttentionCase call(ctx(), {.sequences = {{0, 9}}});
  call.run();
  EXPECT_EQ(describe_attention(ctx(), call.args), "no work");
}

TEST_P(AttentionDoor, RejectsWrongArgumentsByName) {
  const AttentionCase call(
      ctx(), {.sequences = {{3, 9}, {3, 9}},
              .heads = 4,
              .rules = {.alibi = true, .relative_radius = 2, .bias = true, .keep = true},
              .key_bounds = Bounds::kLengths});
  const auto expect_rejected = [&](const char* message, void (*spoil)(AttentionArgs&)) {
    AttentionArgs args = call.args;
    spoil(args);
    EXPECT_THAT([&] { attention(ctx(), args, {}); }, Rejects(message));
  };
  expect_rejected("q is", [](auto& a) { a.q.rank = 3; });
  expect_rejected("k is bf16", [](auto& a) { a.k.dtype = DType::kBF16; });
  expect_rejected("v is", [](auto& a) { a.v.shape[1] = 8; });
  expect_rejected("out is", [](auto& a) { a.out.shape[3] = 32; });
  expect_rejected("out overlaps itself", [](auto& a) { a.out.strides[1] = 0; });
  expect_rejected("out overlaps q", [](auto& a) { a.out = a.q; });
  expect_rejected("out overlaps bias", [](auto& a) { a.scores.bias.data = a.out.data; });
  expect_rejected("log_sum_exp overlaps v", [](auto& a) { a.log_sum_exp.data = a.v.data; });
  expect_rejected("log_sum_exp is", [](auto& a) { a.log_sum_exp.shape[2] = 2; });
  expect_rejected("keys have 32 channels", [](auto& a) { a.k.shape[3] = 32; });
  expect_rejected("no multiple of k's 2", [](auto& a) { a.q.shape[2] = 3; });
  expect_rejected("queries are of 1 sequences", [](auto& a) { a.q.shape[0] = 1; });
  expect_rejected("key_lengths is", [](auto& a) { a.keys.lengths.shape[0] = 1; });
  expect_rejected("scale is -1", [](auto& a) { a.scores.scale = -1; });
  expect_rejected("soft_cap is inf", [](auto& a) { a.scores.soft_cap = INFINITY; });
  expect_rejected("alibi_slopes is", [](auto& a) { a.scores.alibi_slopes.shape[0] = 2; });
  expect_rejected("odd number of columns", [](auto& a) { a.scores.relative_bias.shape[1] = 4; });
  expect_rejected("bias is", [](auto& a) { a.scores.bias.shape[3] = 8; });
  expect_rejected("mask is", [](auto& a) { a.mask.keep.shape[1] = 2; });
  expect_rejected("sink_tokens needs a window", [](auto& a) { a.mask.sink_tokens = 4; });
  expect_rejected("needs causal", [](auto& a) { a.mask.blocks.block_size = 16; });
  expect_rejected("needs a block_size", [](auto& a) { a.mask.blocks.vertical_stride = 4; });
}

TEST(T5Buckets, BeginAtTheKnownDistances) {
  const std::vector<int32_t> buckets = t5_buckets(32, 128, true);
  int bucket = 8;
  for (const int distance : {8, 12, 16, 23, 32, 46, 64, 91}) {
    EXPECT_EQ(buckets[128 - distance + 1], bucket - 1);
    EXPECT_EQ(buckets[128 - distance], bucket);
    EXPECT_EQ(buckets[128 + distance], 16 + bucket++);
  }
  EXPECT_THAT([] { t5_buckets(32, 8, true); }, Rejects("max_distance is 8"));
  EXPECT_THAT([] { t5_buckets(3, 8, true); }, Rejects("at least 4"));
}

}  // namespace
}  // namespace qmill::test
