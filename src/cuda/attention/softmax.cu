// Softmax over stored scores, bound by memory. A thread takes eight neighbouring elements at a
// time. A long row has a block of its own, and shorter ones share a warp.

#include <bit>

#include "cuda/attention/octets.cuh"
#include "cuda/attention/unfused.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/sync.cuh"

namespace qmill::attn {
namespace {

constexpr int kMaxWarps = 8;
/// A softmax thread keeps this many octets between its passes. Longer rows are read twice.
constexpr int kKeptOctets = 4;
constexpr int kSharedBlockThreads = 128;

/// The softmax state of some keys: their weights 2^(exponent - `max`) add up to `sum`.
struct Mass {
  float max = -FLT_MAX;
  float sum = 0;

  __device__ void add(const Mass& other) {
    const float top = fmaxf(max, other.max);
    sum = sum * ptx::ex2_approx(max - top) + other.sum * ptx::ex2_approx(other.max - top);
    max = top;
  }
};

/// Turns the dot products of the keys from `first` on into their weights relative to the largest.
__device__ Mass weigh(const Problem& p, const Query& query, int first, Octet& values) {
  const auto visible = p.visibility.bits<uint32_t>(query, first);
  Mass mass;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const float exponent = p.scoring.plain ? values[i] * p.scoring.log2_scale : values[i];
    values[i] = (visible >> i & 1) != 0 ? exponent : -INFINITY;
    mass.max = fmaxf(mass.max, values[i]);
  }
#pragma unroll
  for (float& value : values) mass.sum += value = ptx::ex2_approx(value - mass.max);
  return mass;
}

/// Applies a `Scoring` that is not plain. Shifting the registers lets the loop stay rolled.
__device__ void adjust(const Scoring& scoring, const Query& query, int first, Octet& values) {
#pragma unroll 1
  for (int key = first; key < first + kOctet; ++key) {
    const float exponent = scoring.exponent(query, key, values[0]);
#pragma unroll
    for (int i = 1; i < kOctet; ++i) values[i - 1] = values[i];
    values[kOctet - 1] = exponent;
  }
}

/// Merges the `Mass` of a row's threads. Each of them gets the result.
__device__ Mass across_row(Mass mass) {
  __shared__ float2 warps[kMaxWarps];
  const auto reduce = [](float& value, auto combine) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      if (step < blockDim.x) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
    }
  };
  Mass total{.max = mass.max};
  reduce(total.max, [](float a, float b) { return fmaxf(a, b); });
  total.add(mass);
  reduce(total.sum, [](float a, float b) { return a + b; });
  if (blockDim.x <= 32) return total;
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = {total.max, total.sum};
  __syncthreads();
  total = {};
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total.add({warps[warp].x, warps[warp].y});
  return total;
}

/// The threads of a row lie along x. T is the type of the dot products.
template <class T>
__global__ void __launch_bounds__(32 * kMaxWarps, 3)
    softmax_kernel(const __grid_constant__ Problem p) {
  ptx::griddep_wait();
  const int step = kOctet * blockDim.x;
  const int own = kOctet * threadIdx.x;
  const Element out_type = element_of(p.out.type);
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool exists = row < p.score_rows();
  const Query query = p.query_of_row(exists ? row : p.score_rows() - 1);
  const auto* x =
      reinterpret_cast<const T*>(p.queries.row(query.sequence, query.token, query.head));
  std::byte* y = p.out.row(query.sequence, query.token, query.head);
  const int end = exists ? p.visibility.end(query.position, query.keys) : 0;
  const auto weigh_at = [&](int first, Octet& values) {
    if (!p.scoring.plain) adjust(p.scoring, query, first, values);
    return weigh(p, query, first, values);
  };

  Packed<T> stored[kKeptOctets];
#pragma unroll
  for (int i = 0; i < kKeptOctets; ++i)
    stored[i] = Packed<T>::load(x + own + i * step, end - own - i * step);
  Octet kept[kKeptOctets], values;
  float kept_max[kKeptOctets];
  Mass mass;
#pragma unroll
  for (int i = 0; i < kKeptOctets; ++i) {
    stored[i].widen(kept[i]);
    const Mass part = weigh_at(own + i * step, kept[i]);
    kept_max[i] = part.max;
    mass.add(part);
  }
  for (int first = own + kKeptOctets * step; first < end; first += step) {
    Packed<T>::load(x + first, end - first).widen(values);
    mass.add(weigh_at(first, values));
  }

  mass = across_row(mass);
  if (!exists) return;
  const float factor =
      p.finish(query.sequence, query.token, query.head, mass.max, mass.sum, false, FastDivide());
  const auto write = [&](int first, Octet& weights, float max) {
    const float own_factor = ptx::ex2_approx(max - mass.max) * factor;
#pragma unroll
    for (float& weight : weights) weight *= own_factor;
    store_octet(y + int64_t{first} * element_bytes(out_type), out_type, p.out.dim - first, weights);
  };
#pragma unroll
  for (int i = 0; i < kKeptOctets; ++i) write(own + i * step, kept[i], kept_max[i]);
  for (int first = own + kKeptOctets * step; first < p.out.dim; first += step) {
    Packed<T>::load(x + first, end - first).widen(values);
    write(first, values, weigh_at(first, values).max);
  }
}

}  // namespace
}  // namespace qmill::attn

namespace qmill::cuda {

void softmax(const DeviceContext& ctx, const attn::Problem& problem) {
  const unsigned wanted = ceil_div(problem.out.dim, attn::kOctet * attn::kKeptOctets);
  const dim3 block =
      wanted > 32 ? dim3(32 * std::min<int>(ceil_div(wanted, 32), attn::kMaxWarps))
                  : dim3(std::bit_ceil(wanted), attn::kSharedBlockThreads / std::bit_ceil(wanted));
  // Each block writes hundreds of bytes, so an output that fits in memory needs under 2^31 blocks.
  const int64_t blocks = ceil_div(problem.score_rows(), block.y);
  const LaunchShape shape{.grid = dim3(blocks), .block = block};
  const DType type = problem.queries.type;
  if (type == DType::kF32) return launch(ctx, attn::softmax_kernel<float>, shape, problem);
  launch(ctx, type == DType::kF16 ? attn::softmax_kernel<half> : attn::softmax_kernel<nv_bfloat16>,
         shape, problem);
}

}  // namespace qmill::cuda
