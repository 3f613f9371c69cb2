// Converts activations to the fp16 rows that the wgmma kernel reads, with their norm weights
// applied and one scale for each token. A block takes a token and reads it once, if it fits the
// registers.

#include "cuda/launch.cuh"
#include "cuda/matmul/input.cuh"
#include "cuda/matmul/kernels.h"
#include "cuda/ptx/sync.cuh"

namespace qmill::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kHeldRuns = 4;  // By each thread.
constexpr int kRunCols = Run::kCols;

/// Leaves the whole block's peak and sum of squares in every thread.
__device__ void reduce_over_block(Peak& peak, double& squares) {
  __shared__ uint32_t warp_peaks[kMaxThreads / 32];
  __shared__ double warp_squares[kMaxThreads / 32];
  const unsigned lane = threadIdx.x % 32;
  peak.reduce_over_warp();
  squares = warp_sum(squares);
  if (lane == 0) {
    warp_peaks[threadIdx.x / 32] = peak.bits;
    warp_squares[threadIdx.x / 32] = squares;
  }
  __syncthreads();
  const bool is_warp = lane < blockDim.x / 32;
  peak.bits = is_warp ? warp_peaks[lane] : 0;
  peak.reduce_over_warp();
  squares = warp_sum(is_warp ? warp_squares[lane] : 0);
}

template <class T>
__device__ void prepare_token(const PrepareParams& p, int64_t token) {
  const Input& in = p.in;
  const auto column = [](int run) {
    return static_cast<int>(run * blockDim.x + threadIdx.x) * kRunCols;
  };
  const auto load = [&](int run) { return load_activations<T>(in, token, column(run)); };
  const auto weighted = [&](const StoredRun<T>& stored, int run, double& squares) {
    Run values = stored.widened();
    if (in.norm_weight != nullptr)
      squares += apply_norm_weights(values, load_norm_weights(in, column(run)));
    return values;
  };

  StoredRun<T> stored[kHeldRuns];
  Run held[kHeldRuns];
  Peak peak;
  double squares = 0;
#pragma unroll
  for (int run = 0; run < kHeldRuns; ++run) stored[run] = load(run);
#pragma unroll
  for (int run = 0; run < kHeldRuns; ++run) {
    held[run] = weighted(stored[run], run, squares);
    peak.add(held[run]);
  }
#pragma unroll 1
  for (int run = kHeldRuns; column(run) < in.cols; ++run)
    peak.add(weighted(load(run), run, squares));
  reduce_over_block(peak, squares);
  if (threadIdx.x == 0) {
    p.token_scales[token] =
        peak.scale() * (in.norm_weight != nullptr ? norm_factor(in, squares) : 1);
  }

  half* const row = static_cast<half*>(p.activations) + token * p.stride;
  const auto store = [&](int run, const Run& values) {
    *reinterpret_cast<uint4*>(row + column(run)) = peak.to_fp16(values);
  };
#pragma unroll
  for (int run = 0; run < kHeldRuns; ++run) {
    if (column(run) < in.cols) store(run, held[run]);
  }
#pragma unroll 1
  for (int run = kHeldRuns; column(run) < in.cols; ++run)
    store(run, weighted(load(run), run, squares));
}

__global__ void __launch_bounds__(kMaxThreads, 2)
    prepare_activations(const __grid_constant__ PrepareParams p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  visit_float(p.in.dtype, [&]<class T>(T) { prepare_token<T>(p, blockIdx.x); });
}

}  // namespace

void launch_prepare_activations(const DeviceContext& ctx, const PrepareParams& params) {
  const int threads = round_up(ceil_div(params.in.cols, kHeldRuns * kRunCols), 32);
  launch(ctx, prepare_activations,
         {dim3(static_cast<unsigned>(params.in.tokens)), dim3(std::min(threads, kMaxThreads))},
         params);
}

}  // namespace qmill::cuda
