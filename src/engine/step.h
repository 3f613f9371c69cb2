// What goes from those who plan a step to the executor, and back. It is plain data.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "args/logits.h"
#include "args/round.h"
#include "engine/cache/sequence.h"
#include "qmill/engine.h"

namespace qmill::engine {

/// How to choose the token after a row's last.
struct Draw {
  Sampling sampling{};
  int32_t number = 0;  ///< With the seed, it selects the noise.
};

/// What the host wants to know of a run of a row's tokens. It is written before the step is
/// enqueued in full, so a step with any of it makes the host wait.
struct Scores {
  int first = 0;  ///< The run's first token, counted within the row.
  int count = 0;
  float* logits = nullptr;  ///< [count, vocab]: those after each token.
  /// [count]: of the token that follows each, which `Row::tokens` must reach.
  Logprobs* logprobs = nullptr;
};

/// Tokens to append to a sequence, which has the pages for them and does not count them yet.
struct Row {
  const Sequence* sequence = nullptr;
  int count = 1;
  /// Null stands for the one token that the sequence drew last, which stays on the device.
  const int32_t* tokens = nullptr;
  std::optional<Draw> draw{};
  /// The alternatives that come with a log-probability. If set, the draw has one too.
  std::optional<int> alternatives{};
  Scores scores{};

  // In a round, where a row has one token, and the device adds the drafts.
  std::span<const int32_t> text{};  ///< The sequence's tokens, and the next that the host knows.
  int stop = 0;                     ///< The greatest length that the round may give it.
};

struct Step {
  std::vector<Row> rows;
  std::vector<StateCopy> restores;   ///< Before the rows run,
  std::vector<StateCopy> snapshots;  ///< and after.
  /// Whether the draws wait for `Adjustments`, which depend on the tokens of the step before.
  bool adjusted = false;
  /// For each row. With any, the step is a round of speculative decoding, and has no copies.
  int drafts = 0;
};

/// Changes to a step's logits. Their rows are counted among its draws.
struct Adjustments {
  std::vector<LogitEdit> edits;
  std::vector<uint32_t> masks;  ///< One after the other, as `MaskLogitsArgs` lays them out.
};

/// The result of a draw.
struct Sample {
  int32_t token = 0;  ///< `kNoToken` if the logits were not finite.
  Logprobs logprobs{};
  Verdict verdict = Verdict::kNone;
};

/// Enqueues the device's work for steps, and brings their samples back.
class StepQueue {
 public:
  virtual ~StepQueue() = default;

  /// The steps whose draws have been enqueued, and not collected.
  virtual int in_flight() const = 0;

  /// Enqueues a step. An adjusted one stops short of its draws, and `finish` must follow. If either
  /// throws, the step gives no samples and its rows' new state is undefined.
  virtual void start(const Step& step) = 0;
  virtual void finish(const Adjustments& adjustments) = 0;
  /// Waits for the oldest step in flight, and returns a sample for each of its rows that draws.
  virtual std::vector<Sample> collect() = 0;
};

/// Why a model gives no logits that can be used.
inline constexpr const char* kNotFinite =
    "are not finite: the weights are damaged, or values overflowed an f16 cache (bf16 has the "
    "range for them)";

/// Whether a logit or a log-probability is a fault. Minus infinity is none.
constexpr bool is_damaged(float value) { return !(value <= std::numeric_limits<float>::max()); }

}  // namespace qmill::engine
