// RMS norms. A block takes a row, and sums squares in double, where none overflows or vanishes.
#include "cuda/norm/norm.h"

#include "base/rows.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/tile/floats.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

/// Replaces each of a thread's values with its sum over the block. A kernel calls this once.
template <int N>
__device__ void sum_over_block(double (&values)[N]) {
  extern __shared__ double of_warps[];
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const double sum = warp_sum(values[i]);
    if (lane == 0) of_warps[i * kWarps + threadIdx.x / 32] = sum;
  }
  __syncthreads();  // Every warp's sums are there.
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = warp_sum(lane < kWarps ? of_warps[i * kWarps + lane] : 0);
}

template <class X>
__device__ double sum_of_squares(const X* x, int64_t cols) {
  double squares[1] = {};
#pragma unroll 8
  for (int64_t col = threadIdx.x; col < cols; col += kThreads) {
    const double value = static_cast<float>(x[col]);
    squares[0] += value * value;
  }
  sum_over_block(squares);
  return squares[0];
}

__global__ void __launch_bounds__(kThreads) normalize_rows(const __grid_constant__ RmsNormArgs p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (blockIdx.x >= p.x.shape[0]) return;
  const int64_t cols = p.x.shape[1];
  const float* weight = row_of<float>(p.weight);
  visit_float(p.x.dtype, [&]<class X>(X) {
    const X* x = row_of<X>(p.x, blockIdx.x);
    const auto scale = static_cast<float>(rsqrt(sum_of_squares(x, cols) / cols + p.eps));
    visit_float(p.y.dtype, [&]<class Y>(Y) {
      Y* y = row_of<Y>(p.y, blockIdx.x);
#pragma unroll 8
      for (int64_t col = threadIdx.x; col < cols; col += kThreads) {
        const float before = p.accumulate ? static_cast<float>(y[col]) : 0;
        y[col] =
            static_cast<Y>((before + static_cast<float>(x[col]) * scale * weight[col]) * p.scale);
      }
    });
  });
}

__global__ void __launch_bounds__(kThreads, 2)
    add_normed_sums(const __grid_constant__ AddNormedSumArgs p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (blockIdx.x >= p.residual.shape[0]) return;
  const int64_t cols = p.residual.shape[1];
  AddNormedSumArgs::Moments sums = {};
#pragma unroll 4
  for (int64_t col = threadIdx.x; col < cols; col += kThreads) p.add_moments(sums, blockIdx.x, col);
  sum_over_block(sums);
  const auto factors = p.factors(sums);
#pragma unroll 4
  for (int64_t col = threadIdx.x; col < cols; col += kThreads) p.apply(factors, blockIdx.x, col);
}

}  // namespace

void rms_norm(const DeviceContext& ctx, const RmsNormArgs& args) {
  launch(ctx, normalize_rows,
         between_products(ctx, args.x.shape[0], kThreads, kWarps * sizeof(double)), args);
}

void add_normed_sum(const DeviceContext& ctx, const AddNormedSumArgs& args) {
  constexpr int kSharedBytes = kWarps * sizeof(AddNormedSumArgs::Moments);
  launch(ctx, add_normed_sums,
         between_products(ctx, args.residual.shape[0], kThreads, kSharedBytes), args);
}

}  // namespace qmill::cuda
