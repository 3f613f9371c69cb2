// What all formats share: options, types, views, extreme activations and sizes.
#include <algorithm>
#include <cmath>

#include "base/integer.h"
#include "support/matmul_fixture.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

constexpr std::initializer_list<DType> kTypes = {DType::kF32, DType::kF16, DType::kBF16};
constexpr std::initializer_list<int64_t> kFewAndMany = {1, 13, 70};

class Matmul : public MatmulFixture {};

INSTANTIATE_TEST_SUITE_P(, Matmul,
                         testing::Combine(testing::Values(kCpuBest, kCudaAuto, kCudaStream,
                                                          kCudaWgmma, kCudaInt8),
                                          testing::Values(Format::kQ4_K, Format::kF16)),
                         MatmulFixture::name);

TEST_P(Matmul, EveryPairOfTypesMatches) {
  for (const DType x : kTypes) {
    for (const DType y : kTypes) {
      check({.weights = {{format(), 136}}, .tokens = 11, .x_type = x, .y_type = y});
    }
  }
}

TEST_P(Matmul, NormMatches) {
  for (const int64_t tokens : kFewAndMany) {
    check({.weights = {{format(), 130}},
           .tokens = tokens,
           .cols = 768,
           .x_type = DType::kF32,
           .norm = true});
  }
  check({.weights = {{format(), 48}}, .tokens = 3, .norm = true, .norm_eps = 4});
}

TEST_P(Matmul, BiasMatches) {
  for (const int64_t tokens : kFewAndMany) {
    check({.weights = {{format(), 131}}, .tokens = tokens, .bias = true});
  }
}

TEST_P(Matmul, EachTokenMayHaveItsOwnBias) {
  for (const int64_t tokens : kFewAndMany) {
    // Such a bias is a residual that comes from elsewhere.
    const MatmulProblem problem(
        {.weights = {{format(), 35}, {Format::kQ8_0, 130}}, .tokens = tokens, .accumulate = true});
    MatmulCall call(ctx(), problem, kernel());
    const auto bias = DeviceTensor::of(ctx(), DType::kF32, {tokens, 165}, problem.residual, {1, 2});
    call.args.accumulate = false;
    call.args.bias = bias.view();
    call.enqueue();
    EXPECT_TRUE(matches_reference(problem, call.arithmetic(), call.y.download())) << problem.spec;
  }
}

TEST_P(Matmul, ShardsOfRowsFillOneResult) {
  for (const int64_t tokens : kFewAndMany) {
    const MatmulProblem problem({.weights = {{format(), 37}, {format(), 0}, {format(), 130}},
                                 .tokens = tokens,
                                 .y_type = DType::kF16});
    MatmulCall call(ctx(), problem, kernel());
    const MatmulArgs whole = call.args;
    int64_t first_row = 0;
    for (const Weight& shard : whole.weights) {
      call.args.weights = {&shard, 1};
      call.args.y = whole.y.slice(1, first_row, shard.rows);
      if (shard.rows > 0) call.enqueue();
      first_row += shard.rows;
    }
    EXPECT_TRUE(matches_reference(problem, call.arithmetic(), call.y.download())) << problem.spec;
  }
}

TEST_P(Matmul, PrefetchingChangesNothing) {
  const MatmulProblem problem({.weights = {{format(), 48}}, .tokens = 2});
  MatmulCall call(ctx(), problem, kernel());
  for (const int64_t rows : {0, 1, 70000}) {
    Weight next{Format::kQ4_0, rows, 96, device()};
    const GuardedBuffer memory(ctx(), packed_bytes(next));
    next.data = memory.data();
    call.args.prefetch = &next;
    call.enqueue();
    EXPECT_TRUE(matches_reference(problem, call.arithmetic(), call.y.download()))
        << rows << " rows";
  }
}

TEST_P(Matmul, GatesMatch) {
  for (const Activation gate : {Activation::kSilu, Activation::kGeluTanh}) {
    for (const int64_t tokens : kFewAndMany) {
      check({.weights = {{format(), 266}}, .tokens = tokens, .gate = gate});
    }
    // Far out on both sides, where a careless exponential overflows.
    check({.weights = {{format(), 256}}, .tokens = 3, .gate = gate, .weight_scales = {20}});
  }
}

TEST_P(Matmul, AccumulatesIntoEveryType) {
  for (const DType y : kTypes) {
    for (const int64_t tokens : kFewAndMany) {
      check({.weights = {{format(), 130}}, .tokens = tokens, .y_type = y, .accumulate = true});
    }
  }
  check({.weights = {{format(), 48}}, .tokens = 3, .accumulate = true, .residual_scale = 1e5});
}

TEST_P(Matmul, AllOptionsCombineWhenRowsAreSplit) {
  for (const int64_t tokens : kFewAndMany) {
    check({.weights = {{format(), 134}},
           .tokens = tokens,
           .cols = 4096,
           .x_type = DType::kBF16,
           .norm = true,
           .bias = true,
           .gate = Activation::kSilu,
           .accumulate = true});
  }
}

