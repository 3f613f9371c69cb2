#include "qmill/model.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <new>
#include <set>

#include "engine/fit.h"
#include "support/allocation_budget.h"
#include "support/device_test.h"
#include "support/random.h"
#include "support/tiny_llama.h"

namespace qmill::test {
namespace {

using Ids = std::vector<int32_t>;

constexpr int kVocab = TinyLlama::kVocab;

Format all_f16(const std::string&) { return Format::kF16; }

/// As Q4_K_M mixes them, and with one layer whose gate and up matrices differ.
Format mixed(const std::string& name) {
  if (name == "blk.1.ffn_up") return Format::kQ8_0;
  const bool wide = name == "output" || name.ends_with("attn_v") || name.ends_with("ffn_down");
  return wide ? Format::kQ6_K : Format::kQ4_K;
}

class ModelTest : public DeviceTest {
 protected:
  Model load(ModelOptions options = {}) {
    options.device = device();
    options.threads = 2;
    return Model(folder_.write("m.gguf", llama_.file.bytes()), options);
  }

  Ids random_ids(int count) {
    Ids ids(count);
    for (int32_t& id : ids) id = static_cast<int32_t>(random_.integer(0, kVocab - 1));
    return ids;
  }

  static std::vector<float> logits(Model& model, const std::vector<Input>& inputs,
                                   LogitRows rows = LogitRows::kAll) {
    size_t count = 0;
    for (const Input& input : inputs) count += rows == LogitRows::kAll ? input.tokens.size() : 1;
    std::vector<float> out(count * kVocab, NAN);
    model.logits(inputs, rows, out);
    return out;
  }

  /// Whether each row is within `tolerance_` of its reference, in relative Euclidean norm.
  testing::AssertionResult matches(std::span<const float> got,
                                   std::span<const std::vector<double>> wanted) const {
    if (got.size() != wanted.size() * kVocab) return testing::AssertionFailure() << "wrong size";
    for (size_t row = 0; row < wanted.size(); ++row) {
      double errors = 0, values = 0;
      for (int i = 0; i < kVocab; ++i) {
        errors += std::pow(got[row * kVocab + i] - wanted[row][i], 2);
        values += std::pow(wanted[row][i], 2);
      }
      if (const double error = std::sqrt(errors / values); !(error <= tolerance_)) {
        return testing::AssertionFailure() << "row " << row << " is off by " << error;
      }
    }
    return testing::AssertionSuccess();
  }

  /// A prompt, then one token a step.
  void expect_prefill_and_decode_match(const ModelOptions& options = {}) {
    const Ids ids = random_ids(70);
    const Rows wanted = llama_.logits(ids, options.kv_type);
    Model model = load(options);
    EXPECT_TRUE(
        matches(logits(model, {{0, std::span(ids).first(60)}}), std::span(wanted).first(60)));
    for (int t = 60; t < 70; ++t) {  // Into a second page.
      ASSERT_TRUE(matches(logits(model, {{0, {&ids[t], 1}}}), {&wanted[t], 1})) << t;
    }
  }

  /// Whether each token from `first` on is the reference's likeliest, up to rounding.
  void expect_greedy(const Ids& ids, size_t first) const {
    const Rows wanted = llama_.logits(ids);
    for (size_t t = first; t < ids.size(); ++t) {
      EXPECT_NEAR(wanted[t - 1][ids[t]], std::ranges::max(wanted[t - 1]), 5 * tolerance_) << t;
    }
  }

