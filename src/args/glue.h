// The small ops that join the large ones into a step.
#pragma once

#include <cstdint>

#include "base/has_index.h"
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

/// Ends a step by handing its tokens to the next step and to the host. For each row whose slot
/// exists:
///
///     latest[slots[row]] = history[turn[0], row] = tokens[row]
struct RecordTokensArgs {
  TensorView tokens{};   ///< i32 [rows].
  TensorView slots{};    ///< i32 [rows].
  TensorView latest{};   ///< i32 [any].
  TensorView turn{};     ///< i32 [1]. Nothing is written if `history` lacks that row.
  TensorView history{};  ///< i32 [any, rows]. Pinned host memory counts as the device's.

  constexpr void apply(int64_t row) const {
    const int32_t slot = *row_of<int32_t>(slots, row);
    const int32_t line = *row_of<int32_t>(turn);
    if (!has_index(latest, 0, slot) || !has_index(history, 0, line)) return;
    *row_of<int32_t>(latest, slot) = row_of<int32_t>(history, line)[row] =
        *row_of<int32_t>(tokens, row);
  }
};

}  // namespace qmill
