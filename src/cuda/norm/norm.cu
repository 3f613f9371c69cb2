// The RMS norm. A block takes a row, and sums squares in double, where none overflows or vanishes.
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

template <class X>
__device__ double sum_of_squares(const X* x, int64_t cols) {
  extern __shared__ double of_warps[];
  double squares = 0;
#pragma unroll 8
  for (int64_t col = threadIdx.x; col < cols; col += kThreads) {
    const double value = static_cast<float>(x[col]);
    squares += value * value;
  }
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = squares;
  __syncthreads();  // Every warp's sum is there.
  return warp_sum(threadIdx.x % 32 < kWarps ? of_warps[threadIdx.x % 32] : 0);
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
        y[col] = static_cast<Y>(before + static_cast<float>(x[col]) * scale * weight[col]);
      }
    });
  });
}

}  // namespace

void rms_norm(const DeviceContext& ctx, const RmsNormArgs& args) {
  launch(ctx, normalize_rows,
         between_products(ctx, args.x.shape[0], kThreads, kWarps * sizeof(double)), args);
}

}  // namespace qmill::cuda
