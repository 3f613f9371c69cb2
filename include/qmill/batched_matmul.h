#pragma once

#include <cstddef>
#include <cstdint>

#include "qmill/context.h"
#include "qmill/experts.h"
#include "qmill/tensor.h"

namespace qmill {

/// Products over two batch axes, along each of which consecutive entries share a matrix:
///
///     y[p, q] = x[p, q] * W[p / (outer / outer_weights), q / (inner / inner_weights)]^T
///
/// x and y are f32, f16 or bf16. Their last axis is contiguous, and the others have any stride.
/// y overlaps no input. Each entry is a `matmul` of its own, except that neighbours along the inner
/// axis that share a matrix and whose rows are evenly spaced make one.
struct BatchedMatmulArgs {
  TensorView x{};  ///< [outer, inner, tokens, cols].
  /// [outer_weights, inner_weights] matrices, row-major. Each count divides that of its axis.
  ExpertWeights weights{};
  int64_t inner_weights = 1;
  TensorView y{};  ///< [outer, inner, tokens, rows].
};

size_t batched_matmul_workspace_bytes(const Context& ctx, const BatchedMatmulArgs& args);

void batched_matmul(Context& ctx, const BatchedMatmulArgs& args, Workspace workspace);

}  // namespace qmill
