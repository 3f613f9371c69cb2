#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <deque>
#include <map>

#include "support/random_cases.h"
#include "support/simulated_device.h"

namespace qmill::test {
namespace {

using engine::Limits;
using Ids = std::vector<int32_t>;

constexpr int32_t kStopId = 0;

Ids random_ids(Random& random, int count, Ids start = {}) {
  while (count-- > 0) start.push_back(random.count(1, SimulatedDevice::kVocab - 1));
  return start;
}

/// What a request gives on its own, by the definition of its options.
std::pair<Ids, Finish> alone(const Request& request, int context) {
  Ids text = request.prompt, answer;
  while (std::ssize(answer) != request.max_tokens) {
    answer.push_back(
        SimulatedDevice::draw(text, {request.sampling, static_cast<int32_t>(answer.size())}));
    text.push_back(answer.back());
    if (answer.back() == kStopId && !request.ignore_eos) return {answer, Finish::kStop};
    if (std::ssize(text) <= context || std::ssize(answer) == request.max_tokens) continue;
    if (!request.keep) return {answer, Finish::kContext};
    text.erase(text.begin() + *request.keep,
               text.begin() + *request.keep + (context - *request.keep) / 2);
  }
  return {answer, Finish::kLength};
}

/// A scheduler on a simulated device, whose books are checked after every step.
class Simulation {
 public:
  struct Result {
    Request request;
    Ids tokens{};
    int cached_tokens = 0;
    Finish finish = Finish::kNone;
    std::string error{};
  };

  /// With `ahead`, each step is planned before the samples of the one before it arrive.
  explicit Simulation(const Limits& limits, bool ahead = true,
                      const engine::DraftPolicy& policy = {.fixed = true})
      : scheduler(limits,
                  {.architecture = {},
                   .device = {},
                   .vocab_size = SimulatedDevice::kVocab,
                   .context = limits.context,
                   .stop_ids = {kStopId}},
                  policy),
        device(limits),
        limits_(limits),
        ahead_(ahead) {}

  RequestId add(const Request& request) {
    results.push_back({request});
    scheduler.add(std::ssize(results) - 1, request);
    return std::ssize(results) - 1;
  }

  /// With `fails`, the device refuses the step.
  void step(bool fails = false) {
    const engine::Step& step = scheduler.plan();
    const bool runs = !step.rows.empty() && !fails;
    if (runs) {
      in_flight_.push_back(device.run(step, scheduler.cache()));
      scheduler.commit();
    } else if (fails) {
      scheduler.abort("refused");
    }
    for (; std::ssize(in_flight_) > (runs && ahead_ ? 1 : 0); in_flight_.pop_front()) {
      for (const auto& samples : in_flight_.front()) scheduler.accept(samples);
    }
    device.take_snapshots(scheduler.take_snapshots());
    for (const Update& update : scheduler.take_updates()) {
      Result& result = results.at(update.request);
      EXPECT_EQ(result.finish, Finish::kNone);
      result.tokens.insert(result.tokens.end(), update.tokens.begin(), update.tokens.end());
      result.cached_tokens = update.cached_tokens;
      result.finish = update.finish;
      result.error = update.error;
    }
    expect_no_leak();
  }

  /// Runs until all requests have ended, each as it would have on its own.
  void finish() {
    int steps = 0;
    do {
      step();
    } while (scheduler.has_work() && ++steps < 100000 && !testing::Test::HasFailure());
    for (const Result& result : results) {
      auto [tokens, finish] = alone(result.request, limits_.context);
      if (std::ranges::count(result.request.prompt, SimulatedDevice::kPoison) > 0) {
        tokens.clear();
        EXPECT_NE(result.finish, Finish::kNone);
      } else if (result.finish == Finish::kCancelled || result.error == "refused") {
        tokens.resize(std::min(tokens.size(), result.tokens.size()));
      } else {
        EXPECT_EQ(result.finish, finish);
      }
      EXPECT_EQ(result.tokens, tokens);
    }
    EXPECT_TRUE(scheduler.running().empty());
  }