TEST_P(Matmul, WeightsOfMixedFormatsStack) {
  for (const int64_t tokens : kFewAndMany) {
    check({.weights = {{format(), 256}, {format(), 128}, {Format::kQ6_K, 128}},
           .tokens = tokens,
           .cols = 512,
           .norm = true});
    check({.weights = {{Format::kQ8_0, 33}, {format(), 1}, {Format::kBF16, 130}},
           .tokens = tokens,
           .bias = true});
    check({.weights = {{format(), 17}, {format(), 0}, {format(), 40}},
           .tokens = tokens,
           .accumulate = true});
  }
}

TEST_P(Matmul, UnalignedAndStridedViewsMatch) {
  for (const DType type : kTypes) {
    for (const int64_t tokens : kFewAndMany) {
      check({.weights = {{format(), 130}},
             .tokens = tokens,
             .x_type = type,
             .y_type = type,
             .norm = tokens == 1,
             .bias = true,
             .x_placement = {1, 1},
             .y_placement = {3, 5},
             .vector_offset = 1});
    }
  }
  check(
      {.weights = {{format(), 128}}, .tokens = 70, .x_placement = {8, 64}, .y_placement = {8, 24}});
}

TEST_P(Matmul, RowStridesMayBeNegativeOrZero) {
  const MatmulProblem problem({.weights = {{format(), 48}}, .tokens = 9});
  MatmulCall call(ctx(), problem, kernel());
  for (TensorView* view : {&call.args.x, &call.args.y}) {
    view->data = view->slice(0, 8, 1).data;
    view->strides[0] *= -1;
  }
  call.enqueue();
  EXPECT_TRUE(matches_reference(problem, call.arithmetic(), call.y.download()));

  call.args.x.strides[0] = 0;
  call.enqueue();
  MatmulProblem repeated = problem;
  std::ranges::fill(repeated.token_sources, problem.token_sources.back());
  EXPECT_TRUE(matches_reference(repeated, call.arithmetic(), call.y.download()));
}

TEST_P(Matmul, OutliersBeyondFp16AreNotClamped) {
  const auto outliers = [](int64_t token, std::span<double> x) {
    x[token * 37 % x.size()] = token % 2 == 0 ? 1e5 : -3e5;
  };
  for (const DType x : {DType::kBF16, DType::kF32}) {
    for (const int64_t tokens : kFewAndMany) {
      for (const bool norm : {false, true}) {
        check({.weights = {{format(), 48}},
               .tokens = tokens,
               .cols = 512,
               .x_type = x,
               .norm = norm,
               .edit_x = outliers});
      }
    }
  }
}

TEST_P(Matmul, TokensOfVeryDifferentSizeEachMatch) {
  const auto spread = [](int64_t token, std::span<double> x) {
    for (double& value : x) value *= std::pow(10, 5 * token - 28);
  };
  for (const DType x : {DType::kBF16, DType::kF32}) {
    check({.weights = {{format(), 48}}, .tokens = 12, .x_type = x, .edit_x = spread});
  }
}

TEST_P(Matmul, NormNeitherOverflowsNorVanishes) {
  const auto spread = [](int64_t token, std::span<double> x) {
    for (double& value : x) value *= std::pow(10, 10 * token - 25);
  };
  check({.weights = {{format(), 48}},
         .tokens = 6,
         .x_type = DType::kF32,
         .norm = true,
         .norm_eps = 0,
         .edit_x = spread});
}

TEST_P(Matmul, ZeroActivationsGiveExactZeros) {
  const auto zeros = [](int64_t token, std::span<double> x) {
    std::ranges::fill(token % 2 == 0 ? x : x.first(96), 0);
  };
  for (const int64_t tokens : kFewAndMany) {
    for (const bool norm : {false, true}) {
      check({.weights = {{format(), 48}},
             .tokens = tokens,
             .x_type = DType::kF32,
             .norm = norm,
             .edit_x = zeros});
    }
  }
}

TEST_P(Matmul, NanStaysWithinItsToken) {
  const MatmulProblem problem({.weights = {{format(), 48}}, .tokens = 3});
  MatmulCall call(ctx(), problem, kernel());
  std::vector<double> x = problem.x();
  x[problem.spec.cols + 5] = NAN;
  call.x.upload(x);
  call.enqueue();
  const std::vector<double> y = call.y.download();
  for (size_t i = 0; i < y.size(); ++i) ASSERT_EQ(std::isnan(y[i]), i / 48 == 1) << "element " << i;
}

TEST_P(Matmul, EmptyProductsDoNothing) {
  check({.weights = {{format(), 48}}, .tokens = 0, .norm = true});
  check({.weights = {{format(), 0}}, .tokens = 3});
}

TEST_P(Matmul, SeventyThousandTokensOrRowsMatch) {
  if (format() == Format::kF16) {
    check({.weights = {{Format::kQ8_0, 5}}, .tokens = 70000, .cols = 32});
  } else {
    check({.weights = {{format(), 70000}}, .tokens = 2});
  }
}

