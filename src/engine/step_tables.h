#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/limits.h"
#include "engine/staging.h"
#include "engine/step.h"
#include "models/arena.h"

namespace qmill::engine {

/// The most steps whose samples may await the host. Each takes a turn.
inline constexpr int kTurns = 4;

/// The sizes that a step's kernels are launched for. A graph has more of each than its step needs.
struct StepShape {
  int rows = 0;
  int tokens = 0;
  int longest_row = 0;
  int draws = 0;
  bool shares_prefixes = false;  ///< Whether attention reads `shared_prefixes`.

  /// Whether each row is one token, which needs no table of starts.
  bool decodes() const { return longest_row == 1; }
  auto operator<=>(const StepShape&) const = default;
};

/// The device's description of a step: i32 tensors in one buffer. The host remembers what they
/// hold, and one small kernel writes the words that differ. In a run of decoding steps, mostly none
/// do.
class StepTables {
 public:
  StepTables(models::Arena& arena, const Limits& limits);

  /// Enqueues the changes for `step`, padded to `shape`. Padding has no length and no slot.
  void write(Context& ctx, const Step& step, const StepShape& shape, int turn, Staging& staging);
  /// The same for `slots`, `resumed` and `page_tables` alone. A round has its own for the rest.
  void write_sequences(Context& ctx, const Step& step, Staging& staging);
  /// How many keys fewer a layer reads with `shared_prefixes` in the step that `write` described.
  int64_t spared_keys() const { return spared_keys_; }
  /// For when a `write` or its step's draws may not have reached the device.
  void forget() {
    known_.clear();
    slots_in_ids_.clear();
  }

  TensorView ids;  ///< [step_tokens].

  // For each row.
  TensorView lengths;
  TensorView row_starts;  ///< With one more entry, for the end.
  TensorView slots;
  TensorView resumed;                   ///< Whether its recurrent state exists yet.
  std::vector<TensorView> page_tables;  ///< [sequences, pages_per_sequence] for each group.
  /// [kSharedPrefixRows, sequences] for the first group. Absent unless that keeps all its pages.
  TensorView shared_prefixes;

  // For each row that draws.
  TensorView drawing_tokens;  ///< Which of the step's tokens it follows.
  TensorView drawing_slots;
  TensorView draw_numbers;
  TensorView settings;      ///< [sequences, kSamplingWords].
  TensorView alternatives;  ///< -1 without log-probabilities.

  TensorView turns;  ///< Where the host looks for the sample.

  TensorView latest;  ///< For each slot, its last sample. Only the device knows these.

 private:
  struct Patch {
    int32_t index;
    int32_t value;
  };

  int32_t index_of(const TensorView& table, int64_t row) const;
  /// Makes a table hold `values`, from column `first` of a row on.
  void set(const TensorView& table, int64_t row, std::span<const int32_t> values, int first = 0);
  void set(const TensorView& table, int64_t row, int32_t value) { set(table, row, {&value, 1}); }
  void start_patches(Context& ctx);
  void write_sequence(int row, const Sequence& sequence);
  void write_rows(const Step& step, const StepShape& shape);
  void write_shared_prefixes(int rows);
  void write_draws(const Step& step, const StepShape& shape, int turn);
  /// Takes note of what `record_tokens` does at the end of the step.
  void note_recording(const Step& step, int turn);

  TensorView words_;
  std::vector<int32_t> known_;     ///< The words before `latest`.
  std::vector<int> slots_in_ids_;  ///< Whose latest samples the first of `ids` are.
  int used_ids_ = 0;               ///< The later ones are 0.
  int64_t spared_keys_ = 0;
  std::vector<Patch> patches_;
};

}  // namespace qmill::engine