  /// Runs one request to its end.
  const Result& answer(const Request& request) {
    add(request);
    finish();
    return results.back();
  }

  engine::Scheduler scheduler;
  SimulatedDevice device;
  std::deque<Result> results;

 private:
  /// Each unit has exactly the holders that the running requests account for.
  void expect_no_leak() const {
    const std::span pools = scheduler.cache().pools();
    std::vector<std::map<int32_t, int>> holders(pools.size());
    for (const auto& job : scheduler.running()) {
      for (size_t g = 0; g + 1 < pools.size(); ++g) {
        const auto& [pages, first_held] = job->sequence.tables[g];
        for (const int32_t page : std::span(pages).subspan(first_held)) ++holders[g][page];
      }
      if (job->sequence.snapshot != engine::kNoUnit) ++holders.back()[job->sequence.snapshot];
    }
    size_t published = 0;
    for (size_t p = 0; p < pools.size(); ++p) {
      EXPECT_EQ(pools[p].available(), pools[p].size() - std::ssize(holders[p]));
      for (int32_t unit = 0; unit < pools[p].size(); ++unit) {
        EXPECT_EQ(pools[p].holders(unit), holders[p][unit]);
        published += pools[p].is_published(unit) ? 1 : 0;
      }
    }
    if (scheduler.stats().running + scheduler.stats().waiting > 0) return;
    EXPECT_LE(scheduler.cache().known_prefixes(), published * limits_.pages_per_sequence());
  }

