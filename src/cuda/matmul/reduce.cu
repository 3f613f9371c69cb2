// Ends one product and begins the next, for up to a few hundred tokens: adds the first one's
// split-K partial results to the residual, and writes that as the normalized fp16 rows of the
// second. Bound by latency.
//
// A cluster takes a token, and a thread eight columns. So each thread makes one round trip to L2
// after `griddep_wait`, and a block is small enough to be resident beside a wgmma block with narrow
// tiles.
#include <algorithm>
#include <bit>

#include "cuda/launch.cuh"
#include "cuda/matmul/input.cuh"
#include "cuda/matmul/reduce.h"
#include "cuda/ptx/cluster.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kBlockCols = kThreads * Run::kCols;
/// With at most 32 warps in a cluster, each lane can read one warp's `Findings`.
constexpr int kMaxCluster = 32 / kWarps;
/// With more blocks, bandwidth bounds the kernel, and `launch_prepare_activations` is as fast.
constexpr int kMaxBlocksPerMultiprocessor = 4;

struct ReduceParams {
  Input in;
  Planes planes;
  Rows rows;
  int cluster;
  int block_cols;
};

/// The sum of squares of a warp's columns, and their largest magnitude after the norm's weights.
struct alignas(16) Findings {
  double squares;
  Peak peak;
  uint32_t unused;
};

/// Loads eight floats past L1, or returns zeros unless `exists`.
__device__ Run load_from_l2(const float* values, bool exists) {
  Run run{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float4 four = exists ? __ldcg(reinterpret_cast<const float4*>(values) + half) : float4{};
    memcpy(run.value + 4 * half, &four, sizeof(four));
  }
  return run;
}

/// Adds the partial results in a fixed order, so that the sum does not depend on timing.
__device__ void add_planes(Run& values, const float* plane, int64_t plane_floats, int count) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (; count > 0; count -= kInFlight) {
    Run terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, plane += plane_floats)
      terms[i] = load_from_l2(plane, i < count);
#pragma unroll
    for (const Run& term : terms) {
#pragma unroll
      for (int i = 0; i < Run::kCols; ++i) values.value[i] += term.value[i];
    }
  }
}

__global__ void __launch_bounds__(kThreads, 4) reduce(const __grid_constant__ ReduceParams p) {
  if constexpr (ptx::kHopper) {
    __shared__ Findings findings[kMaxCluster * kWarps];
    __shared__ ptx::Mbarrier all_here;
    ptx::griddep_launch_dependents();
    const Input& in = p.in;
    const int token = blockIdx.y, lane = threadIdx.x % 32;
    const int column = blockIdx.x * p.block_cols + threadIdx.x * Run::kCols;
    const bool exists = threadIdx.x * Run::kCols < p.block_cols && column < in.cols;
    float* const x = static_cast<float*>(const_cast<void*>(in.x)) + token * in.stride + column;
    const float* const plane = p.planes.data + int64_t{token} * in.cols + column;
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(&all_here, 1);
      ptx::mbarrier_arrive_expect_tx(&all_here, p.cluster * kWarps * sizeof(Findings));
      ptx::fence_mbarrier_init();
    }
    const bool norm = in.norm_weight != nullptr;
    if (norm && exists) ptx::prefetch_l2(in.norm_weight + column);
    ptx::cluster_sync();  // Every block's barrier is ready.
    ptx::griddep_wait();

    Run values = load_from_l2(x, exists && p.planes.accumulate);
    Run weighted = load_from_l2(in.norm_weight + column, exists && norm);
    add_planes(values, plane, in.tokens * in.cols, exists ? p.planes.count : 0);
    __syncwarp();
    norm ? weighted.multiply(values) : void(weighted = values);
    Findings own{warp_sum_of_squares(values)};
    own.peak.add(weighted.value);
    own.peak.reduce_over_warp();
    if (lane < p.cluster) {
      ptx::st_async(reinterpret_cast<float4*>(&findings[blockIdx.x * kWarps + threadIdx.x / 32]),
                    std::bit_cast<float4>(own), &all_here, lane);
    }
    if (exists && p.planes.count > 0)
      *reinterpret_cast<Packed<float>*>(x) = std::bit_cast<Packed<float>>(values);

    ptx::mbarrier_wait(&all_here, 0);
    Findings all = lane < p.cluster * kWarps ? findings[lane] : Findings{};
    all.peak.reduce_over_warp();
    if (exists)
      *reinterpret_cast<uint4*>(p.rows.data + token * p.rows.stride + 2 * column) =
          weighted.to_fp16(all.peak);
    if (blockIdx.x > 0 || threadIdx.x >= 32) return;
    const float factor = norm ? norm_factor(in, warp_sum(all.squares)) : 1;
    if (lane == 0) p.rows.scales[token] = all.peak.scale() * factor;
  }
}

/// A cluster has at least two blocks, because `st.async` needs a cluster launch.
int cluster_for(const Input& in) { return std::max(ceil_div(in.cols, kBlockCols), 2); }

}  // namespace

bool can_reduce(const DeviceContext& ctx, const Input& in) {
  return ctx.info().hopper && in.dtype == DType::kF32 && in.aligned &&
         cluster_for(in) <= kMaxCluster &&
         in.tokens * cluster_for(in) <=
             int64_t{kMaxBlocksPerMultiprocessor} * ctx.info().multiprocessors;
}

void launch_reduce(const DeviceContext& ctx, const Input& in, const Planes& planes,
                   const Rows& rows) {
  const int cluster = cluster_for(in);
  launch(ctx, reduce,
         {.grid = dim3(cluster, in.tokens), .block = dim3(kThreads), .cluster = cluster},
         {in, planes, rows, cluster, round_up(ceil_div(in.cols, cluster), Run::kCols)});
}

}  // namespace qmill::cuda
