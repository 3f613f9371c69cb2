// Calls of the host in the middle of a GPU's work.
#include "runtime/host_calls.h"

#include <array>
#include <numeric>

#include "runtime/stages.h"
#include "support/device_test.h"

namespace qmill::test {
namespace {

/// Does what `await_host` makes a GPU do.
void ask(const HostCalls& calls) {
  const std::atomic_ref flag(*calls.flag());
  flag.store(1);
  while (flag.load() != 0) std::this_thread::yield();
}

std::shared_ptr<HostCalls::Batch> appending(std::vector<int>& log, std::vector<int> values) {
  auto batch = std::make_shared<HostCalls::Batch>();
  for (const int value : values) batch->emplace_back([&log, value] { log.push_back(value); });
  return batch;
}

TEST(HostCalls, EachRequestGetsTheNextCall) {
  HostCalls calls(Device::cpu());
  std::vector<int> log;
  const auto twice = appending(log, {0, 1});
  for (const auto& batch : {twice, appending(log, {2}), twice}) calls.expect(batch, [] {});
  for (size_t asked = 1; asked <= 5; ++asked) {
    ask(calls);
    EXPECT_EQ(log.size(), asked);
  }
  EXPECT_THAT(log, testing::ElementsAre(0, 1, 2, 0, 1));
}

TEST(HostCalls, EnqueuingMayWaitForTheCall) {
  HostCalls calls(Device::cpu());
  std::vector<int> log;
  calls.expect(appending(log, {7}), [&] { ask(calls); });
  EXPECT_THAT(log, testing::ElementsAre(7));
}

TEST(HostCalls, ABatchThatCouldNotBeEnqueuedTakesNoRequest) {
  HostCalls calls(Device::cpu());
  std::vector<int> log;
  for (int round = 0; round < 200; ++round) {
    EXPECT_THAT(
        [&] {
          calls.expect(appending(log, {-1, -1}), [] { throw Error("full"); });
        },
        Rejects<Error>("full"));
    calls.expect(appending(log, {round}), [&] { ask(calls); });
  }
  std::vector<int> rounds(200);
  std::iota(rounds.begin(), rounds.end(), 0);
  EXPECT_EQ(log, rounds);
}

TEST(HostCalls, ItEndsThoughRequestsNeverCame) {
  std::vector<int> log;
  {
    HostCalls calls(Device::cpu());
    calls.expect(appending(log, {0, 1}), [&] { ask(calls); });
    calls.expect(appending(log, {2}), [] {});
  }
  EXPECT_THAT(log, testing::ElementsAre(0));
}

class StagedWork : public DeviceTest {};
QMILL_TEST_ON_EVERY_DEVICE(StagedWork);

TEST_P(StagedWork, StagesAndTheHostTakeTurnsInAndOutOfGraphs) {
  const Buffer pinned = Buffer::pinned(device(), 3 * sizeof(uint32_t));
  uint32_t* const words = pinned.data<uint32_t>();  // The host's input, its output, and the state.
  const std::array memory{Buffer(device(), sizeof(uint32_t)), Buffer(device(), sizeof(uint32_t))};
  Stages stages(std::array{device(), device()}, 1);
  stages.allow_host_calls();
  const auto apply = [&](size_t stage, uint32_t factor) {
    const auto through_stage = [&](uint32_t* to, const uint32_t* from) {
      copy_bytes(stages[stage], memory[stage].data(), from, sizeof(uint32_t));
      copy_bytes(stages[stage], to, memory[stage].data(), sizeof(uint32_t));
    };
    through_stage(&words[0], &words[2]);
    stages.call_on_host(stage, [=] { words[1] = words[0] * factor + 1; });
    through_stage(&words[2], &words[1]);
  };
  const auto enqueue = [&] {
    apply(0, 3);
    stages.hand_over(0, 1);
    apply(1, 5);
    apply(1, 7);
    stages.hand_over(1, 0);
  };
  if (device().is_cuda()) {  // A recording that fails leaves nothing behind.
    const auto broken = [&] {
      stages.hand_over(0, 1);
      apply(1, 2);
      throw Error("stop");
    };
    EXPECT_THAT([&] { StagedGraph(stages, broken); }, Rejects<Error>("stop"));
  }

  uint32_t wanted = words[2] = 0;
  const StagedGraph graph(stages, enqueue);
  for (int step = 0; step < 1500; ++step) {
    step % 3 == 0 ? enqueue() : graph.replay();
    for (const uint32_t factor : {3, 5, 7}) wanted = wanted * factor + 1;
  }
  synchronize(stages[0]);
  EXPECT_EQ(words[2], wanted);
}

}  // namespace
}  // namespace qmill::test
