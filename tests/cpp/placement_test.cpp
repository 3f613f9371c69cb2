// Models whose weights lie partly on the host.
#include "engine/placement.h"

#include "engine/fit.h"
#include "engine/networks.h"
#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/random.h"
#include "support/tiny_llama.h"

namespace qmill::test {
namespace {

using models::Placement;

/// Logits have a deviation of 1, and rounding costs them 0.5%.
constexpr double kTolerance = 0.025;

/// Six layers, of which those in [1, `expert_layers`) have experts.
models::DecoderConfig config_with(int expert_layers) {
  models::DecoderConfig config;
  for (int layer = 0; layer < 6; ++layer)
    config.layers.push_back({.experts = layer > 0 && layer < expert_layers});
  return config;
}

TEST(Placement, OptionsCountLayersAsLlamaCppDoes) {
  const auto asked = [](const ModelOptions& options, int expert_layers = 5) {
    return engine::asked_placement(options, config_with(expert_layers));
  };
  EXPECT_EQ(asked({}), std::nullopt);
  EXPECT_EQ(asked({.gpu_layers = INT32_MAX}), Placement{});
  EXPECT_EQ(asked({.gpu_layers = 7}), Placement{});
  EXPECT_EQ(asked({.gpu_layers = 6}), Placement{.host_layers = 1});
  EXPECT_EQ(asked({.gpu_layers = 1}), Placement{.host_layers = 6});
  EXPECT_EQ(asked({.cpu_expert_layers = 99}), Placement{.host_expert_layers = 5});
  EXPECT_EQ(asked({.cpu_expert_layers = 99}, 0), Placement{});
}

TEST(Placement, TheHostTakesTheLeastThatHelpsAndExpertsFirst) {
  for (const int expert_layers : {0, 4, 6}) {
    for (int needed = 1; needed <= 14; ++needed) {
      const Placement found =
          engine::least_placement(config_with(expert_layers), true, [&](const Placement& tried) {
            return tried.host_layers + tried.host_expert_layers >= needed;
          });
      EXPECT_EQ(found, (Placement{std::clamp(needed - expert_layers, 0, 6),
                                  std::min(needed, expert_layers), true}));
    }
  }
}

TEST(Placement, ALayersNumberMatchesWhole) {
  const Placement placement{.host_layers = 2};
  EXPECT_EQ(placement.of_projection(models::layer_prefix(1) + "attn_q"), models::Site::kHost);
  EXPECT_EQ(placement.of_projection(models::layer_prefix(10) + "attn_q"), models::Site::kDevice);
}

class Offloading : public DeviceTest {
 protected:
  io::Checkpoint open(const TinyLlama& llama) const {
    return io::open_checkpoint(folder_.write("m.gguf", llama.file.bytes()));
  }

  /// Runs a prompt from an empty cache, measuring first as the engine does.
  std::vector<double> logits_of(Stages& stages, const engine::Networks& networks,
                                const std::vector<int32_t>& ids, models::Offload::Sizes& sizes) {
    const auto list = [&](const std::vector<double>& values) {
      return DeviceTensor::of(ctx(), DType::kI32, {std::ssize(values)}, values);
    };
    const int64_t count = std::ssize(ids);
    const DeviceTensor tokens = list({ids.begin(), ids.end()});
    const DeviceTensor length = list({static_cast<double>(count)});
    const DeviceTensor starts = list({0, static_cast<double>(count)});
    const DeviceTensor page_table = DeviceTensor::of(ctx(), DType::kI32, {1, 2}, {1, 0});
    const std::vector<int64_t> pages = {2, TinyLlama::kKvHeads, kPageTokens, TinyLlama::kHeadDim};
    const DeviceTensor keys(ctx(), DType::kF16, pages), values(ctx(), DType::kF16, pages);
    const DeviceTensor residual(ctx(), DType::kF32, {count, TinyLlama::kHidden});
    const DeviceTensor logits(ctx(), DType::kF32, {count, TinyLlama::kVocab});
    // In a single pass, the layers can share one cache.
    const std::vector<models::BlockState> states(
        networks.decoder.blocks(),
        {.cache = {{keys.view()}, {values.view()}, TinyLlama::kHeadDim},
         .paged_batch = {length.view(), page_table.view(), starts.view()}});
    const auto pass = [&](models::Arena arena, models::Offload& offload) {
      models::Runner run(stages[0], arena, &offload);
      networks.decoder.embed(run, tokens.view(), residual.view());
      networks.decoder.run_blocks(run, states, tokens.view(), residual.view());
      networks.decoder.project(run, residual.view(), logits.view());
      return run.scratch().peak();
    };

    models::Offload measure(stages, 0, *networks.host);
    const Buffer scratch(device(), pass(models::Arena(device()), measure));
    sizes = measure.measured();
    models::Offload offload(stages, 0, *networks.host, sizes);
    synchronize(ctx());
    pass(models::Arena(scratch), offload);
    stages.synchronize();
    return logits.download();
  }

