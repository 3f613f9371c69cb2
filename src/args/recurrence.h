// The recurrent ops' arguments as the back ends take them: packed and padded batches, and separate
// and fused gates, each in one form. Offsets and strides count elements.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/integer.h"
#include "qmill/tensor.h"

namespace qmill::recurrence {

struct Sequence {
  int index;
  int first_row;  ///< 0 in a padded batch.
  int length;
  int slot;  ///< Negative if the sequence is skipped.
  bool resumes;
};

/// Consecutive tokens of one sequence.
struct Chunk {
  Sequence sequence;
  int number;

  /// A sequence without tokens still has a chunk, to write its state.
  constexpr bool exists(int chunk_tokens) const {
    return sequence.slot >= 0 && int64_t{number} * chunk_tokens < std::max(sequence.length, 1);
  }
};

/// A `RecurrentBatch`. Whatever its arrays hold, the sequences that it gives lie within the
/// tensors.
struct Batch {
  bool packed = false;
  int size = 0;
  int rows = 0;  ///< Of the whole batch if it is packed, else of each sequence.
  int slot_count = 0;
  bool resume = false;
  const int32_t* ends = nullptr;
  const int32_t* lengths = nullptr;
  const int32_t* slots = nullptr;
  const int32_t* resumed = nullptr;
  const int32_t* drafts = nullptr;

  bool operator==(const Batch&) const = default;

  constexpr Sequence operator[](int index) const {
    const int first = first_row(index);
    const int end = packed ? ends[index] : lengths ? lengths[index] : rows;
    const int slot = slots ? slots[index] : index;
    return {index, first, within_rows(end, first) - first, slot < slot_count ? slot : -1,
            resumed ? resumed[index] != 0 : resume};
  }

  /// The tokens that enter the stored state: all but the drafts.
  constexpr int kept(const Sequence& sequence) const {
    const int count = drafts ? drafts[sequence.index] : 0;
    return count < 0 ? sequence.length : std::max(sequence.length - count, 0);
  }

  /// How many places `chunk` takes. It needs no lengths, so some places hold no chunk.
  constexpr int64_t chunk_places(int chunk_tokens) const {
    return packed ? int64_t{rows} / chunk_tokens + size
                  : int64_t{size} * padded_chunks(chunk_tokens);
  }

  /// A sequence's chunks have consecutive places, from this one on. In a packed batch, one spare
  /// place for each sequence makes up for the rounding down.
  constexpr int first_place(int index, int chunk_tokens) const {
    return packed ? first_row(index) / chunk_tokens + index : index * padded_chunks(chunk_tokens);
  }

  constexpr Chunk chunk(int place, int chunk_tokens) const {
    if (!packed) {
      const int each = padded_chunks(chunk_tokens);
      return {(*this)[place / each], place % each};
    }
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (first_place(middle, chunk_tokens) <= place ? low : high) = middle;
    }
    return {(*this)[low], place - first_place(low, chunk_tokens)};
  }

 private:
  constexpr int within_rows(int row, int least) const {
    return row < least ? least : row > rows ? rows : row;
  }
  constexpr int first_row(int index) const {
    return packed && index > 0 ? within_rows(ends[index - 1], 0) : 0;
  }
  constexpr int padded_chunks(int chunk_tokens) const {
    return std::max(ceil_div(rows, chunk_tokens), 1);
  }
};

/// A tensor with a row for each token. Null data stands for one that is absent.
struct Rows {
  void* data = nullptr;
  int64_t sequence_stride = 0;  ///< 0 in a packed batch.
  int token_stride = 0;         ///< Fits in an `int` in bytes too.

  constexpr int64_t offset(const Sequence& sequence, int token) const {
    return sequence.index * sequence_stride + int64_t{sequence.first_row + token} * token_stride;
  }
};

struct RgLru {
  Batch batch{};
  DType dtype{};
  int channels = 0;
  /// After this many channels, the gates and their biases skip as many columns.
  int gate_block = 0;
  Rows x{}, gate_x{}, gate_a{}, y{}, out{};
  const void *decay_param{}, *gate_x_bias{}, *gate_a_bias{}, *y_bias{};
  bool gelu = false;
  float* state = nullptr;
  int64_t slot_stride = 0;

  constexpr int gate_column(int channel) const {
    return channel < gate_block ? channel : channel + channel / gate_block * gate_block;
  }
};

/// A vector of f32, f16 or bf16.
struct Parameter {
  const void* data = nullptr;
  DType dtype{};
};

struct GatedDeltaRule {
  static constexpr float kL2NormEps = 1e-6F;

  Batch batch{};
  DType dtype{};
  int key_heads = 0, value_heads = 0, key_dim = 0, value_dim = 0;
  bool tiled = false;
  Rows q{}, k{}, v{}, a{}, b{}, z{}, out{};
  Parameter a_log{}, dt_bias{}, norm_weight{};
  float norm_eps = 0;
  float* state = nullptr;
  int64_t slot_stride = 0, head_stride = 0, state_row_stride = 0;

  /// The number of value heads that share a key head.
  constexpr int group() const { return value_heads / key_heads; }
  constexpr int key_head(int head) const { return tiled ? head % key_heads : head / group(); }
  constexpr int value_head(int key_head, int member) const {
    return tiled ? member * key_heads + key_head : key_head * group() + member;
  }
  constexpr float* state_of(int slot, int head) const {
    return state + slot * slot_stride + head * head_stride;
  }
};

struct CausalConv {
  Batch batch;
  DType dtype;
  int channels;
  int width;
  Rows x, out;
  const void* weight;
  int64_t weight_stride;
  const void* bias;
  float* state;
  int64_t slot_stride;
  int64_t state_token_stride;
  bool silu;
};

}  // namespace qmill::recurrence
