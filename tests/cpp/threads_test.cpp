#include <latch>
#include <thread>
#include <vector>

#include "support/attention_case.h"
#include "support/matmul_fixture.h"

namespace qmill::test {
namespace {

class Threads : public DeviceTest {
 protected:
  MatmulKernel tiled_kernel() const {
    if (!device().is_cuda()) return kCpuBest;
    return on_hopper() ? kCudaWgmma : kCudaInt8;
  }

  /// Calls whose blocks signal each other through the context, many times over.
  void work(uint64_t seed, std::latch& ready) const {
    const Stream stream(device());
    Context own(device(), 2);
    own.set_stream(stream.handle());
    const MatmulProblem problem(
        {.weights = {{Format::kQ4_K, 130}}, .tokens = 20, .cols = 2048, .seed = seed});
    MatmulCall product(own, problem, tiled_kernel());
    AttentionCase attended(own, {.sequences = {{1, 2000}}}, seed);
    ready.arrive_and_wait();
    for (int round = 0; round < 20; ++round) {
      product.enqueue();
      attended.run();
    }
    EXPECT_TRUE(matches_reference(problem, product.arithmetic(), product.y.download()));
    EXPECT_TRUE(attended.matches());
  }
};
QMILL_TEST_ON_EVERY_DEVICE(Threads);

TEST_P(Threads, WithTheirOwnContextsWorkAtOnce) {
  std::latch ready(2);
  const std::jthread other([&] { work(1, ready); });
  work(2, ready);
}

// On Hopper, this product starts with a call to the driver, which needs a current CUDA context.
TEST_P(Threads, AnOpMayBeTheFirstThingThatAThreadDoes) {
  const MatmulProblem problem({.weights = {{Format::kQ4_K, 130}}, .tokens = 20, .cols = 2048});
  MatmulCall product(ctx(), problem, tiled_kernel());
  std::thread([&] { EXPECT_NO_THROW(product.enqueue()); }).join();
  EXPECT_TRUE(matches_reference(problem, product.arithmetic(), product.y.download()));
}

}  // namespace
}  // namespace qmill::test