  Limits limits_;
  bool ahead_;
  std::deque<SimulatedDevice::Samples> in_flight_;
};

Limits random_tight_limits(Random& random) {
  Limits limits{.context = random.pick({70, 128, 300, 700}),
                .chunk = random.pick({7, 64, 100, 512}),
                .sequences = random.count(1, 6),
                .drafts = random.pick({0, 0, 1, 5, 15})};
  const int kinds = random.count(1, 7);
  const auto add_group = [&](int window) {
    limits.groups.push_back(
        {window, limits.held_pages(window, limits.chunk) + random.pick({0, 1, 4, 30})});
  };
  if ((kinds & 1) != 0) add_group(0);
  if ((kinds & 2) != 0) add_group(random.pick({2, 24, 64, 65, 130}));
  if ((kinds & 4) != 0) {
    limits.state_floats = 1;
    limits.snapshots = random.pick({1, 3, 16});
  }
  return limits;
}

/// Its prompt often starts with part of an earlier request's prompt and answer.
Request random_request(Random& random, const Simulation& simulation, int context) {
  Ids prompt;
  if (!simulation.results.empty() && random.count(0, 3) > 0) {
    const Simulation::Result& earlier =
        simulation.results[random.integer(0, std::ssize(simulation.results) - 1)];
    prompt = earlier.request.prompt;
    prompt.insert(prompt.end(), earlier.tokens.begin(), earlier.tokens.end());
    if (random.coin()) prompt.resize(random.integer(1, std::ssize(prompt)));
  }
  prompt = random_ids(random, random.pick({prompt.empty() ? 1 : 0, 1, 63, 64, 200}), prompt);
  prompt.resize(std::min<size_t>(prompt.size(), context));
  std::ranges::replace(prompt, SimulatedDevice::kPoison, 1);
  if (random.count(0, 9) == 0) prompt.back() = SimulatedDevice::kPoison;
  return {.prompt = prompt,
          .max_tokens = random.pick({0, 1, 2, 70, 200}),
          .sampling = {.seed = static_cast<uint64_t>(random.count(0, 1))},
          .ignore_eos = random.coin(),
          .keep = random.coin() ? std::optional(random.pick({0, 4, 66})) : std::nullopt,
          .use_cache = random.count(0, 7) > 0};
}

TEST(Scheduler, RandomTrafficInATightPoolGivesEveryRequestItsOwnAnswer) {
  int64_t preemptions = 0, cached_tokens = 0, accepted_tokens = 0;
  for_random_cases(250, [&](Random& random, uint64_t) {
    const Limits limits = random_tight_limits(random);
    Simulation simulation(limits, random.coin(),
                          {.token_cost = 0.1, .draft_cost = 0.4, .fixed = random.coin()});
    for (int step = 0; step < 300 && !testing::Test::HasFailure(); ++step) {
      for (int i = random.count(0, 12) == 0 ? random.count(1, 3) : 0; i > 0; --i) {
        simulation.add(random_request(random, simulation, limits.context));
      }
      const RequestId other = random.integer(0, std::ssize(simulation.results));
      if (random.count(0, 30) == 0) simulation.scheduler.cancel(other);
      if (random.count(0, 10) == 0) simulation.scheduler.set_paused(other, random.coin());
      simulation.step(random.count(0, 200) == 0);
    }
    for (RequestId id = 0; id < std::ssize(simulation.results); ++id)
      simulation.scheduler.set_paused(id, false);
    simulation.finish();
    preemptions += simulation.scheduler.stats().preemptions;
    cached_tokens += simulation.scheduler.stats().cached_tokens;
    accepted_tokens += simulation.scheduler.stats().accepted_tokens;
  });
  EXPECT_GT(preemptions, 0);
  EXPECT_GT(cached_tokens, 0);
  EXPECT_GT(accepted_tokens, 0);
}

TEST(Scheduler, ACancelledRequestEndsAtOnceWhereverItIs) {
  Random random(1);
  Simulation simulation({.context = 512, .chunk = 32, .sequences = 2, .groups = {{0, 16}}});
  for (const int prompt : {3, 300, 3})
    simulation.add({.prompt = random_ids(random, prompt), .max_tokens = 99, .ignore_eos = true});
  for (int step = 0; step < 4; ++step) simulation.step();
  ASSERT_FALSE(simulation.results[0].tokens.empty());  // One decodes, one prefills, and one waits.
  ASSERT_EQ(simulation.scheduler.stats().waiting, 1);
  for (const RequestId id : {0, 1, 2}) simulation.scheduler.cancel(id);
  simulation.step();
  for (const auto& result : simulation.results) EXPECT_EQ(result.finish, Finish::kCancelled);
  EXPECT_EQ(simulation.scheduler.stats().cache_use, 0);
  EXPECT_FALSE(simulation.scheduler.has_work());
}

TEST(Scheduler, DecodingGoesOnBesideALongPrompt) {
  Random random(1);
  Simulation simulation({.context = 512, .chunk = 32, .sequences = 2, .groups = {{0, 16}}}, false);
  simulation.add({.prompt = {1}, .max_tokens = 99, .ignore_eos = true});
  simulation.add({.prompt = random_ids(random, 310), .max_tokens = 1});
  for (size_t step = 1; step <= 10; ++step) {
    simulation.step();
    EXPECT_EQ(simulation.results[0].tokens.size(), step);
  }
  EXPECT_EQ(simulation.results[1].tokens.size(), 1);
}

TEST(Scheduler, APausedRequestGivesWayAndResumes) {
  Simulation simulation({.context = 128, .chunk = 32, .sequences = 1, .groups = {{0, 2}}});
  simulation.add({.prompt = {1}, .max_tokens = 20, .ignore_eos = true});
  simulation.step();
  simulation.scheduler.set_paused(0, true);
  simulation.add({.prompt = {2}, .max_tokens = 20, .ignore_eos = true});
  while (simulation.scheduler.has_work()) simulation.step();
  EXPECT_EQ(simulation.results[0].tokens.size(), 1);
  EXPECT_EQ(simulation.results[1].finish, Finish::kLength);
  simulation.scheduler.set_paused(0, false);
  simulation.finish();
}

TEST(Scheduler, ARoundIsPlannedBeforeTheOneBeforeItIsHeardOf) {
  Simulation simulation(
      {.context = 512, .chunk = 32, .sequences = 2, .groups = {{0, 8}}, .drafts = 3});
  simulation.add({.prompt = {1}, .max_tokens = 400, .ignore_eos = true});
  for (int step = 0; step < 50; ++step) simulation.step();
  EXPECT_EQ(simulation.scheduler.stats().steps, 49);  // It waits once, for the prompt's sample.
  EXPECT_EQ(simulation.scheduler.stats().drafted_rows, 47);
  simulation.finish();
}

/// The time for each token, as a share of that without drafts, by the policy's own costs.
double time_with_drafts(const engine::DraftPolicy& policy, double rate) {
  Random random(1);
  engine::Acceptance acceptance;
  double time = 0;
  int tokens = 0;
  while (tokens < 4000) {
    const engine::DraftPolicy::Candidate row{acceptance.rate(), 64};
    const int drafts = policy.drafts({&row, 1}, 15);
    time +=
        1 + drafts * (policy.token_cost + policy.draft_cost) + (drafts > 0 ? policy.round_cost : 0);
    Verdict verdict = Verdict::kAccepted;
    for (int place = 0; verdict == Verdict::kAccepted; ++place, ++tokens) {
      verdict = random.count(0, 999) < 1000 * rate ? Verdict::kAccepted : Verdict::kRejected;
      if (place == drafts) verdict = Verdict::kNone;
      acceptance.note(verdict);
    }
  }
  return time / tokens;
}

TEST(DraftPolicy, LosesLittleToBadDraftsAndGainsFromGoodOnes) {
  for (const double token_cost : {0.03, 0.15, 0.45}) {
    for (const double draft_cost : {0.0, 0.08, 0.28}) {
      const engine::DraftPolicy policy{token_cost, draft_cost, 0.05};
      for (const double rate : {0.0, 0.1, 0.3, 0.5})
        EXPECT_LT(time_with_drafts(policy, rate), 1.03)
            << token_cost << " " << draft_cost << " " << rate;
      double best = 1, tokens = 1;
      for (int drafts = 1; drafts <= 15; ++drafts) {
        tokens = 1 + 0.9 * tokens;
        best = std::min(best, (1.05 + drafts * (token_cost + draft_cost)) / tokens);
      }
      EXPECT_LT(time_with_drafts(policy, 0.9), 1.1 * best) << token_cost << " " << draft_cost;
    }
  }
}

TEST(DraftPolicy, CatchesUpOnALongPromptOnlyForALongAnswer) {
  const engine::DraftPolicy policy{0.03, 0.28, 0.03, 0.003};
  const engine::DraftPolicy::Candidate rows[] = {{0.8, 64, 8000, 20}, {0.8, 64, 8000, 500}};
  EXPECT_EQ(policy.drafts({&rows[0], 1}, 3), 0);
  EXPECT_GT(policy.drafts({&rows[1], 1}, 3), 0);
}

// A round with one draft takes 1.77 steps, and gives 1.8 or 1.95 tokens.
TEST(DraftPolicy, DoesNotDraftForAGainWithinItsOwnError) {
  const engine::DraftPolicy policy{0.03, 0.71, 0.03};
  const engine::DraftPolicy::Candidate rows[] = {{0.8, 64}, {0.95, 64}};
  EXPECT_EQ(policy.drafts({&rows[0], 1}, 3), 0);
  EXPECT_GT(policy.drafts({&rows[1], 1}, 3), 0);
}

TEST(DraftPolicy, DraftsFewerForMoreRows) {
  const engine::DraftPolicy policy{0.03, 0.08, 0.05};
  const std::vector<engine::DraftPolicy::Candidate> rows(16, {0.4, 64});
  EXPECT_GT(policy.drafts(std::span(rows).first(1), 3), 0);
  EXPECT_EQ(policy.drafts(rows, 3), 0);
}

/// The kinds of state that a model has.
struct Layers {
  const char* name;
  bool full, windowed, recurrent;
  int drafts = 0;
};

class PrefixCache : public testing::TestWithParam<Layers> {
 protected:
  static Limits limits() {
    Limits limits{.context = 2048, .chunk = 256, .sequences = 5, .drafts = GetParam().drafts};
    if (GetParam().full) limits.groups.push_back({0, 100});
    if (GetParam().windowed) limits.groups.push_back({100, 24});
    if (GetParam().recurrent) {
      limits.state_floats = 1;
      limits.snapshots = 14;
    }
    return limits;
  }

