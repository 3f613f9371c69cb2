// Models whose layers lie on several devices.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/fit.h"
#include "engine/placement.h"
#include "support/device_test.h"
#include "support/random.h"
#include "support/tiny_llama.h"

namespace qmill::test {
namespace {

using testing::ElementsAre;

/// The last `borrowers` layers read the cache of the one before them.
models::DecoderConfig config_of(int layers, int borrowers = 0) {
  models::DecoderConfig config;
  config.layers.resize(layers);
  for (int i = layers - borrowers; i < layers; ++i) config.layers[i].projections = RowHeads::kQ;
  return config;
}

TEST(StageStarts, SharesCountTheHeadAndNotTheHostsLayers) {
  const auto starts = [](std::vector<float> shares, int host_layers = 0, int borrowers = 0) {
    return engine::starts_by_shares(config_of(31, borrowers), host_layers, shares);
  };
  EXPECT_THAT(starts({1, 1}), ElementsAre(15));
  EXPECT_THAT(starts({0.3F, 0.1F}), ElementsAre(23));
  EXPECT_THAT(starts({1, 2, 1}), ElementsAre(7, 23));
  EXPECT_THAT(starts({1, 1}, 8), ElementsAre(19));
  EXPECT_THAT(starts({1, 1}, 31), ElementsAre(31));
  EXPECT_THAT(starts({1, 999}), ElementsAre(0));
  EXPECT_THAT(starts({1, 1}, 0, 18), ElementsAre(12));
  EXPECT_THAT(starts({3, 1}, 0, 18), ElementsAre(31));
}

TEST(StageStarts, NoOtherSplitLeavesItsFullestStageEmptier) {
  Random random(5);
  for (int round = 0; round < 300; ++round) {
    const int layers = random.count(1, 12), borrowers = random.count(0, layers - 1);
    std::vector<size_t> bytes(layers), spare(3);
    for (size_t& value : bytes) value = random.count(1, 100);
    for (size_t& value : spare) value = random.count(1, 500);
    const auto fullest = [&](int second, int third) {
      const int bounds[] = {0, second, third, layers};
      double most = 0;
      for (int stage = 0; stage < 3; ++stage) {
        const double load =
            std::accumulate(&bytes[0] + bounds[stage], &bytes[0] + bounds[stage + 1], 0.0);
        most = std::max(most, load / static_cast<double>(spare[stage]));
      }
      return most;
    };
    const auto allowed = [&](int start) { return start < layers - borrowers || start == layers; };

    const std::vector starts = engine::balanced_starts(config_of(layers, borrowers), bytes, spare);
    ASSERT_TRUE(starts.size() == 2 && starts[0] <= starts[1]);
    ASSERT_TRUE(allowed(starts[0]) && allowed(starts[1]));
    for (int second = 0; second <= layers; ++second) {
      for (int third = second; third <= layers; ++third) {
        if (!allowed(second) || !allowed(third)) continue;
        ASSERT_LE(fullest(starts[0], starts[1]), fullest(second, third) * (1 + 1e-9)) << round;
      }
    }
  }
}

class SplitModel : public DeviceTest {
 protected:
  static constexpr int kLayers = 8;
  /// The spare memory of a device that has no room even for a context.
  static constexpr size_t kFull = 1;

  /// The logits of a prompt, the tokens of decoding in a batch, and logits after a shift.
  static std::pair<std::vector<float>, std::vector<int32_t>> exercise(Model& model) {
    std::vector<int32_t> ids(70), tokens;
    std::iota(ids.begin(), ids.end(), 3);
    std::vector<float> logits((ids.size() + 1) * TinyLlama::kVocab);
    model.logits(std::vector<Input>{{0, ids}}, LogitRows::kAll,
                 std::span(logits).first(ids.size() * TinyLlama::kVocab));
    model.submit(std::vector<Input>{{0, std::span(ids).first(1)}, {1, std::span(ids).last(60)}});
    for (int step = 0; step < 9; ++step) model.submit(std::vector<Input>{{1}, {0}});
    while (model.pending() > 0) std::ranges::copy(model.collect(), std::back_inserter(tokens));
    model.discard(0, 4, 20);
    model.logits(std::vector<Input>{{0}}, LogitRows::kLast,
                 std::span(logits).last(TinyLlama::kVocab));
    return {logits, tokens};
  }

  /// A machine whose devices are of the test's kind, with this much memory for a model.
  engine::MemoryPlan plan(const std::vector<size_t>& spare, ModelOptions options = {}) const {
    engine::Machine machine{[&](Device own) {
      if (spare[own.index] == 0) throw DeviceError("too old");
      if (spare[own.index] == kFull) throw OutOfMemory("no room for a context");
      return spare[own.index];
    }};
    for (int index = 0; index < std::ssize(spare); ++index)
      machine.visible.push_back({DeviceKind::kCpu, index});
    options.context = 64;
    options.threads = 1;
    return engine::plan_memory(io::open_checkpoint(path_), options, machine);
  }

