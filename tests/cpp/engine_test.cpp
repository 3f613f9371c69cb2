#include "qmill/engine.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <set>

#include "support/device_test.h"
#include "support/random.h"
#include "support/tiny_llama.h"

namespace qmill::test {
namespace {

using Ids = std::vector<int32_t>;

constexpr int kVocab = TinyLlama::kVocab;
/// For a logit or a log-probability. Logits have a deviation of 1, and rounding costs them 0.5%.
constexpr double kTolerance = 0.025;

/// All of each request's updates as one, in the order of submission.
std::vector<Update> results_of(Engine::Client& client) {
  std::map<RequestId, Update> whole;
  const auto append = [](auto& to, const auto& from) {
    to.insert(to.end(), from.begin(), from.end());
  };
  while (client.busy()) {
    for (const Update& update : client.receive()) {
      Update& result = whole[update.request];
      append(result.tokens, update.tokens);
      append(result.logprobs, update.logprobs);
      append(result.prompt_logprobs, update.prompt_logprobs);
      result.cached_tokens = update.cached_tokens;
      result.finish = update.finish;
      result.error = update.error;
    }
  }
  std::vector<Update> results;
  for (auto& [id, result] : whole) results.push_back(std::move(result));
  return results;
}

std::vector<Update> run(Engine& engine, const std::vector<Request>& requests) {
  Engine::Client client = engine.connect();
  client.submit_all(requests);
  return results_of(client);
}

Ids joined(Ids first, const Ids& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

double log_softmax(const std::vector<double>& logits, int token) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  return logits[token] - std::log(total);
}

class EngineTest : public DeviceTest {
 protected:
  Engine load(ModelOptions options = {.sequences = 0}) {
    options.device = device();
    options.threads = 2;
    return Engine(folder_.write("m.gguf", llama_.file.bytes()), options);
  }

  Ids random_ids(int count) {
    Ids ids(count);
    for (int32_t& id : ids) id = random_.count(1, kVocab - 1);
    return ids;
  }

  /// The reference's logits before each token of an answer.
  Rows logits_before(const Request& request, const Update& result) const {
    const Rows all = llama_.logits(joined(request.prompt, result.tokens));
    return {all.begin() + std::ssize(request.prompt) - 1, all.end() - 1};
  }

  static void expect_logprobs(const Logprobs& got, const std::vector<double>& logits, int token,
                              int alternatives) {
    EXPECT_NEAR(got.logprob, log_softmax(logits, token), kTolerance);
    ASSERT_EQ(std::ssize(got.top), alternatives);
    std::vector<double> sorted = logits;
    std::ranges::sort(sorted, std::greater<>());
    for (int i = 0; i < alternatives; ++i) {
      EXPECT_NEAR(logits[got.top[i].first], sorted[i], 2 * kTolerance);
      EXPECT_NEAR(got.top[i].second, log_softmax(logits, got.top[i].first), kTolerance);
    }
  }

  /// The answer is complete, and each log-probability is the reference's.
  void expect_right(const Request& request, const Update& result) const {
    ASSERT_EQ(result.finish, Finish::kLength) << result.error;
    ASSERT_EQ(std::ssize(result.tokens), request.max_tokens);
    ASSERT_EQ(result.logprobs.size(), result.tokens.size());
    const Rows wanted = logits_before(request, result);
    for (size_t t = 0; t < wanted.size() && !HasFailure(); ++t) {
      expect_logprobs(result.logprobs[t], wanted[t], result.tokens[t],
                      request.logprobs.value_or(0));
    }
  }