  Random random_{1};
};
INSTANTIATE_TEST_SUITE_P(, PrefixCache,
                         testing::Values(Layers{"Paged", true, false, false},
                                         Layers{"Windowed", true, true, false},
                                         Layers{"Hybrid", true, false, true},
                                         Layers{"RecurrentAndWindowed", false, true, true},
                                         Layers{"WindowedWithDrafts", true, true, false, 7},
                                         Layers{"HybridWithDrafts", true, false, true, 7}),
                         [](const auto& layers) { return layers.param.name; });

TEST_P(PrefixCache, ASystemPromptIsComputedOnceForQuestionsInTurn) {
  for (const int question : {10, 150}) {
    Simulation simulation(limits());
    const Ids system = random_ids(random_, 600);
    EXPECT_EQ(simulation.answer({random_ids(random_, question, system), 80}).cached_tokens, 0);
    for (int i = 1; i < 5; ++i) {
      const int cached =
          simulation.answer({random_ids(random_, question, system), 80}).cached_tokens;
      EXPECT_GE(cached, i == 1 ? 512 : 576) << question << " " << i;
    }
  }
}

TEST_P(PrefixCache, SnapshotsCostAPromptWithinAChunkOneStep) {
  Limits wide = limits();
  wide.chunk = 1024;
  Simulation simulation(wide);
  simulation.answer({random_ids(random_, 800), 1});
  EXPECT_EQ(simulation.scheduler.stats().steps, wide.recurrent() ? 2 : 1);
}

TEST_P(PrefixCache, ASystemPromptIsComputedOnceForQuestionsAtOnce) {
  Simulation simulation(limits());
  const Ids system = random_ids(random_, 600);
  for (int i = 0; i < 5; ++i) simulation.add({random_ids(random_, 100, system), 1});
  simulation.finish();
  EXPECT_EQ(simulation.device.computed_tokens(), 576 + 5 * (700 - 576));
}

TEST_P(PrefixCache, TheNextTurnStartsAtTheLastPageOfTheAnswer) {
  Simulation simulation(limits());
  Ids text = random_ids(random_, 100);
  for (int turn = 0; turn < 5; ++turn) {
    const int known = turn == 0 ? 0 : static_cast<int>(text.size()) - 1;
    text = random_ids(random_, 20, text);
    const auto& result = simulation.answer({.prompt = text, .max_tokens = 200, .ignore_eos = true});
    EXPECT_EQ(result.cached_tokens, known / kPageTokens * kPageTokens);
    text.insert(text.end(), result.tokens.begin(), result.tokens.end());
  }
}

TEST_P(PrefixCache, TheLeastRecentlyUsedTextIsEvicted) {
  Simulation simulation(limits());
  const Ids kept = random_ids(random_, 130), lost = random_ids(random_, 130);
  simulation.answer({lost, 1});
  simulation.answer({kept, 1});
  for (int i = 0; i < 60; ++i) {
    simulation.answer({random_ids(random_, 130), 1});
    ASSERT_EQ(simulation.answer({kept, 1}).cached_tokens, 128) << i;
  }
  EXPECT_EQ(simulation.answer({lost, 1}).cached_tokens, 0);
}

}  // namespace
}  // namespace qmill::test
