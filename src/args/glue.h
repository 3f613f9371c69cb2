// The small ops that join the large ones into a step.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/has_index.h"
#include "base/host_device.h"
#include "base/rows.h"
#include "qmill/matmul.h"
#include "qmill/tensor.h"

namespace qmill {

/// out[i, :] = x[rows[i], :]. An index outside x gives a row of zeros.
struct SelectRowsArgs {
  TensorView x{};     ///< f32 [any, cols].
  TensorView rows{};  ///< i32 [count].
  TensorView out{};   ///< f32 [count, cols]. It overlaps no input.
};

/// out = activation(gate) * up, for gate and up weights that `matmul` cannot fuse.
struct GateArgs {
  TensorView gate{};  ///< f32 [tokens, cols].
  TensorView up{};    ///< The same.
  TensorView out{};   ///< f32 or bf16 [tokens, cols]. It overlaps no input.
  Activation activation = Activation::kSilu;
};

/// x *= sigmoid(gate).
struct SigmoidGateArgs {
  TensorView x{};  ///< f32, f16 or bf16 [tokens, cols].
  /// Of any of those types: [tokens, cols], or [tokens, 1] for one gate a token. It lies apart from
  /// x.
  TensorView gate{};

  constexpr int64_t gate_col(int64_t col) const { return gate.shape[1] == 1 ? 0 : col; }
};

/// Multiplies the queries of the token at position p by 1 + beta * ln(1 + floor(p / interval)).
struct ScaleQueriesArgs {
  TensorView queries{};     ///< f32, f16 or bf16 [tokens, cols].
  TensorView lengths{};     ///< As in `SequenceBatch`.
  TensorView row_starts{};  ///< Likewise, and optional.
  float beta = 0;
  int interval = 1;

  /// It is 1 for a row that no sequence brings.
  QMILL_HOST_DEVICE float factor(int64_t row) const {
    int64_t sequence = row, end = row + 1;
    if (row_starts.rank > 0) {
      const int32_t* ends = row_of<int32_t>(row_starts) + 1;
      sequence = 0;
      for (int64_t last = lengths.shape[0];
           sequence < last;) {  // The first that ends after the row.
        const int64_t middle = (sequence + last) / 2;
        if (ends[middle] > row) {
          last = middle;
        } else {
          sequence = middle + 1;
        }
      }
      if (sequence < lengths.shape[0]) end = ends[sequence];
    }
    if (sequence >= lengths.shape[0]) return 1;
    const int64_t intervals = (*row_of<int32_t>(lengths, sequence) - (end - row)) / interval;
    return intervals > 0 ? 1 + beta * log1pf(static_cast<float>(intervals)) : 1;
  }
};

/// x *= factor, and then x = soft_cap * tanh(x / soft_cap) unless that is 0.
struct RescaleArgs {
  TensorView x{};  ///< f32 [rows, cols].
  float factor = 1;
  float soft_cap = 0;
};

/// Changes some words of a table. A patch (i, v) with i >= 0 means table[i] = v, and one with i < 0
/// means table[~i] = table[v]. No word is written twice, or both written and read. A patch that
/// names a word outside the table is skipped.
struct PatchArgs {
  TensorView table{};    ///< i32 [words].
  TensorView patches{};  ///< i32 [count, 2]. Pinned host memory counts as the device's.

  /// Applies one of the patches.
  constexpr void apply(int64_t patch) const {
    const int32_t index = row_of<int32_t>(patches, patch)[0];
    const int32_t value = row_of<int32_t>(patches, patch)[1];
    int32_t* words = row_of<int32_t>(table);
    if (has_index(table, 0, index)) words[index] = value;
    if (has_index(table, 0, ~index) && has_index(table, 0, value)) words[~index] = words[value];
  }
};

/// Ends a step. It hands the tokens to the host, and readies a step in which the same rows each
/// bring theirs, which then needs no patch. For each row whose slot and turn exist:
///
///     history[turns[row], row] = latest[slots[row]] = ids[row] = tokens[row]
///     lengths[row] += 1;  draws[row] += 1;  turns[row] = (turns[row] + 1) % depth
struct RecordTokensArgs {
  TensorView tokens{};  ///< i32 [rows], as are the next five.
  TensorView slots{};
  TensorView ids{};
  TensorView lengths{};
  TensorView draws{};
  TensorView turns{};
  TensorView latest{};   ///< i32 [any].
  TensorView history{};  ///< i32 [depth, rows]. Pinned host memory counts as the device's.

  constexpr void apply(int64_t row) const {
    const int32_t slot = *row_of<int32_t>(slots, row);
    int32_t& turn = *row_of<int32_t>(turns, row);
    if (!has_index(latest, 0, slot) || !has_index(history, 0, turn)) return;
    const int32_t token = *row_of<int32_t>(tokens, row);
    row_of<int32_t>(history, turn)[row] = token;
    *row_of<int32_t>(latest, slot) = *row_of<int32_t>(ids, row) = token;
    ++*row_of<uint32_t>(lengths, row);
    ++*row_of<uint32_t>(draws, row);
    turn = turn + 1 < history.shape[0] ? turn + 1 : 0;
  }
};

}  // namespace qmill
