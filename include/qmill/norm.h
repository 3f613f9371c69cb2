// The RMS norm on its own. Before a product or within attention, it is an option of that op.
#pragma once

#include "qmill/context.h"
#include "qmill/tensor.h"

namespace qmill {

/// y = x * weight / sqrt(mean(x^2) + eps), for each row. No square overflows or vanishes.
struct RmsNormArgs {
  TensorView x{};           ///< f32, f16 or bf16 [tokens, cols], with any row stride.
  TensorView weight{};      ///< f32 [cols].
  TensorView y{};           ///< As `x`, of any of those types. It may be `x` itself.
  float eps = 1e-5F;        ///< Positive.
  bool accumulate = false;  ///< Adds to `y`, as for a residual behind a norm.
  float scale = 1;          ///< Multiplies the result, after that addition.
};

void rms_norm(Context& ctx, const RmsNormArgs& args);

}  // namespace qmill
