// Generation by request, for any number of users at once. It works on token ids.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "qmill/model.h"

namespace qmill {

/// What lowers the logits of tokens that have occurred, before `Sampling`'s filters.
struct Penalties {
  /// For a token of the prompt or the answer: divides a positive logit, multiplies a negative one.
  float repetition = 1;
  float presence = 0;   ///< Is subtracted for a token of the answer.
  float frequency = 0;  ///< Is subtracted for each time that a token occurs in the answer.
  int window = 0;       ///< If positive, only the last so many tokens count.
};

/// Is called before each draw with the token drawn before it, if there is one, and clears the bit
/// `t % 32` of `allowed[t / 32]` for each token t that may not come next. It runs on the engine's
/// thread while the GPU computes the logits, so it should take less time than a step. What it
/// throws fails its request alone.
using TokenMask = std::function<void(std::optional<int32_t> last, std::span<uint32_t> allowed)>;

enum class PromptOutput : uint8_t {
  kNone,
  kLogprobs,  ///< Of each token after `scored_from`, given those before it.
  kLogits,    ///< After each token from `scored_from` on.
};

struct Request {
  static constexpr int kMaxAlternatives = 20;

  std::vector<int32_t> prompt;
  std::optional<int64_t> max_tokens{};
  Sampling sampling{};
  Penalties penalties{};
  std::map<int32_t, float> logit_bias{};  ///< By token. Minus infinity forbids one.
  TokenMask mask{};

  std::vector<int32_t> stop_ids{};  ///< They end the answer, as do `ModelInfo::stop_ids`
  bool ignore_eos = false;          ///< without this.
  /// If set, a full context keeps this many tokens at its start, drops the older half of the rest,
  /// computes what remains again, and goes on.
  std::optional<int> keep{};

  /// If set, each token comes with its log-probability and with this many of the likeliest tokens.
  /// They are the model's own, before penalties, masks and `sampling`.
  std::optional<int> logprobs{};
  PromptOutput prompt_output = PromptOutput::kNone;
  int scored_from = 0;

  /// Whether it takes from the prefix cache, and adds to it.
  bool use_cache = true;
  /// Only requests of one partition share cached pages. A hit reveals that its prompt has been
  /// seen, so give each user who must not learn that of the others a partition.
  uint32_t cache_partition = 0;
};

using RequestId = int64_t;

struct Logprobs {
  float logprob = 0;
  std::vector<std::pair<int32_t, float>> top{};  ///< The likeliest first.
};

enum class Finish : uint8_t {
  kNone,
  kStop,     ///< Its last token is a stop id.
  kLength,   ///< It has `max_tokens`.
  kContext,  ///< The context is full.
  kCancelled,
  kError,
};

/// What has happened to a request since its last update.
struct Update {
  RequestId request = 0;
  std::vector<int32_t> tokens{};
  std::vector<Logprobs> logprobs{};  ///< If asked for, an entry for each of `tokens`.
  std::vector<Logprobs> prompt_logprobs{};
  std::vector<float> prompt_logits{};  ///< [rows, vocab_size].
  int cached_tokens = 0;               ///< Of the prompt, those that the prefix cache held.
  Finish finish = Finish::kNone;       ///< Any other value marks the last update.
  std::string error{};
  bool out_of_memory = false;   ///< Whether that is the error's cause.
  double prompt_seconds = 0;    ///< From the submission to the first token.
  double answer_seconds = 0;    ///< From the first token to the latest.
  int64_t drafted_tokens = 0;   ///< So far, by speculative decoding,
  int64_t accepted_tokens = 0;  ///< and those of them that entered the answer.
};

struct EngineStats {
  int running = 0;
  int waiting = 0;
  double cache_use = 0;  ///< The share of the fullest pool of pages that running requests hold.
  bool failed = false;   ///< The device is lost, and no request can run.

  // Totals since the load.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  int64_t steps = 0;
  int64_t drafted_rows = 0;  ///< The times that a request had drafts in a step.
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
  double scheduling_seconds = 0;  ///< The host's time in planning steps and taking their results.
};

/// A model that runs requests in shared steps, on a thread of its own.
///
///     Engine engine("model.gguf", {.device = Device::cuda(), .sequences = 16});
///     Engine::Client client = engine.connect();
///     client.submit({.prompt = ids, .max_tokens = 100});
///     while (client.busy()) {
///       for (const Update& update : client.receive()) use(update.tokens);
///     }
///
/// Requests start in the order of their arrival. When the cache is full, the newest gives up its
/// pages and later computes them again. Other requests change a result by rounding alone.
///
/// Any thread may call any member of an engine or a client at any time.
class Engine {
  class Loop;
  struct Mailbox;

 public:
  /// Submits requests and receives their updates. Destroying it cancels them.
  class Client {
   public:
    Client(Client&&) noexcept = default;
    Client& operator=(Client&&) = delete;
    ~Client();

    /// Throws `InvalidArgument` for a request that cannot run, and then has submitted none.
    std::vector<RequestId> submit_all(std::vector<Request> requests);
    RequestId submit(Request request);
    /// The request ends within two steps. One that has ended already is left alone.
    void cancel(RequestId request);
    void cancel_all();

    /// Whether a request's last update is still to be received.
    bool busy() const;
    /// Waits for news, and returns one update for each request that has any.
    std::vector<Update> receive(std::chrono::duration<double> timeout = std::chrono::hours(1));

   private:
    friend Engine;
    Client(std::shared_ptr<Loop> loop, int64_t max_unread);

    std::shared_ptr<Loop> loop_;
    std::shared_ptr<Mailbox> mailbox_;
  };

  /// `options.sequences` is the most requests that run at once. They draw on one pool of pages.
  explicit Engine(const std::filesystem::path& path,
                  const ModelOptions& options = {.sequences = 0});
  Engine(Engine&&) noexcept = default;
  Engine& operator=(Engine&&) = delete;
  ~Engine();

  const ModelInfo& info() const;
  EngineStats stats() const;

  /// If `max_unread` is positive, the client's requests pause while so many tokens or logits wait
  /// to be received, and give way to others.
  Client connect(int64_t max_unread = 0);

  /// Waits until the engine's thread has ended, or `timeout`. A process that is forked then can use
  /// a model on the CPU.
  void wait_until_idle(std::chrono::duration<double> timeout);

  /// Cancels every request, waits for the device and frees the model. The destructor does that too.
  void close();

 private:
  std::shared_ptr<Loop> loop_;
};

}  // namespace qmill
