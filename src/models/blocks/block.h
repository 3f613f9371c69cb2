// What a decoder is made of, and the kinds of state that its parts can ask for.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "models/blocks/projection.h"
#include "models/runner.h"
#include "qmill/kv_cache.h"

namespace qmill::models {

/// Keys and values for each token, in pages.
struct PagedKv {
  int kv_heads = 0;
  int head_dim = 0;
  int window = 0;  ///< The tokens that a query sees, its own included. 0 is all.
  KvType type = KvType::kF16;
  Rope rope{};  ///< What has turned the keys.
};

/// The `PagedKv` of an earlier block, which has already appended the pass's tokens.
struct BorrowedKv {
  size_t distance = 0;  ///< In blocks. So it holds in any list of several models' states.
};

/// A summary of a sequence whose size does not grow, and which cannot be rewound.
struct RecurrentState {
  int64_t floats = 0;
  /// What the block must keep of each token, between a pass over drafts and `commit`.
  int64_t trace_width = 0;
  DType trace_type = DType::kF32;
};

using StateSpec = std::variant<std::monostate, PagedKv, BorrowedKv, RecurrentState>;

/// The memory that a block asked for, and where the sequences of a pass lie in it. Only the members
/// for its kind of state are set.
struct BlockState {
  KvCache cache{};
  SequenceBatch paged_batch{};
  size_t page_group = 0;   ///< The blocks of a group have the same page table.
  TensorView recurrent{};  ///< f32 [slots, floats].
  RecurrentBatch recurrent_batch{};
  /// In a pass over drafts, i32 [sequences]: the last tokens of each that must stay out of the
  /// recurrent state. That is all of them, until the time of `commit`.
  TensorView drafts{};
  TensorView trace{};         ///< With `drafts`: [tokens, trace_width].
  TensorView layer_inputs{};  ///< What `LayerEmbedding` gives, for all blocks of a model with one.

  /// The tensors that a pass makes on the first stage, of which a block on another needs copies.
  auto tables() {
    return std::array{&paged_batch.lengths,
                      &paged_batch.page_table,
                      &paged_batch.row_starts,
                      &paged_batch.rope_positions,
                      &paged_batch.shared_prefixes,
                      &recurrent_batch.ends,
                      &recurrent_batch.lengths,
                      &recurrent_batch.slots,
                      &recurrent_batch.resumed,
                      &drafts,
                      &layer_inputs};
  }
};

/// Where a checkpoint keeps a block's tensors.
struct BlockNames {
  Name prefix;  ///< Of its projections.
  Name input_norm;
  std::optional<Name> output_norm{};
  /// With `output_norm`, a tensor of one number that then multiplies the residual. If the
  /// checkpoint lacks it, that is 1.
  std::optional<Name> residual_scale{};

  Norm load_input_norm(Loader& loader, const DecoderConfig& config) const {
    return {loader, config, input_norm, config.hidden};
  }
  Norm load_output_norm(Loader& loader, const DecoderConfig& config) const {
    if (!output_norm) return {};
    Norm norm(loader, config, *output_norm, config.hidden);
    if (residual_scale && loader.find(*residual_scale))
      norm.residual_scale = loader.floats(*residual_scale, {1})[0];
    return norm;
  }
};

/// A function that is added to the residual stream. It owns its settings and weights, holds no
/// state, and does nothing but call ops.
class Block {
 public:
  virtual ~Block() = default;

  /// What it keeps of each sequence, if the user asks for a cache of `kv_type`.
  virtual StateSpec state(KvType /*kv_type*/) const { return {}; }

  /// residual += f(residual), on f32 [tokens, hidden].
  virtual void enqueue(Runner& run, const BlockState& state, const TensorView& residual) const = 0;

  /// After a pass over drafts, adds the first `kept` tokens of each sequence to its recurrent
  /// state.
  virtual void commit(Runner& /*run*/, const BlockState& /*state*/,
                      const TensorView& /*kept*/) const {}
};

}  // namespace qmill::models
