// The CPU back end's matmul. The front door has checked the arguments.
#pragma once

#include <span>
#include <string>

#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"
#include "qmill/matmul.h"

namespace qmill::cpu {

size_t matmul_workspace_bytes(const MatmulArgs& args);
std::string describe_matmul(const ThreadPool& pool, const MatmulArgs& args);
void matmul(ThreadPool& pool, const MatmulArgs& args, Workspace workspace, Isa isa = best_isa());

/// One token of a product whose tokens may lie anywhere, and have different weights of one shape.
struct TokenPlace {
  int64_t x = 0;  ///< These three are offsets in elements.
  int64_t y = 0;
  int64_t bias = 0;
  size_t weight_bytes = 0;  ///< From the weight in the arguments to its own.
};

/// Bounds the workspace, and keeps a batch's activations in the last-level cache.
inline constexpr int64_t kBatchTokens = 256;

/// Multiplies up to `kBatchTokens` tokens, and no more than `args.x` has rows. Neighbours with the
/// same weight share their passes over it.
void matmul_batch(ThreadPool& pool, const MatmulArgs& args, std::span<const TokenPlace> tokens,
                  Workspace workspace, Isa isa = best_isa());

int64_t quantized_row_bytes(int64_t cols);
void quantize_activations(ThreadPool& pool, const QuantizeActivationsArgs& args);

}  // namespace qmill::cpu
