// Y = X W^T for a few tokens and a few rows of float weights, as a router has. Bound by latency.
//
// A block's threads share the columns of two rows. They multiply in fp32 straight from global
// memory, so the result follows the input after one trip to L2 and one barrier.
#include "cuda/matmul/dots.h"
#include "cuda/matmul/input.cuh"
#include "cuda/matmul/output.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/tile/params.cuh"
#include "cuda/tile/warp.cuh"
#include "formats/tiled/layout.h"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

struct Sums {
  float2 products;  ///< The dot products with the two rows.
  double squares;
};

/// Two neighbouring rows of a weight whose stored type is `Stored`, and `W` on the device.
template <class Stored, class W>
class RowPair {
 public:
  /// Two columns of the first row, and then of the second.
  struct alignas(4 * sizeof(W)) Quad {
    W values[4];
  };

  __device__ RowPair(const WeightList& weights, int pair) {
    const WeightList::Part& part = weights.part_of(pair);
    const int own = 2 * (pair - part.first_group);
    row = part.first_row + own;
    rows = part.rows - own;
    slab_ = part.slabs + own / tiled::kSlabRows * part.slab_bytes;
    slab_row_ = own % tiled::kSlabRows;
  }

  /// The address of columns `col` and `col + 1` of both rows. `col` is even.
  __device__ const Quad* at(int col) const {
    using Layout = tiled::Layout<Dense<Stored>>;
    constexpr int kStepBytes = Layout::kShape.step_bytes;
    const auto* step = reinterpret_cast<const W*>(slab_ + col / tiled::kStepCols * kStepBytes);
    return reinterpret_cast<const Quad*>(step + Layout::index(slab_row_, col % tiled::kStepCols));
  }

  int row;   ///< The first row, counted over the whole product.
  int rows;  ///< The rows of its weight from `row` on.

 private:
  const std::byte* slab_;
  int slab_row_;
};

/// Adds a thread's columns to `sums`.
template <class X, int Tokens, class Rows>
__device__ void multiply(const Input& in, const Rows& rows, int first_token, Sums (&sums)[Tokens]) {
  constexpr int kInFlight = Tokens == 1 ? 4 : ptx::kHopper ? 2 : 1;  // More would spill.
  const X* const first_row = static_cast<const X*>(in.x) + first_token * in.stride;
  const int tokens = Tokens == 1 ? 1 : static_cast<int>(in.tokens) - first_token;
#pragma unroll 1
  for (int first = 2 * threadIdx.x; first < in.cols; first += kInFlight * 2 * kThreads) {
    typename Rows::Quad quads[kInFlight] = {};
    X x[kInFlight][2][Tokens] = {};
    float norm[kInFlight][2];
#pragma unroll
    for (int i = 0; i < 2 * kInFlight; ++i) {
      const int col = first + i / 2 * 2 * kThreads + i % 2;
      const bool exists = col < in.cols;
      if (exists && i % 2 == 0) quads[i / 2] = *rows.at(col);
      norm[i / 2][i % 2] = exists && in.norm_weight != nullptr ? in.norm_weight[col] : 1;
#pragma unroll
      for (int t = 0; t < Tokens; ++t) {
        if (exists && t < tokens) x[i / 2][i % 2][t] = first_row[t * in.stride + col];
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kInFlight; ++i) {
      const auto weight = [&](int row) {
        return static_cast<float>(quads[i / 2].values[2 * row + i % 2]);
      };
#pragma unroll
      for (int t = 0; t < Tokens; ++t) {
        const auto value = static_cast<float>(x[i / 2][i % 2][t]);
        const float weighted = value * norm[i / 2][i % 2];
        float2& products = sums[t].products;
        products = {fmaf(weighted, weight(0), products.x), fmaf(weighted, weight(1), products.y)};
        sums[t].squares = fma(double{value}, double{value}, sums[t].squares);
      }
    }
  }
}

template <int Lanes>
__device__ Sums sum_over(const Sums& own) {
  return {{warp_sum<Lanes>(own.products.x), warp_sum<Lanes>(own.products.y)},
          warp_sum<Lanes>(own.squares)};
}

template <class Stored, class W, int Tokens>
__global__ void __launch_bounds__(kThreads, 2) dot_products(const __grid_constant__ DotsParams p) {
  using Rows = RowPair<Stored, W>;
  extern __shared__ uint4 memory[];
  auto* const of_warps = reinterpret_cast<Sums(*)[kWarps]>(memory);
  const int warp = warp_index(), lane = threadIdx.x % 32;
  ptx::griddep_launch_dependents();
  prefetch_params(p, warp);
  if (blockIdx.x == 0) prefetch_norm_weights(p.in);
  for (int pair = blockIdx.x; pair < p.plan.row_pairs; pair += gridDim.x) {
    const Rows rows(p.weights, pair);
    for (int col = 2 * threadIdx.x; col < p.in.cols; col += 2 * kThreads)
      ptx::prefetch_l2(rows.at(col));
  }

#pragma unroll 1
  for (unsigned item = blockIdx.x; item < p.plan.items(); item += gridDim.x) {
    const Rows rows(p.weights, item % p.plan.row_pairs);
    const int first_token = item / p.plan.row_pairs * Tokens;
    Sums sums[Tokens] = {};
    ptx::griddep_wait();
    visit_float(p.in.dtype, [&]<class X>(X) { multiply<X>(p.in, rows, first_token, sums); });
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      const Sums total = sum_over<32>(sums[t]);
      if (lane == 0) of_warps[t][warp] = total;
    }
    __syncthreads();  // Every warp's sums are there.
    if (const int token = first_token + warp; warp < Tokens && token < p.in.tokens) {
      const Sums total = sum_over<kWarps>(of_warps[warp][lane % kWarps]);
      const float factor = p.in.norm_weight != nullptr ? norm_factor(p.in, total.squares) : 1;
      PairResult results[] = {{{total.products.x * factor, total.products.y * factor},
                               p.out.y + token * p.out.stride + p.out.column_offset(rows.row)}};
      const int tokens = lane == 0 ? 1 : 0;
      apply_bias_and_gate(p.out, rows.row, rows.rows, token, tokens, results);
      store_row_pair(p.out, rows.rows, tokens, results);
    }
    __syncthreads();  // The warps' sums have been read.
  }
  ptx::griddep_wait();
}

template <int Tokens>
auto kernel_for(Format format) {
  if (format == Format::kF32) return dot_products<float, float, Tokens>;
  return format == Format::kF16 ? dot_products<Half, half, Tokens>
                                : dot_products<BFloat16, nv_bfloat16, Tokens>;
}

}  // namespace

void launch_dots(const DeviceContext& ctx, const DotsParams& params) {
  constexpr int kMost = DotsPlan::kMaxGroupTokens;
  const Format format = params.weights.parts[0].format;
  const int blocks = std::min(params.plan.items(), ctx.info().multiprocessors);
  launch(ctx, params.plan.group_tokens == 1 ? kernel_for<1>(format) : kernel_for<kMost>(format),
         between_products(ctx, blocks, kThreads, kMost * kWarps * sizeof(Sums)), params);
}

}  // namespace qmill::cuda
