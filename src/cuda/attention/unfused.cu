// Softmax over stored scores, and strided conversion. Both are bound by memory, and a thread takes
// eight neighbouring elements at a time.

#include <functional>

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
constexpr int kConvertThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 30;

/// The weights 2^(exponent - `max`) add up to `sum`.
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

/// Applies a `Scoring` that is not plain. The octet rotates, which keeps the loop rolled.
__device__ void adjust(const Scoring& scoring, const Query& query, int first, Octet& values) {
#pragma unroll 1
  for (int key = first; key < first + kOctet; ++key) {
    const float exponent = scoring.exponent(query, key, values[0]);
#pragma unroll
    for (int i = 1; i < kOctet; ++i) values[i - 1] = values[i];
    values[kOctet - 1] = exponent;
  }
}

/// The mass of the whole block, the same in every thread.
__device__ Mass across_block(Mass mass) {
  __shared__ float2 warps[kMaxWarps];
  Mass total;
  total.max = mass.max;
#pragma unroll
  for (int step = 16; step > 0; step /= 2)
    total.max = fmaxf(total.max, __shfl_xor_sync(kAllLanes, total.max, step));
  total.add(mass);
#pragma unroll
  for (int step = 16; step > 0; step /= 2) total.sum += __shfl_xor_sync(kAllLanes, total.sum, step);
  if (blockDim.x == 32) return total;
  __syncthreads();  // The previous row's have been read.
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = {total.max, total.sum};
  __syncthreads();
  total = {};
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total.add({warps[warp].x, warps[warp].y});
  return total;
}

/// A block takes a row. T is the type of the dot products.
template <class T>
__global__ void __launch_bounds__(32 * kMaxWarps, 3)
    softmax_kernel(const __grid_constant__ Problem p) {
  ptx::griddep_wait();
  const int step = kOctet * blockDim.x;
  const int own = kOctet * threadIdx.x;
  const Element out_type = element_of(p.out.type);
  for (int64_t row = blockIdx.x; row < p.score_rows(); row += gridDim.x) {
    const Query query = p.query_of_row(row);
    const auto* x =
        reinterpret_cast<const T*>(p.queries.row(query.sequence, query.token, query.head));
    std::byte* y = p.out.row(query.sequence, query.token, query.head);
    const int end = p.visibility.end(query.position, query.keys);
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

    mass = across_block(mass);
    const float factor =
        p.finish(query.sequence, query.token, query.head, mass.max, mass.sum, false);
    const auto write = [&](int first, Octet& weights, float max) {
      const float own_factor = ptx::ex2_approx(max - mass.max) * factor;
#pragma unroll
      for (float& weight : weights) weight *= own_factor;
      store_octet(y + int64_t{first} * element_bytes(out_type), out_type, p.out.dim - first,
                  weights);
    };
#pragma unroll
    for (int i = 0; i < kKeptOctets; ++i) write(own + i * step, kept[i], kept_max[i]);
    for (int first = own + kKeptOctets * step; first < p.out.dim; first += step) {
      Packed<T>::load(x + first, end - first).widen(values);
      write(first, values, weigh_at(first, values).max);
    }
  }
}

__global__ void __launch_bounds__(kConvertThreads, 5)
    convert_kernel(const __grid_constant__ Conversion p) {
  ptx::griddep_wait();
  const uint64_t octets = ceil_div(p.channels, kOctet);
  const float scale = p.scale != nullptr ? *p.scale : 1;
  for (uint64_t index = uint64_t{blockIdx.x} * kConvertThreads + threadIdx.x;
       index < p.lines() * octets; index += uint64_t{gridDim.x} * kConvertThreads) {
    const Line line = p.line(index / octets);
    const int64_t channel = index % octets * kOctet;
    const int count = static_cast<int>(std::min<int64_t>(p.channels - channel, int{kOctet}));
    const auto [from, to] = p.ends(line, channel);
    if (to == nullptr) continue;
    Octet values = {};
    if (from != nullptr) {
      load_octet(values, from, p.x.type, count);
#pragma unroll
      for (float& value : values) value = __fmul_rn(value, scale);
      const auto combine = [&](const Operand& operand, auto operation) {
        if (operand.data == nullptr) return;
        Octet others;
        load_octet(others, operand.at(line, channel), operand.type, count);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) values[i] = operation(values[i], others[i]);
      };
      combine(p.bias, std::plus());
      combine(p.gain, std::multiplies());
    }
    store_octet(to, p.y.type, count, values);
  }
}

}  // namespace
}  // namespace qmill::attn

namespace qmill::cuda {

void softmax(const DeviceContext& ctx, const attn::Problem& problem) {
  const int warps =
      std::min(ceil_div(problem.out.dim, 32 * attn::kOctet * attn::kKeptOctets), attn::kMaxWarps);
  const LaunchShape shape{.grid = dim3(std::min(problem.score_rows(), attn::kMaxBlocks)),
                          .block = dim3(32 * warps)};
  const DType type = problem.queries.type;
  if (type == DType::kF32) return launch(ctx, attn::softmax_kernel<float>, shape, problem);
  launch(ctx, type == DType::kF16 ? attn::softmax_kernel<half> : attn::softmax_kernel<nv_bfloat16>,
         shape, problem);
}

void convert(const DeviceContext& ctx, const attn::Conversion& conversion) {
  const int64_t blocks = ceil_div(conversion.lines() * ceil_div(conversion.channels, attn::kOctet),
                                  attn::kConvertThreads);
  launch(ctx, attn::convert_kernel,
         {.grid = dim3(std::min(blocks, attn::kMaxBlocks)), .block = dim3(attn::kConvertThreads)},
         conversion);
}

}  // namespace qmill::cuda
