// Ops on logits beside the draw itself. Only a step with a request that asks for one runs it.
//
// Pinned host memory counts as the device's for every tensor but `logits`.
#pragma once

#include <cstdint>

#include "qmill/tensor.h"

namespace qmill {

/// A penalty or a bias on one token of one row.
struct LogitEdit {
  int32_t row = 0;
  int32_t token = 0;
  float penalty = 1;  ///< Divides a positive logit, and multiplies a negative one.
  float bias = 0;     ///< Is added after that.

  constexpr float apply(float logit) const {
    return (logit > 0 ? logit / penalty : logit * penalty) + bias;
  }
};

inline constexpr int kEditWords = sizeof(LogitEdit) / sizeof(int32_t);

/// Applies edits that each name another logit. One that lies outside `logits` is skipped.
struct EditLogitsArgs {
  TensorView logits{};  ///< f32 [rows, vocab].
  TensorView edits{};   ///< i32 [count, kEditWords]: `LogitEdit`s.
};

/// The words of a mask with a bit for each token.
constexpr int64_t mask_words(int64_t vocab) { return (vocab + 31) / 32; }

/// Sets to minus infinity each logit whose bit is clear. A row outside `logits` is skipped.
struct MaskLogitsArgs {
  TensorView logits{};  ///< f32 [rows, vocab].
  /// i32 [count, 1 + mask_words(vocab)]: a row's number, then token t at bit t % 32 of word t / 32.
  TensorView masks{};
};

/// For each row, the log-softmax at one token and at the likeliest ones, the lowest id first in a
/// tie. A token outside the vocabulary gets NaN, as does every token of a row that holds a NaN.
struct LogprobArgs {
  TensorView logits{};  ///< f32 [rows, vocab].
  TensorView tokens{};  ///< i32 [rows].
  /// i32 [rows]: how many of the likeliest to list, up to `most`. A negative number skips the row.
  TensorView alternatives{};
  TensorView logprobs{};  ///< f32 [rows, 1 + most]: the token's, and then theirs.
  TensorView ids{};       ///< i32 [rows, most], where `most` does not exceed the vocabulary.
};

}  // namespace qmill