  TinyLlama llama_{[](const std::string&) { return Format::kF16; }, kLayers};
  TempFolder folder_;
  std::filesystem::path path_ = folder_.write("m.gguf", llama_.file.bytes());
};
QMILL_TEST_ON_EVERY_DEVICE(SplitModel);

TEST_P(SplitModel, AnySplitGivesTheBitsOfOneDevice) {
  Random random(3);
  for (int round = 0; round < 6; ++round) {
    ModelOptions options{.device = device(),
                         .chunk = random.count(8, 80),
                         .sequences = 2,
                         .threads = 2,
                         .gpu_layers = round % 2 == 0 ? kLayers + 1 : random.count(4, kLayers)};
    Model whole(path_, options);
    options.other_devices = std::vector(random.count(1, 3), device());
    while (options.tensor_split.size() <= options.other_devices->size())
      options.tensor_split.push_back(static_cast<float>(random.count(1, 4)));
    Model split(path_, options);

    const std::vector<StageInfo>& stages = split.info().stages;
    ASSERT_GE(stages.size(), 2);
    int layers = 0;
    for (const StageInfo& stage : stages) layers += stage.layers;
    EXPECT_EQ(layers, kLayers);
    EXPECT_TRUE(exercise(split) == exercise(whole)) << testing::PrintToString(options.tensor_split);
  }
}

TEST_P(SplitModel, BadSplitsAreRefused) {
  const auto load = [&](std::vector<float> shares, Device other) {
    return [=, this] {
      Model(path_,
            {.device = device(), .other_devices = std::vector{other}, .tensor_split = shares});
    };
  };
  EXPECT_THAT(load({1, 1, 1}, device()), Rejects("a share to 3 devices, and there are 2"));
  EXPECT_THAT(load({0, 0}, device()), Rejects("no share above 0"));
  EXPECT_THAT(load({1, -1}, device()), Rejects("a share of -1"));
  EXPECT_THAT(load({1, NAN}, device()), Rejects("a share of nan"));
  EXPECT_THAT(load({}, device().is_cuda() ? Device::cpu() : Device::cuda()),
              Rejects("cannot be split between"));
}

/// Numbered CPUs stand for GPUs.
class SeveralDevices : public SplitModel {
 protected:
  static std::vector<int> indices_of(const engine::MemoryPlan& plan) {
    std::vector<int> indices;
    for (const engine::StagePlan& stage : plan.stages) indices.push_back(stage.room.device.index);
    return indices;
  }
};
INSTANTIATE_TEST_SUITE_P(, SeveralDevices, testing::Values(Device::cpu()));

TEST_P(SeveralDevices, AModelTakesAsFewAsHoldItAndTheEmptiestFirst) {
  const size_t whole = plan({1 << 30}).stages[0].total_bytes();
  EXPECT_THAT(indices_of(plan({whole, 4 * whole})), ElementsAre(0));
  EXPECT_THAT(indices_of(plan({whole / 2, whole / 2, 4 * whole})), ElementsAre(2));
  EXPECT_THAT(indices_of(plan({whole / 2, 0, whole / 3, whole * 3 / 4})), ElementsAre(3, 0));
  EXPECT_THAT(indices_of(plan({whole / 2, whole / 2, whole / 2})), ElementsAre(0, 1, 2));
  EXPECT_THAT(
      [&] {
        plan({whole / 2, whole / 3});
      },
      Rejects<OutOfMemory>("does not fit on cpu and cpu: on cpu it needs"));
  EXPECT_THAT(
      [&] {
        plan({whole / 2, whole}, {.other_devices = std::vector<Device>{}});
      },
      Rejects<OutOfMemory>("does not fit on cpu: it needs"));
}

TEST_P(SeveralDevices, AFullFirstDeviceLeavesTheModelToTheOthers) {
  const size_t whole = plan({1 << 30}).stages[0].total_bytes();
  EXPECT_THAT(indices_of(plan({kFull, whole / 2, 4 * whole})), ElementsAre(2));
  EXPECT_THAT(indices_of(plan({kFull, whole / 2, whole / 2, whole / 2})), ElementsAre(1, 2, 3));
  const auto full = Rejects<OutOfMemory>("no room for a context");
  EXPECT_THAT([&] { plan({kFull, kFull}); }, full);
  const ModelOptions alone{.other_devices = std::vector<Device>{}};
  EXPECT_THAT([&] { plan({kFull, 4 * whole}, alone); }, full);
}

TEST_P(SeveralDevices, OptionsChooseThemAndTheirShares) {
  const std::vector<size_t> spare{1 << 30, 3U << 30, 1 << 30};
  const engine::MemoryPlan by_shares = plan(spare, {.tensor_split = {0, 1, 2, 0}});
  EXPECT_THAT(indices_of(by_shares), ElementsAre(1, 2));
  EXPECT_THAT(by_shares.placement.stage_starts, ElementsAre(2));
  EXPECT_THAT(indices_of(plan(spare, {.tensor_split = {99, 1}})), ElementsAre(0));
  const engine::MemoryPlan by_memory =
      plan({1 << 30, size_t{5} << 29}, {.other_devices = std::vector{Device{DeviceKind::kCpu, 1}}});
  EXPECT_THAT(by_memory.placement.stage_starts, ElementsAre(2));
}

}  // namespace
}  // namespace qmill::test
