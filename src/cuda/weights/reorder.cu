// Puts activations in the order of a weight's columns. A thread takes two neighbouring columns of a
// few tokens. The order is part of the weight, so it is read while the previous kernel still runs.

#include "base/integer.h"
#include "base/rows.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/weights/weights.h"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBlockTokens = 4;

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T first;
  T second;
};

template <class T>
__device__ Pair<T> pick(const T* row, int2 columns) {
  return {columns.x < 0 ? T{} : row[columns.x], columns.y < 0 ? T{} : row[columns.y]};
}

constexpr int64_t blocks_per_token(const ReorderArgs& args) {
  return ceil_div(args.out.shape[1], 2 * kThreads);
}

/// T has the size of an activation.
template <class T>
__global__ void __launch_bounds__(kThreads) reorder(const __grid_constant__ ReorderArgs p) {
  ptx::griddep_launch_dependents();
  const auto token_blocks = static_cast<unsigned>(blocks_per_token(p));
  const int pair = blockIdx.x % token_blocks * kThreads + threadIdx.x;
  const int64_t first = int64_t{blockIdx.x / token_blocks} * kBlockTokens;
  const int64_t tokens = p.x.shape[0];
  const bool active = 2 * pair < p.out.shape[1] && first < tokens;
  const int2 columns = active ? reinterpret_cast<const int2*>(p.columns)[pair] : int2{};
  ptx::griddep_wait();
  if (!active) return;

  Pair<T> values[kBlockTokens];
#pragma unroll
  for (int i = 0; i < kBlockTokens; ++i)
    values[i] = pick(row_of<T>(p.x, min(first + i, tokens - 1)), columns);
  if (p.norm_weight != nullptr && first == 0) {
    const auto [low, high] = pick(p.norm_weight, columns);
    reinterpret_cast<float2*>(p.norm_out)[pair] = {low * p.norm_factor, high * p.norm_factor};
  }
#pragma unroll
  for (int i = 0; i < kBlockTokens; ++i) {
    if (first + i < tokens)
      reinterpret_cast<Pair<T>*>(row_of<T>(p.out, first + i))[pair] = values[i];
  }
}

}  // namespace

void reorder_inputs(const DeviceContext& ctx, const ReorderArgs& args) {
  const int64_t blocks = blocks_per_token(args) * ceil_div(args.x.shape[0], kBlockTokens);
  launch(ctx, args.x.dtype == DType::kF32 ? reorder<float> : reorder<uint16_t>,
         between_products(ctx, blocks, kThreads), args);
}

}  // namespace qmill::cuda
