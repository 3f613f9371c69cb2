#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "engine/limits.h"
#include "engine/mirrored.h"
#include "engine/sequences.h"
#include "models/families/families.h"

namespace qmill::engine {

/// Where the parts of a step lie on the device. Rows are those of the current batch.
struct StepMemory {
  StepMemory(models::Arena& arena, const models::DecoderConfig& config, const Limits& limits);

  TensorView ids;          ///< [pass_tokens]. Sampling writes here too, for the next step to read.
  TensorView step;         ///< [1]: how many steps have sampled.
  Mirrored lengths;        ///< [sequences].
  Mirrored page_table;     ///< [sequences, pages_per_sequence].
  Mirrored row_starts;     ///< [sequences + 1].
  Mirrored last_rows;      ///< [sequences]: the rows of a pass that end an input.
  Mirrored slots;          ///< [sequences]: each one's number, which finds its recurrent state.
  Mirrored resumed;        ///< [sequences]: whether each one has such a state yet.
  Mirrored settings;       ///< [sequences, kSamplingWords].
  TensorView residual;     ///< f32 [pass_tokens, hidden].
  TensorView last_hidden;  ///< f32 [sequences, hidden]: the residual of each input's last token.
  TensorView logits;       ///< f32 [at least `sequences`, vocab].
};

/// The rows of a step. Each sequence already counts the tokens that the step brings.
using Batch = std::span<const Sequence* const>;

/// Enqueues the device's work for steps that have been checked.
class Executor {
 public:
  /// `history` is the table of a `History`. If `arena` and `cache` only measure, `measure` is all
  /// that may be called.
  Executor(Context& ctx, const models::Decoder& network, const Limits& limits, KvType kv_type,
           models::Arena arena, models::Arena& cache, const TensorView& history);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// The size of the arena that the largest steps need.
  size_t measure();

  std::span<const KvCache> caches() const { return caches_; }
  std::span<const Rope> ropes() const { return ropes_; }

  /// Runs one token of each sequence and samples, by replaying a graph. Without `ids`, the tokens
  /// are those that the step before sampled, row for row.
  void decode(Batch batch, std::span<const int32_t> ids);

  /// Runs any number of tokens of each sequence, a chunk at a time. With `all_logits`, writes every
  /// token's logits there; otherwise leaves those of each last token on the device.
  void prefill(Batch batch, std::span<const Input> inputs, float* all_logits = nullptr);

  /// Samples from the logits that `prefill` left.
  void sample(Batch batch);

  /// Sets the device's count of the steps that have sampled.
  void set_steps(uint32_t steps) { copy_bytes(ctx_, memory_.step.data, &steps, sizeof(steps)); }

  /// Waits for the device, and copies the first rows of its logits to the host.
  void read_logits(int64_t rows, float* out);

 private:
  /// Part of an input.
  struct Piece {
    const Sequence* sequence;
    std::span<const int32_t> tokens;
    int length;  ///< Of the sequence, up to the end of this piece.
  };

  void write_lengths_and_settings(Batch batch);
  /// Writes where the past of a batch's row lies, whose sequence has `past` tokens before the pass.
  void write_past(int64_t row, const Sequence& sequence, int64_t past);
  /// Returns the rows of the residual that it fills.
  TensorView run_pass(std::span<const Piece> pieces);
  void stream_logits(const TensorView& hidden, float* out);

  // These call ops and nothing else.
  TensorView forward(int64_t tokens, int64_t sequences, const TensorView& row_starts);
  void project(const TensorView& hidden);
  void sample_and_advance(int64_t rows);
  void decode_ops(int64_t rows);

  Context& ctx_;
  const models::Decoder& network_;
  Limits limits_;
  models::Runner run_;
  StepMemory memory_;
  std::vector<KvCache> caches_;
  std::vector<Rope> ropes_;
  std::vector<models::BlockState> states_;
  TensorView history_;
  std::map<int64_t, Graph> decode_graphs_;  ///< By the number of rows.
};

}  // namespace qmill::engine