  TinyLlama llama_{all_f16};
  /// Some twenty values on a token's way are rounded to f16, and on a GPU two to bf16.
  double tolerance_ = 0.005;
  TempFolder folder_;
  Random random_{2};
};
QMILL_TEST_ON_EVERY_DEVICE(ModelTest);

TEST_P(ModelTest, DenseWeightsMatchReference) { expect_prefill_and_decode_match(); }

TEST_P(ModelTest, MixedFormatsMatchReference) {
  llama_ = TinyLlama(mixed);
  // The CPU and the int8 path round the inputs of nine products to 8 bits, which costs 0.5% each.
  if (!on_hopper()) tolerance_ = 0.04;
  expect_prefill_and_decode_match();
}

TEST_P(ModelTest, TheEmbeddingServesAsAMissingHead) {
  llama_.file.tensors.erase("output.weight");
  expect_prefill_and_decode_match();
}

TEST_P(ModelTest, ABf16CacheMatchesReference) {
  tolerance_ = 0.02;
  expect_prefill_and_decode_match({.kv_type = KvType::kBF16});
}

TEST_P(ModelTest, QuantizedCachesMatchAReferenceThatRoundsAlike) {
  // What is left are values that land on the other side of a code's boundary. A GPU's bf16 inputs
  // move more of them there, and so would a second layer.
  llama_ = TinyLlama(all_f16, 1);
  for (const auto& [type, on_cpu, on_gpu] : {std::tuple{KvType::kInt8, 0.005, 0.02},
                                             {KvType::kFp8, 0.02, 0.05},
                                             {KvType::kNvfp4, 0.05, 0.12}}) {
    tolerance_ = device().is_cuda() ? on_gpu : on_cpu;
    expect_prefill_and_decode_match({.kv_type = type});
  }
}

TEST_P(ModelTest, DiscardedTokensLeaveNoTraceInOneLayerAndDrawsGoOn) {
  // With one layer, a token's key and value do not depend on the tokens before it.
  llama_ = TinyLlama(all_f16, 1);
  Ids held = random_ids(90), drawn;
  Model model = load({.context = 100});
  model.set_sampling(0, {.temperature = 1e9F});
  model.submit(std::vector<Input>{{0, held}});
  while (drawn.size() < 200) {
    if (held.size() == 100) {
      model.discard(0, 3, 48);
      held.erase(held.begin() + 3, held.begin() + 51);
    }
    held.push_back(drawn.emplace_back(model.collect().at(0)));
    model.submit(std::vector<Input>{{0}});
  }
  held.push_back(1);
  EXPECT_TRUE(matches(logits(model, {{0, {&held.back(), 1}}}), {&llama_.logits(held).back(), 1}));
  // 200 fair draws from 203 tokens give about 127 different ones, and a period of 48 fewer than 60.
  EXPECT_GT(std::set(drawn.begin(), drawn.end()).size(), 100);
}

TEST_P(ModelTest, QuantizingAtLoadShrinksTheWeightsAndKeepsTheLogits) {
  EXPECT_LT(load({.quant = Format::kQ8_0}).info().weight_bytes, 0.6 * load().info().weight_bytes);
  tolerance_ = 0.05;  // Nine products, with 8-bit weights and on the CPU 8-bit inputs.
  expect_prefill_and_decode_match({.quant = Format::kQ8_0});
}

TEST_P(ModelTest, EveryChunkSizeMatchesReference) {
  const Ids ids = random_ids(TinyLlama::kContext);
  const Rows wanted = llama_.logits(ids);
  for (const int chunk : {1, 37, 64, 299, 2048}) {
    Model model = load({.chunk = chunk});
    EXPECT_TRUE(matches(logits(model, {{0, ids}}), wanted)) << chunk;
    model.truncate(0, 100);
    EXPECT_TRUE(matches(logits(model, {{0, std::span(ids).subspan(100)}}, LogitRows::kLast),
                        {&wanted.back(), 1}))
        << chunk;
  }
}

TEST_P(ModelTest, RandomBatchesMatchReference) {
  constexpr int kSequences = 5;
  constexpr int kLength = 140;
  std::vector<Ids> ids;
  std::vector<Rows> reference;
  for (int s = 0; s < kSequences; ++s) {
    reference.push_back(llama_.logits(ids.emplace_back(random_ids(kLength))));
  }
  Model model = load({.chunk = 50, .sequences = kSequences});
  for (int step = 0; step < 40; ++step) {
    const bool decode = random_.coin();
    const LogitRows rows = random_.pick({LogitRows::kAll, LogitRows::kLast});
    std::vector<Input> inputs;
    Rows wanted;
    for (int64_t i = 0, first = random_.integer(0, 9), n = random_.integer(1, 5); i < n; ++i) {
      const auto s = static_cast<int>((first + 2 * i) % kSequences);
      const int64_t count = decode ? 1 : random_.pick({1, 2, 17, 66});
      if (model.length(s) + count > kLength) model.truncate(s, random_.pick({0, 63, 64}));
      const int64_t end = model.length(s) + count;
      inputs.push_back({s, std::span(ids[s]).subspan(end - count, count)});
      wanted.insert(wanted.end(),
                    reference[s].begin() + end - (rows == LogitRows::kAll ? count : 1),
                    reference[s].begin() + end);
    }
    ASSERT_TRUE(matches(logits(model, inputs, rows), wanted)) << "step " << step;
  }
}

TEST_P(ModelTest, TheSameBatchGivesTheSameBits) {
  const Ids ids = random_ids(40);
  std::vector<Input> prompts, next;
  for (int s = 0; s < 33; ++s) {
    prompts.push_back({s, std::span(ids).first(1 + s % 7)});
    next.push_back({s, {&ids[s], 1}});
  }
  Model model = load({.sequences = 33});
  const auto first = std::pair{logits(model, prompts), logits(model, next)};
  for (int s = 0; s < 33; ++s) model.truncate(s, 0);
  EXPECT_EQ(logits(model, prompts), first.first);
  EXPECT_EQ(logits(model, next), first.second);
}

TEST_P(ModelTest, APromptInALargeBatchMatchesItsLoneRun) {
  const Ids ids = random_ids(40);
  Model model = load({.sequences = 33});
  std::vector<Input> prompts, next;
  for (int s = 0; s < 33; ++s) {
    const bool copy = s == 0 || s == 31;
    prompts.push_back({s, copy ? std::span(ids).first(39) : std::span(ids).last(1 + s)});
    next.push_back({s, {&ids[copy ? 39 : s], 1}});
  }
  Rows alone;
  for (const Input& input : {prompts[0], next[0]}) {
    const std::vector<float> row = logits(model, {input}, LogitRows::kLast);
    alone.emplace_back(row.begin(), row.end());
  }
  model.truncate(0, 0);
  for (const int step : {0, 1}) {
    const std::vector<float> rows = logits(model, step == 0 ? prompts : next, LogitRows::kLast);
    for (const int s : {0, 31}) {
      EXPECT_TRUE(matches(std::span(rows).subspan(s * kVocab, kVocab), {&alone[step], 1}));
    }
  }
}

TEST_P(ModelTest, StepsSubmittedFarAheadGenerateGreedily) {
  std::vector<Ids> ids = {random_ids(55), random_ids(3)};
  Model model = load({.sequences = 2});
  model.submit(std::vector<Input>{{0, ids[0]}, {1, ids[1]}});
  for (int step = 0; step < 20; ++step) model.submit(std::vector<Input>{{0}, {1}});
  EXPECT_EQ(model.pending(), 21);
  EXPECT_EQ(model.length(0), 75);
  while (model.pending() > 0) {
    const Ids tokens = model.collect();
    for (const int s : {0, 1}) ids[s].push_back(tokens.at(s));
  }
  expect_greedy(ids[0], 55);
  expect_greedy(ids[1], 3);
}

TEST_P(ModelTest, SequencesJoinAndLeaveARunningBatch) {
  std::vector<Ids> ids = {random_ids(9), random_ids(70), random_ids(1)};
  const std::vector<std::vector<Input>> steps = {
      {{0, ids[0]}}, {{0}}, {{1, ids[1]}, {0}}, {{1}, {0}},      {{0}, {1}},
      {{2, ids[2]}}, {{1}}, {{2}, {0}, {1}},    {{2}, {0}, {1}}, {{2}}};
  Model model = load({.chunk = 32, .sequences = 3});
  for (const auto& step : steps) model.submit(step);
  for (const auto& step : steps) {
    const Ids tokens = model.collect();
    for (size_t i = 0; i < step.size(); ++i) ids[step[i].sequence].push_back(tokens.at(i));
  }
  expect_greedy(ids[0], 9);
  expect_greedy(ids[1], 70);
  expect_greedy(ids[2], 1);
}

TEST_P(ModelTest, ASeedFixesWhatIsGenerated) {
  const Ids prompt = random_ids(5);
  Model model = load();
  const auto generate = [&](uint64_t seed) {
    model.truncate(0, 0);
    model.set_sampling(0, {.top_k = 50, .temperature = 1, .seed = seed});
    Ids tokens;
    for (Input input{0, prompt}; tokens.size() < 12; input = {0}) {
      model.submit({&input, 1});
      tokens.push_back(model.collect().at(0));
    }
    return tokens;
  };
  const Ids first = generate(1);
  EXPECT_NE(generate(2), first);
  EXPECT_EQ(generate(1), first);
}

TEST_P(ModelTest, ARejectedStepChangesNothing) {
  const Ids ids = random_ids(129);
  const auto first = [&](size_t count) { return std::span(ids).first(count); };
  Model model = load({.context = 128, .sequences = 2, .cache_tokens = 128});
  const auto submitting = [&](const std::vector<Input>& inputs) {
    return [&model, inputs] { model.submit(inputs); };
  };
  const Ids outside = {1, kVocab};
  EXPECT_THAT(submitting({}), Rejects("at least one input"));
  EXPECT_THAT(submitting({{0, ids}}), Rejects("129 tokens do not fit the context of 128"));
  EXPECT_THAT(submitting({{0, first(65)}, {1, first(1)}}), Rejects("the KV cache is full"));
  EXPECT_THAT(submitting({{0, first(2)}, {2, first(2)}}), Rejects("no sequence 2"));
  EXPECT_THAT(submitting({{0, first(2)}, {0, first(2)}}), Rejects("occurs twice"));
  EXPECT_THAT(submitting({{0, first(2)}, {1, outside}}), Rejects("token id 203 is outside"));
  EXPECT_THAT(submitting({{0}}), Rejects("has no sample to continue from"));
  EXPECT_THAT([&] { model.collect(); }, Rejects("no step to collect"));
  EXPECT_THAT([&] { model.truncate(0, 1); }, Rejects("it has 0"));
  EXPECT_THAT([&] { model.set_sampling(0, {.top_p = 2}); }, Rejects("top_p is 2"));
  EXPECT_THAT(
      [&] {
        model.logits(std::vector<Input>{{0, first(1)}}, LogitRows::kAll, {});
      },
      Rejects("must have 1 rows of 203"));
  EXPECT_TRUE(matches(logits(model, {{0, first(128)}}), llama_.logits(first(128))));
}

TEST_P(ModelTest, AFullCacheServesAgainOnceASequenceLeaves) {
  Ids ids = random_ids(64);
  Model model = load({.context = 128, .sequences = 2, .cache_tokens = 128});
  model.submit(std::vector<Input>{{0, ids}, {1, ids}});
  EXPECT_THAT([&] { model.submit(std::vector<Input>{{0}}); }, Rejects("the KV cache is full"));
  model.truncate(1, 0);
  model.submit(std::vector<Input>{{0}});
  while (model.pending() > 0) ids.push_back(model.collect().at(0));
  expect_greedy(ids, 64);
}

TEST_P(ModelTest, AStepThatRunsOutOfMemoryCanBeRepeated) {
  Ids ids = random_ids(60);
  Model model = load({.chunk = 32});
  int failures = 0;
  // Each allocation of each step fails in turn. Steps cross a page, and wrap the table of samples.
  for (size_t held = 0; ids.size() < 72; held = ids.size() - 1) {
    const Input input{0, std::span(ids).subspan(held)};
    for (int64_t calls = 0; model.pending() == 0; ++calls) {
      try {
        const AllocationBudget budget({.calls = calls});
        model.submit({&input, 1});
      } catch (const std::bad_alloc&) {
        ++failures;
        ASSERT_EQ(model.length(0), held);
      }
    }
    ids.push_back(model.collect().at(0));
  }
  EXPECT_GT(failures, 12);
  expect_greedy(ids, 60);
}

TEST_P(ModelTest, ALoadThatRunsOutOfMemoryCanBeRepeated) {
  const auto path = folder_.write("m.gguf", llama_.file.bytes());
  std::optional<Model> model;
  for (int64_t calls = 0; !model; calls += 1 + calls / 8) {
    try {
      const AllocationBudget budget({.calls = calls});
      model.emplace(path, ModelOptions{.device = device(), .threads = 2});
    } catch (const std::bad_alloc&) {
      continue;
    }
  }
  const Ids ids = random_ids(5);
  EXPECT_TRUE(matches(logits(*model, {{0, ids}}), llama_.logits(ids)));
}

TEST_P(ModelTest, TwoThreadsLoadAndRunTheirOwnModelsAtOnce) {
  const auto path = folder_.write("m.gguf", llama_.file.bytes());
  const auto generate = [&](Ids ids) {
    Model model(path, {.device = device(), .threads = 2});
    model.submit(std::vector<Input>{{0, ids}});
    for (int step = 0; step < 80; ++step) model.submit(std::vector<Input>{{0}});
    while (model.pending() > 0) ids.push_back(model.collect().at(0));
    return ids;
  };
  const Ids first = random_ids(30), second = random_ids(7);
  std::future<Ids> other = std::async(std::launch::async, generate, first);
  const Ids own = generate(second);
  EXPECT_EQ(other.get(), generate(first));
  EXPECT_EQ(own, generate(second));
}

TEST_P(ModelTest, DamagedWeightsAreAnErrorAndNoToken) {
  llama_.file.tensors["output_norm.weight"].data.replace(0, 4, bytes_of(NAN));
  const Ids ids = random_ids(3);
  Model model = load();
  model.submit(std::vector<Input>{{0, ids}});
  model.submit(std::vector<Input>{{0}});
  EXPECT_THAT([&] { model.collect(); }, Rejects<Error>("not finite"));
  EXPECT_THAT([&] { logits(model, {{0, ids}}); }, Rejects<Error>("not finite"));
  EXPECT_EQ(model.length(0), 4);
}

TEST_P(ModelTest, NamesWhatIsWrongWithAFile) {
  const GgufFile good = llama_.file;
  GgufFile& file = llama_.file;
  const auto refused = [&](const char* words) {
    EXPECT_THAT([&] { load(); }, Rejects<FileError>(words));
    file = good;
  };
  file.keys["general.architecture"] = "mamba";
  refused("the architecture \"mamba\", which qmill does not implement");
  file.keys["llama.attention.clamp_kqv"] = 8.0F;
  refused("the setting llama.attention.clamp_kqv, which qmill does not implement");
  file.keys["prism.hadamard.version"] = 1U;
  refused("the setting prism.hadamard.version");
  file.keys["llama.rope.scaling.type"] = "longrope";
  refused("llama.rope.scaling.type is longrope");
  file.keys["llama.attention.head_count_kv"] = 3U;
  refused("3 KV heads do not divide");
  file.keys["llama.block_count"] = 0U;
  refused("llama.block_count is 0");
  file.keys["llama.block_count"] = 1U;
  refused("has tensor blk.1.attn_k.weight and 8 more");
  file.keys["llama.feed_forward_length"] = 256U;
  refused("blk.0.ffn_gate.weight is [512, 256], and the settings call for [256, 256]");
  file.tensors.erase("blk.1.ffn_up.weight");
  refused("lacks tensor blk.1.ffn_up.weight");
  file.tensors["output.weight"].type = 25;
  refused("output.weight is stored as I16");
}

TEST_P(ModelTest, NamesAnImpossibleOption) {
  EXPECT_THAT([&] { load({.context = -1}); }, Rejects("context is -1"));
  EXPECT_THAT([&] { load({.chunk = 0}); }, Rejects("chunk is 0"));
  EXPECT_THAT([&] { load({.sequences = 0}); }, Rejects("sequences is 0"));
  EXPECT_THAT([&] { load({.context = 1 << 24, .sequences = 1024}); },
              Rejects<OutOfMemory>("does not fit"));
  llama_ = TinyLlama(mixed);
  EXPECT_THAT([&] { load({.quant = Format::kQ8_0}); }, Rejects("is already Q4_K"));
}

TEST_P(ModelTest, TheDefaultContextIsCutToWhatFits) {
  EXPECT_EQ(load().info().context, TinyLlama::kContext);
  llama_.file.keys["llama.context_length"] = 1U << 24;
  const io::Checkpoint checkpoint = io::open_checkpoint(folder_.write("m", llama_.file.bytes()));
  constexpr size_t kFree = 1 << 30;
  const auto bytes_within = [&](size_t free) {
    const engine::Machine machine{[=](Device) { return free; }};
    return engine::plan_memory(checkpoint, {.device = device()}, machine).stages[0].total_bytes();
  };
  EXPECT_LE(bytes_within(kFree), kFree);
  EXPECT_GE(bytes_within(kFree), kFree / 2);
  EXPECT_THAT([&] { bytes_within(1 << 20); }, Rejects<OutOfMemory>("GB for weights"));
}

TEST_P(ModelTest, ASchedulersPoolIsCutBeforeItsContext) {
  llama_.file.keys["llama.context_length"] = 1U << 16;
  const io::Checkpoint checkpoint = io::open_checkpoint(folder_.write("m", llama_.file.bytes()));
  const auto plan = [&](int sequences) {
    return engine::plan_memory(checkpoint, {.device = device(), .sequences = sequences},
                               {[](Device) { return size_t{1} << 30; }},
                               engine::Driver::kScheduler);
  };
  EXPECT_EQ(plan(0).cache_tokens, 1 << 16);
  EXPECT_EQ(plan(2).cache_tokens, 2 << 16);
  EXPECT_EQ(plan(64).limits.context, 1 << 16);
  EXPECT_GE(plan(64).stages[0].total_bytes(), 1 << 29);
}

TEST_P(ModelTest, ProgressReachesTheTotalAndCanCancel) {
  std::vector<size_t> reports;
  const Model model = load({.progress = [&](size_t done, size_t) { reports.push_back(done); }});
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_EQ(reports.back(), model.info().weight_bytes);
  EXPECT_THAT([&] { load({.progress = [](size_t, size_t) { throw Error("stop"); }}); },
              Rejects<Error>("stop"));
}

}  // namespace
}  // namespace qmill::test
