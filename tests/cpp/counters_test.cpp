// Kernels that may run at the same time never share counters.
#include <set>
#include <vector>

#include "support/attention_case.h"
#include "support/matmul_fixture.h"

namespace qmill::test {
namespace {

/// Calls whose blocks signal each other through the counters.
class SignallingCalls {
 public:
  SignallingCalls(Context& ctx, const MatmulKernel& kernel, uint64_t seed)
      : problem_({.weights = {{Format::kQ4_K, 130}}, .tokens = 20, .cols = 2048, .seed = seed}),
        product_(ctx, problem_, kernel),
        attended_(ctx, {.sequences = {{1, 2000}}}, seed) {
    enqueue();  // The first call allocates a workspace.
    EXPECT_TRUE(matches_reference(problem_, product_.arithmetic(), product_.y.download()));
    EXPECT_TRUE(attended_.matches());
  }

  void enqueue() {
    for (int round = 0; round < 20; ++round) {
      product_.enqueue();
      attended_.run();
    }
  }

  std::vector<std::vector<double>> results() const {
    return {product_.y.download(), attended_.output()};
  }

 private:
  MatmulProblem problem_;
  MatmulCall product_;
  AttentionCase attended_;
};

class Counters : public DeviceTest {
 protected:
  MatmulKernel tiled_kernel() const { return on_hopper() ? kCudaWgmma : kCudaInt8; }
};
INSTANTIATE_TEST_SUITE_P(, Counters, testing::Values(Device::cuda()),
                         [](const auto& test_info) { return device_name(test_info.param); });

TEST_P(Counters, TwoGraphsAndTwoStreamsOfOneContextRunAtOnce) {
  const Stream streams[] = {Stream(device()), Stream(device()), Stream(device()), Stream(device())};
  Context own(device());
  own.set_stream(streams[3].handle());
  SignallingCalls calls[] = {{own, tiled_kernel(), 1},
                             {own, tiled_kernel(), 2},
                             {own, tiled_kernel(), 3},
                             {own, tiled_kernel(), 4}};
  std::vector<std::vector<std::vector<double>>> alone;
  for (const SignallingCalls& each : calls) alone.push_back(each.results());
  const Graph graphs[] = {{own, [&] { calls[0].enqueue(); }}, {own, [&] { calls[1].enqueue(); }}};

  for (int round = 0; round < 30; ++round) {
    for (int i = 0; i < 4; ++i) {
      own.set_stream(streams[i].handle());
      i < 2 ? graphs[i].replay(own) : calls[i].enqueue();
    }
    for (int i = 0; i < 4; ++i) {
      own.set_stream(streams[i].handle());
      ASSERT_TRUE(calls[i].results() == alone[i]) << "round " << round << ", stream " << i;
    }
  }
}

TEST_P(Counters, AGraphKeepsItsOwnForAsLongAsItLives) {
  const Buffer byte(device(), 1);
  std::set<const uint32_t*> seen = {counters_of(ctx())};
  std::vector<Graph> graphs;
  for (int i = 0; i < 50; ++i) {
    graphs.emplace_back(ctx(), [&] {
      const uint32_t* const counters = counters_of(ctx());
      EXPECT_TRUE(seen.insert(counters).second) << "graph " << i;
      fill_bytes(ctx(), byte.data(), 0, 1);
      EXPECT_EQ(counters_of(ctx()), counters);
    });
  }
}

TEST_P(Counters, ThoseOfADestroyedGraphServeALaterOne) {
  constexpr size_t kCaptures = 3000;
  const Buffer byte(device(), 1);
  std::set<const uint32_t*> seen;
  for (size_t i = 0; i < kCaptures; ++i) {
    const Graph graph(ctx(), [&] {
      seen.insert(counters_of(ctx()));
      fill_bytes(ctx(), byte.data(), 0, 1);
    });
    graph.replay(ctx());
    synchronize(ctx());
  }
  // CUDA returns them on a thread of its own, and so a little late.
  EXPECT_LT(seen.size(), kCaptures / 10);
}

}  // namespace
}  // namespace qmill::test
