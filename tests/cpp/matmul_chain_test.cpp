#include "qmill/matmul_chain.h"

#include <numeric>

#include "base/integer.h"
#include "plan/matmul_stream.h"
#include "support/gpus.h"
#include "support/matmul_fixture.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

class MatmulChain : public DeviceTest {
 protected:
  /// Runs `first`, and `second` on its results. In a graph, the two overlap as in a model.
  void check(const MatmulCase& first, MatmulCase second) {
    second.tokens = first.tokens;
    second.cols = first.outputs();
    second.x_type = first.y_type;
    const MatmulProblem head(first);
    MatmulProblem tail(second);
    const MatmulKernel kernel = device().is_cuda() ? kCudaAuto : kCpuBest;
    MatmulCall one(ctx(), head, kernel), two(ctx(), tail, kernel);
    two.args.x = one.args.y;
    const MatmulArgs products[] = {one.args, two.args};
    const GuardedBuffer workspace(ctx(), matmul_chain_workspace_bytes(ctx(), products));
    const Graph graph(ctx(), [&] { matmul_chain(ctx(), products, workspace.workspace()); });
    graph.replay(ctx());

    tail.distinct_x = one.y.download();
    std::iota(tail.token_sources.begin(), tail.token_sources.end(), 0);
    EXPECT_TRUE(matches_reference(head, one.arithmetic(), tail.distinct_x)) << first;
    EXPECT_TRUE(matches_reference(tail, two.arithmetic(), two.y.download())) << second;
  }
};

QMILL_TEST_ON_EVERY_DEVICE(MatmulChain);

// On Hopper, the second product's first kernel adds up the first one's split-K results.
TEST_P(MatmulChain, AResidualPassesFromOneProductToTheNext) {
  if (!device().is_cuda()) GTEST_SKIP() << "the shapes are for a GPU's splits";
  for (const int64_t hidden : {1024, 2048, 4096, 5120, 8192}) {
    for (const int64_t tokens : {1, 17, 64, 100}) {
      check({.weights = {{Format::kQ4_K, hidden}},
             .tokens = tokens,
             .cols = 4096,
             .accumulate = true},
            {.weights = {{Format::kQ4_K, 4096}, {Format::kQ6_K, 1024}}, .norm = true});
    }
  }
}

// On Hopper, the second product would stream by itself, and here follows the first one's path.
TEST_P(MatmulChain, ASmallProductMayTakeItsNeighboursKernel) {
  for (const int64_t tokens : {9, 16, 64}) {
    const Weight large{Format::kQ4_K, 4096, 14336, device()};
    const Weight small{Format::kQ6_K, 128, large.rows, device()};
    const auto streams = [&](const Weight& weight) {
      return plan_stream({tokens, weight.cols, {&weight, 1}}, MatmulPath::kAuto, kH100).has_value();
    };
    ASSERT_TRUE(!streams(large) && streams(small)) << tokens;
    if (!device().is_cuda()) continue;  // The shapes are too large for the CPU's tests.
    check({.weights = {{large.format, large.rows}},
           .tokens = tokens,
           .cols = large.cols,
           .accumulate = true},
          {.weights = {{small.format, small.rows}}, .norm = true});
  }
}

TEST_P(MatmulChain, RandomPairsMatch) {
  const bool gpu = device().is_cuda();
  for_random_cases(gpu ? 40 : 10, [&](Random& random, uint64_t seed) {
    const auto format = [&] {
      return random.pick({Format::kQ8_0, Format::kQ4_0, Format::kF16, Format::kIQ4_NL});
    };
    const int64_t most = gpu ? 6000 : 300;
    const MatmulCase first{
        .weights = {{format(), round_up(random.integer(1, most), 32)}},
        .tokens = random.integer(1, random.pick({1, 40, 140})),
        .cols = round_up(random.integer(1, most), 32),
        .x_type = random_float_type(random),
        .y_type = random.pick({DType::kF32, DType::kF32, DType::kF32, DType::kBF16}),
        .bias = random.integer(0, 4) == 0,
        .accumulate = random.coin(),
        .y_placement = random_placement(random),
        .seed = seed};
    check(first, {.weights = {{format(), 2 * random.integer(1, most)}},
                  .y_type = random_float_type(random),
                  .norm = random.coin(),
                  .gate = random.pick({Activation::kNone, Activation::kSilu}),
                  .seed = ~seed});
  });
}

TEST_P(MatmulChain, NothingRunsIfALaterProductIsWrong) {
  const MatmulProblem problem({.weights = {{Format::kF16, 32}}, .accumulate = true});
  MatmulCall call(ctx(), problem, device().is_cuda() ? kCudaAuto : kCpuBest);
  MatmulArgs products[] = {call.args, call.args};
  const GuardedBuffer workspace(ctx(), matmul_chain_workspace_bytes(ctx(), products));
  products[1].weights = {};
  EXPECT_THAT([&] { matmul_chain(ctx(), products, workspace.workspace()); }, Rejects("0 weights"));
  matmul_chain(ctx(), {}, {});
  EXPECT_EQ(call.y.download(), problem.residual);
}

}  // namespace
}  // namespace qmill::test