 private:
  TempFolder folder_;
};
QMILL_TEST_ON_EVERY_DEVICE(Offloading);

TEST_P(Offloading, LogitsMatchReferenceOnTheHostAndStreamed) {
  const TinyLlama llama([](const std::string&) { return Format::kF16; }, 3);
  const io::Checkpoint file = open(llama);
  const Buffer memory(device(), 8 << 20);
  Random random(1);
  Stages stages(std::array{device()}, 2);
  for (const Placement& placement : {Placement{1, 0, false}, {2, 0, true}, {3, 0, true}}) {
    const engine::Networks networks = engine::load_networks(
        stages, file, {.threads = 2}, {}, placement, std::array{models::Arena(memory)});
    EXPECT_EQ(networks.host->copy_bytes() > 0, placement.streams);
    for (const int count : {1, 5, 70}) {
      std::vector<int32_t> ids(count);
      for (int32_t& id : ids) id = random.count(0, TinyLlama::kVocab - 1);
      models::Offload::Sizes sizes;
      const std::vector<double> got = logits_of(stages, networks, ids, sizes);
      EXPECT_EQ(sizes.slot_bytes > 0, placement.streams && count == 70);
      const Rows wanted = llama.logits(ids);
      for (size_t i = 0; i < got.size(); ++i) {
        ASSERT_NEAR(got[i], wanted[i / TinyLlama::kVocab][i % TinyLlama::kVocab], kTolerance)
            << count << " tokens, with " << placement.host_layers << " layers on the host";
      }
    }
  }
}

TEST_P(Offloading, OnlyAGpuThatIsTooSmallLeavesLayersToTheHost) {
  const TinyLlama llama([](const std::string&) { return Format::kF32; }, 8);
  const io::Checkpoint file = open(llama);
  const auto plan = [&](size_t free, std::optional<int> gpu_layers = {}) {
    return engine::plan_memory(file, {.device = device(), .context = 64, .gpu_layers = gpu_layers},
                               {[=](Device) { return free; }});
  };
  const engine::MemoryPlan whole = plan(1 << 30);
  EXPECT_FALSE(whole.placement.any());
  EXPECT_EQ(plan(1 << 30, 6).placement.host_layers, device().is_cuda() ? 3 : 0);
  if (!device().is_cuda()) return;

  const size_t scarce =
      (256 << 20) + whole.stages[0].total_bytes() - whole.stages[0].weight_bytes / 3;
  const engine::MemoryPlan shared = plan(scarce);
  EXPECT_THAT(shared.placement.host_layers, testing::AllOf(testing::Ge(3), testing::Le(5)));
  EXPECT_LE(shared.stages[0].total_bytes(), scarce - (256 << 20));
  EXPECT_THAT([&] { plan(scarce, 99); }, Rejects<OutOfMemory>("does not fit"));
}

}  // namespace
}  // namespace qmill::test