  TinyLlama llama_{[](const std::string&) { return Format::kF16; }};
  TempFolder folder_;
  Random random_{3};
};
QMILL_TEST_ON_EVERY_DEVICE(EngineTest);

TEST_P(EngineTest, RequestsThatJoinAndLeaveMatchReference) {
  std::vector<Request> requests;
  for (uint64_t i = 0; i < 14; ++i) {
    requests.push_back({.prompt = random_ids(random_.pick({1, 4, 30, 70})),
                        .max_tokens = random_.count(1, 25),
                        .sampling = {.temperature = 1, .seed = i},
                        .logprobs = random_.pick({0, 3, 20})});
  }
  Engine engine = load({.chunk = 48, .sequences = 7});
  const std::vector<Update> results = run(engine, requests);
  for (size_t i = 0; i < requests.size(); ++i) expect_right(requests[i], results[i]);
}

TEST_P(EngineTest, EquallyShortPromptsMatchReference) {
  Engine engine = load();
  for (const auto& [count, length] : {std::pair{1, 4}, {5, 5}, {3, 16}, {1, 13}}) {
    std::vector<Request> requests(count, {.prompt = {}, .max_tokens = 3, .logprobs = 1});
    for (Request& request : requests) request.prompt = random_ids(length);
    const std::vector<Update> results = run(engine, requests);
    for (int i = 0; i < count; ++i) expect_right(requests[i], results[i]);
  }
}

TEST_P(EngineTest, PreemptedRequestsGoOnWithTheSameDraws) {
  std::vector<Request> requests;
  for (uint64_t i = 0; i < 4; ++i) {
    // So high a temperature leaves a draw to its noise, and none to the logits' rounding.
    requests.push_back({.prompt = random_ids(3),
                        .max_tokens = 200,
                        .sampling = {.temperature = i < 2 ? 0 : 1e9F, .seed = i},
                        .logprobs = 1});
  }
  Engine engine = load({.context = 256, .sequences = 4, .cache_tokens = 6 * kPageTokens});
  const std::vector<Update> results = run(engine, requests);
  EXPECT_GT(engine.stats().preemptions, 0);
  EXPECT_EQ(engine.stats().prompt_tokens, 4 * 3);
  EXPECT_EQ(engine.stats().cache_use, 0);
  for (size_t i = 0; i < 4; ++i) expect_right(requests[i], results[i]);
  EXPECT_EQ(run(engine, {requests[3]})[0].tokens, results[3].tokens);
}

TEST_P(EngineTest, OnlyRequestsOfOnePartitionShareTheCache) {
  Request request{.prompt = random_ids(130), .max_tokens = 1};
  Engine engine = load();
  for (const auto& [partition, cached] : {std::pair{0U, 0}, {7U, 0}, {7U, 128}, {0U, 128}}) {
    request.cache_partition = partition;
    EXPECT_EQ(run(engine, {request})[0].cached_tokens, cached);
  }
}

TEST_P(EngineTest, ACacheHitMatchesReference) {
  const Ids first = random_ids(200);
  Engine engine = load();
  run(engine, {{first, 1}});
  for (const int shared : {63, 64, 65, 199}) {
    const Request request{.prompt = joined({first.begin(), first.begin() + shared}, {0, 5}),
                          .max_tokens = 3,
                          .logprobs = 1};
    const Update result = run(engine, {request})[0];
    EXPECT_EQ(result.cached_tokens, shared / kPageTokens * kPageTokens);
    expect_right(request, result);
  }
}

TEST_P(EngineTest, ThePromptIsScoredWhetherOrNotItIsCached) {
  const Ids prompt = random_ids(290);
  const Rows wanted = llama_.logits(prompt);
  Engine engine = load({.chunk = 280});
  for (const int from : {0, 0, 130}) {
    const Update result = run(engine, {{.prompt = prompt,
                                        .max_tokens = 0,
                                        .logprobs = 2,
                                        .prompt_output = PromptOutput::kLogprobs,
                                        .scored_from = from}})[0];
    EXPECT_EQ(result.finish, Finish::kLength);
    EXPECT_EQ(result.cached_tokens, from / kPageTokens * kPageTokens);
    ASSERT_EQ(result.prompt_logprobs.size(), 289 - from);
    for (int t = from; t < 289; ++t)
      expect_logprobs(result.prompt_logprobs[t - from], wanted[t], prompt[t + 1], 2);
  }
}

TEST_P(EngineTest, PenaltiesAndBiasesChooseAsTheirFormulasDo) {
  std::vector<Request> requests(5, {.prompt = random_ids(40), .max_tokens = 40, .logprobs = 1});
  requests[1].penalties = {.repetition = 3};
  requests[2].penalties = {.presence = 0.4F, .frequency = -0.3F};
  requests[3].penalties = {.repetition = 2, .frequency = 1, .window = 5};
  requests[3].logit_bias = {{7, 3.0F}, {9, 2.5F}};
  for (int token = 0; token < 190; ++token) requests[4].logit_bias[token] = -INFINITY;
  Engine engine = load();
  const std::vector<Update> results = run(engine, requests);

  for (size_t i = 0; i < requests.size(); ++i) {
    const Request& request = requests[i];
    expect_right(request, results[i]);  // Log-probabilities stay the model's own.
    const auto& [repetition, presence, frequency, window] = request.penalties;
    const Ids text = joined(request.prompt, results[i].tokens);
    auto end = text.begin() + 40;
    for (std::vector<double> logits : logits_before(request, results[i])) {
      const auto start = window > 0 ? end - window : text.begin();
      for (int token = 0; token < kVocab; ++token) {
        double& logit = logits[token];
        if (std::count(start, end, token) > 0) logit *= logit > 0 ? 1 / repetition : repetition;
        const auto times =
            static_cast<float>(std::count(std::max(start, text.begin() + 40), end, token));
        logit -= times * frequency + (times > 0 ? presence : 0);
        if (request.logit_bias.contains(token)) logit += request.logit_bias.at(token);
      }
      ASSERT_NEAR(logits[*end++], std::ranges::max(logits), 2 * kTolerance) << i;
    }
  }
}

TEST_P(EngineTest, AMaskSeesEachTokenAndBindsTheNext) {
  const auto count_up = [](std::optional<int32_t> last, std::span<uint32_t> allowed) {
    const int token = last ? *last + 1 : 100;
    std::ranges::fill(allowed, 0);
    allowed[token / 32] = 1U << token % 32;
  };
  const Request plain{.prompt = random_ids(9), .max_tokens = 80, .logprobs = 0};
  Request masked = plain;
  masked.mask = count_up;
  Engine engine = load({.context = 128, .sequences = 3, .cache_tokens = 4 * kPageTokens});
  const std::vector<Update> results = run(engine, {masked, plain, masked});
  for (const Update& result : results) expect_right(plain, result);
  for (int t = 0; t < 80; ++t) ASSERT_EQ(results[2].tokens[t], 100 + t);
  EXPECT_EQ(results[0].tokens, results[2].tokens);
}

TEST_P(EngineTest, ARequestThatFailsDoesSoAlone) {
  llama_.file.tensors["token_embd.weight"].data.replace(0, 2, "\xFF\x7F");  // Token 0 has a NaN.
  const Request sound{
      .prompt = random_ids(70), .max_tokens = 12, .logit_bias = {{0, -INFINITY}}, .logprobs = 1};
  std::vector<Request> requests(6, sound);
  requests[0].prompt[69] = requests[1].prompt[3] = 0;
  requests[1].prompt_output = PromptOutput::kLogprobs;
  requests[2].mask = [](auto last, auto) {
    if (last) throw std::runtime_error("no such grammar");
  };
  requests[3].mask = [](auto, auto allowed) { std::ranges::fill(allowed, 0); };
  Engine engine = load({.sequences = 5});
  const std::vector<Update> results = run(engine, requests);
  const char* errors[] = {"not finite", "not finite", "no such grammar", "allows no token"};
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(results[i].finish, Finish::kError);
    EXPECT_THAT(results[i].error, testing::HasSubstr(errors[i]));
  }
  for (const int i : {4, 5}) expect_right(sound, results[i]);
}

TEST_P(EngineTest, AMaskMayThrowAnything) {
  const Request sound{.prompt = random_ids(9), .max_tokens = 4, .logprobs = 0};
  Request failing = sound;
  failing.mask = [](auto, auto) { throw 7; };
  Engine engine = load();
  const std::vector<Update> results = run(engine, {failing, sound});
  EXPECT_EQ(results[0].finish, Finish::kError);
  EXPECT_THAT(results[0].error, testing::HasSubstr("the mask threw"));
  expect_right(sound, results[1]);
}

TEST_P(EngineTest, AnAnswerEndsAtAStopIdOrWithTheContext) {
  const Ids prompt = random_ids(60);
  llama_.file.keys["tokenizer.ggml.eos_token_id"] = 7U;
  Engine engine = load({.context = 64});
  EXPECT_THAT(engine.info().stop_ids, testing::ElementsAre(7));
  const std::vector<Update> results =
      run(engine, {{.prompt = prompt, .logit_bias = {{7, 100.0F}}},
                   {.prompt = prompt, .logit_bias = {{8, 100.0F}}, .stop_ids = {8}},
                   {.prompt = prompt, .logit_bias = {{7, 100.0F}}, .ignore_eos = true},
                   {.prompt = prompt, .max_tokens = 0}});
  const auto is = [](const Ids& tokens, Finish finish) {
    return testing::AllOf(testing::Field(&Update::tokens, tokens),
                          testing::Field(&Update::finish, finish));
  };
  EXPECT_THAT(results,
              testing::ElementsAre(is({7}, Finish::kStop), is({8}, Finish::kStop),
                                   is(Ids(5, 7), Finish::kContext), is({}, Finish::kLength)));
}

TEST_P(EngineTest, AShiftedContextGoesOnWithNewNoiseAndLeavesSharedPagesAlone) {
  const Request other{.prompt = random_ids(70), .max_tokens = 50, .logprobs = 1};
  const Request shifting{.prompt = joined(other.prompt, random_ids(55)),
                         .max_tokens = 200,
                         .sampling = {.temperature = 1e9F},
                         .keep = 4,
                         .logprobs = 1};
  Engine engine = load({.context = 128, .sequences = 2});
  const std::vector<Update> results = run(engine, {other, shifting});
  expect_right(other, results[0]);
  EXPECT_EQ(results[1].cached_tokens, 64);

  const Ids& tokens = results[1].tokens;
  ASSERT_EQ(tokens.size(), 200);
  Ids held = shifting.prompt;
  for (const int32_t token : std::span(tokens).first(199)) {
    if (held.size() == 128) held.erase(held.begin() + 4, held.begin() + 66);
    held.push_back(token);
  }
  expect_logprobs(results[1].logprobs.back(), llama_.logits(held).back(), tokens.back(), 1);
  // 200 fair draws from 203 tokens give about 127 different ones, and a period of 62 fewer than 62.
  EXPECT_GT(std::set(tokens.begin(), tokens.end()).size(), 100);
}

TEST_P(EngineTest, ThreadsShareAnEngineAndCancelFreely) {
  Engine engine = load({.chunk = 32, .sequences = 3});
  std::vector<Request> requests;
  std::vector<std::future<Update>> results;
  while (requests.size() < 6)
    requests.push_back({.prompt = random_ids(40), .max_tokens = 8, .logprobs = 0});
  for (const Request& request : requests) {
    results.push_back(std::async(std::launch::async, [&] {
      const Request endless{.prompt = request.prompt, .keep = 1};
      engine.connect().submit(endless);  // This client leaves at once.
      Engine::Client client = engine.connect(2);
      const RequestId id = client.submit(endless);
      client.receive();
      client.cancel(id);
      EXPECT_EQ(results_of(client).at(0).finish, Finish::kCancelled);
      EXPECT_FALSE(engine.stats().failed);
      return run(engine, {request})[0];
    }));
  }
  for (size_t i = 0; i < requests.size(); ++i) expect_right(requests[i], results[i].get());
  EXPECT_EQ(engine.stats().cache_use, 0);
}

TEST_P(EngineTest, AClientThatDoesNotReadHoldsNobodyUp) {
  Engine engine = load({.sequences = 1});
  Engine::Client slow = engine.connect(4);
  const Request request{.prompt = random_ids(5), .max_tokens = 30, .logprobs = 0};
  slow.submit(request);
  expect_right(request, run(engine, {request})[0]);
  EXPECT_LE(engine.stats().generated_tokens, 30 + 4 + 1);
  expect_right(request, results_of(slow).at(0));
}

TEST_P(EngineTest, AnEndlessTimeoutWaitsForNews) {
  Engine engine = load();
  Engine::Client client = engine.connect();
  client.submit({.prompt = random_ids(70), .max_tokens = 1});
  EXPECT_EQ(client.receive(std::chrono::duration<double>::max()).size(), 1);
}

TEST_P(EngineTest, ClosingCancelsWhatIsOpen) {
  Engine engine = load();
  Engine::Client running = engine.connect(), paused = engine.connect(1);
  for (Engine::Client* client : {&running, &paused}) client->submit({.prompt = {1}, .keep = 1});
  engine.close();
  for (Engine::Client* client : {&running, &paused})
    EXPECT_EQ(results_of(*client).at(0).finish, Finish::kCancelled);
  EXPECT_THAT([&] { running.submit({.prompt = {1}}); }, Rejects<Error>("closed"));
}

TEST_P(EngineTest, NamesWhatIsWrongWithARequestAndSubmitsNone) {
  Engine engine = load({.context = 64});
  Engine::Client client = engine.connect();
  const auto refused = [&](const Request& request, const char* words) {
    EXPECT_THAT([&] { client.submit_all({{.prompt = {1}}, request}); }, Rejects(words));
  };
  refused({}, "the prompt is empty");
  refused({.prompt = Ids(65)}, "has 65 tokens, and the context holds 64");
  refused({.prompt = {kVocab}}, "token id 203 is outside");
  refused({.prompt = {1}, .max_tokens = -1}, "max_tokens");
  refused({.prompt = {1}, .sampling = {.top_p = 2}}, "top_p is 2");
  refused({.prompt = {1}, .penalties = {.repetition = 0}}, "repetition penalty is 0");
  refused({.prompt = {1}, .logit_bias = {{-1, 1.0F}}}, "token id -1");
  refused({.prompt = {1}, .logit_bias = {{1, NAN}}}, "logit bias is nan");
  refused({.prompt = {1}, .keep = 63}, "cannot keep 63");
  refused({.prompt = {1}, .logprobs = 21}, "logprobs is 21");
  refused({.prompt = {1}, .scored_from = 1}, "scored_from is 1");
  EXPECT_FALSE(client.busy());
}

}  // namespace
}  // namespace qmill::test