TEST_P(Matmul, MoreTilesThanMultiprocessorsMatch) {
  const int64_t rows = device().is_cuda() ? 8704 + 16 : 1040;
  check({.weights = {{format(), rows}}, .tokens = 300, .cols = 768, .y_type = DType::kF16});
}

TEST_P(Matmul, FewerTilesThanMultiprocessorsMatch) {
  check({.weights = {{format(), 2048}, {format(), 512}, {Format::kQ6_K, 512}},
         .tokens = device().is_cuda() ? 200 : 40,
         .cols = 2048,
         .norm = true,
         .accumulate = true});
}

// Streaming blocks then have their multiprocessors to themselves, and their rings go round.
TEST_P(Matmul, LongRunsOfFewTokensMatch) {
  if (kernel().path != MatmulPath::kStream) GTEST_SKIP() << "for the streaming kernel's rings";
  for (const int64_t tokens : {5, 15}) {
    check({.weights = {{format(), 10700}},
           .tokens = tokens,
           .cols = 4096,
           .x_type = DType::kBF16,
           .bias = true});
  }
}

TEST_P(Matmul, RepeatsBitForBit) {
  for (const int64_t tokens : kFewAndMany) {
    const MatmulProblem problem({.weights = {{format(), 400}}, .tokens = tokens, .cols = 4096});
    MatmulCall call(ctx(), problem, kernel());
    call.enqueue();
    const std::vector<double> first = call.y.download();
    EXPECT_TRUE(matches_reference(problem, call.arithmetic(), first)) << problem.spec;
    for (int round = 0; round < (tokens == 1 ? 334 : 3); ++round) {
      for (int i = 0; i < 3; ++i) call.enqueue();  // Back to back, so that they overlap.
      ASSERT_TRUE(call.y.download() == first) << problem.spec << ", round " << round;
    }
  }
}

TEST_P(Matmul, GraphReplaysOnNewInputs) {
  for (const int64_t tokens : kFewAndMany) {
    MatmulProblem problem(
        {.weights = {{format(), 130}}, .tokens = tokens, .cols = 1024, .norm = true});
    MatmulCall call(ctx(), problem, kernel());
    const Graph graph(ctx(), [&] { call.enqueue(); });
    for (int replay = 0; replay < 2; ++replay) {
      std::ranges::reverse(problem.distinct_x);
      call.x.upload(problem.x());
      graph.replay(ctx());
      EXPECT_TRUE(matches_reference(problem, call.arithmetic(), call.y.download())) << problem.spec;
    }
  }
}

TEST_P(Matmul, WorkspaceServesFewerTokens) {
  for (const int64_t rows : {48, 4096, 28672}) {
    const Weight weight{format(), rows, 4096, device()};
    size_t fewer = 0;
    for (int64_t tokens = 0; tokens <= 2100; tokens += 1 + tokens / 40) {
      const size_t bytes = matmul_workspace_bytes(
          ctx(), {.x = TensorView::contiguous(nullptr, DType::kF32, device(), {tokens, 4096}),
                  .weights = {&weight, 1},
                  .y = TensorView::contiguous(nullptr, DType::kF32, device(), {tokens, rows}),
                  .path = kernel().path});
      ASSERT_GE(bytes, fewer) << tokens << " tokens, " << rows << " rows";
      fewer = bytes;
    }
  }
}

MatmulCase random_case(Random& random, uint64_t seed) {
  MatmulCase c{.seed = seed};
  c.gate =
      random.pick({Activation::kNone, Activation::kNone, Activation::kSilu, Activation::kGeluTanh});
  const bool gated = c.gate != Activation::kNone;
  const bool wide = random.integer(0, 4) == 0;  // Pairs of streaming blocks then share the columns.
  c.cols = wide ? random.integer(3000, 6000) : random.integer(1, random.pick({300, 1500}));
  for (int64_t left = gated ? 1 : random.integer(1, 3); left > 0; --left) {
    const FormatInfo& info = formats()[random.bits() % formats().size()];
    c.weights.push_back({info.format, random.integer(1, 300) * (gated ? 2 : 1)});
    c.cols = round_up(c.cols, info.block_values);
  }
  c.tokens = wide ? random.integer(4, 18) : random.integer(1, random.pick({4, 20, 70, 300}));
  c.x_type = random.pick(kTypes);
  c.y_type = random.pick(kTypes);
  c.norm = random.coin();
  c.bias = random.coin();
  c.accumulate = random.coin();
  if (random.coin()) c.x_placement = {random.integer(0, 9), random.integer(0, 9)};
  if (random.coin()) c.y_placement = {random.integer(0, 9), random.integer(0, 9)};
  return c;
}

TEST_P(Matmul, RandomCasesMatch) {
  const uint64_t stream =
      static_cast<uint64_t>(format()) * 4 + static_cast<uint64_t>(kernel().path);
  for_random_cases(
      25, [&](Random& random, uint64_t seed) { check(random_case(random, seed)); },
      stream * 1000000);
}

}  // namespace
}  // namespace qmill::test
