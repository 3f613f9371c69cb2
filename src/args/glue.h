// The small ops that join the large ones into a step.
#pragma once

#include <cstdint>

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

/// x *= factor, and then x = soft_cap * tanh(x / soft_cap) unless that is 0.
struct RescaleArgs {
  TensorView x{};  ///< f32 [rows, cols].
  float factor = 1;
  float soft_cap = 0;
};

/// Ends a decode step on the device, so that the next needs nothing from the host:
///
///     history[step % depth, :rows] = tokens;  lengths += 1;  step += 1
struct AdvanceArgs {
  TensorView tokens{};   ///< i32 [rows].
  TensorView lengths{};  ///< i32 [rows].
  TensorView step{};     ///< i32 [1], taken as unsigned.
  TensorView history{};  ///< i32 [depth, rows]. Pinned host memory counts as the device's.
};

}  // namespace qmill
