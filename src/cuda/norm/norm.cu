// RMS norms. A block takes a row, and sums its squares in double, where none overflows or
// underflows.
#include "cuda/norm/norm.h"

#include "base/rows.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/tile/floats.cuh"
#include "cuda/tile/prefetch.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
/// The columns of one input that a thread can keep without spilling registers.
constexpr int kHeldCols = ptx::kHopper ? 12 : 8;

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

/// A norm's two passes over a row, whose columns `load(col)` gives. `measure(sums, column)` adds to
/// `Sums` numbers, and returns the terms that the result needs. From the totals, `factors_of` gives
/// the factors for `store(factors, terms, col)`. A thread's first `Held` columns are read at once
/// and stay in registers, so that a row of a model's width costs one trip to memory.
template <int Held, int Sums, class Load, class Measure, class FactorsOf, class Store>
__device__ void normalize(int64_t cols, Load load, Measure measure, FactorsOf factors_of,
                          Store store) {
  const auto for_each_held =
      [end = static_cast<int>(min(cols, int64_t{Held * kThreads}))](auto body) {
#pragma unroll
        for (int i = 0; i < Held; ++i) {
          if (const int col = i * kThreads + threadIdx.x; col < end) body(i, col);
        }
      };
  const auto for_each_other = [&](auto body) {
#pragma unroll 1
    for (int64_t col = Held * kThreads + threadIdx.x; col < cols; col += kThreads) body(col);
  };
  double sums[Sums] = {};
  for_each_other([&](int64_t col) { measure(sums, load(col)); });
  decltype(load(0)) held[Held];
  for_each_held([&](int i, int col) { held[i] = load(col); });
  decltype(measure(sums, held[0])) terms[Held];
  for_each_held([&](int i, int) { terms[i] = measure(sums, held[i]); });
  sum_over_block(sums);
  const auto factors = factors_of(sums);
  for_each_held([&](int i, int col) { store(factors, terms[i], col); });
  for_each_other([&](int64_t col) { store(factors, measure(sums, load(col)), col); });
}

/// The first block prefetches a norm's weights into L2 while the previous kernel still runs.
__device__ void prefetch_weight(const TensorView& weight) {
  if (blockIdx.x == 0) prefetch_floats(row_of<float>(weight), weight.shape[0]);
}

template <class X, class Y>
__global__ void __launch_bounds__(kThreads, 2)
    normalize_rows(const __grid_constant__ RmsNormArgs p) {
  struct Column {
    X x;
    Y before;
    float weight;
  };
  const int64_t cols = p.x.shape[1];
  const X* x = row_of<X>(p.x, blockIdx.x);
  Y* y = row_of<Y>(p.y, blockIdx.x);
  ptx::griddep_launch_dependents();
  prefetch_weight(p.weight);
  ptx::griddep_wait();
  if (blockIdx.x >= p.x.shape[0]) return;
  normalize<kHeldCols, 1>(
      cols,
      [&](int64_t col) {
        return Column{x[col], p.accumulate ? y[col] : Y{}, row_of<float>(p.weight)[col]};
      },
      [](double* squares, const Column& column) {
        const double value = static_cast<float>(column.x);
        *squares += value * value;
        return column;
      },
      [&](const double* squares) { return static_cast<float>(rsqrt(*squares / cols + p.eps)); },
      [&](float factor, const Column& column, int64_t col) {
        const float normed = static_cast<float>(column.x) * factor * column.weight;
        y[col] = static_cast<Y>((static_cast<float>(column.before) + normed) * p.scale);
      });
}

template <class X>
auto normalizer(DType y) {
  if (y == DType::kF32) return normalize_rows<X, float>;
  return y == DType::kF16 ? normalize_rows<X, half> : normalize_rows<X, nv_bfloat16>;
}

__global__ void __launch_bounds__(kThreads, 2)
    add_normed_sums(const __grid_constant__ AddNormedSumArgs p) {
  using Column = AddNormedSumArgs::Column;
  ptx::griddep_launch_dependents();
  prefetch_weight(p.first_weight);
  prefetch_weight(p.second_weight);
  prefetch_weight(p.weight);
  ptx::griddep_wait();
  if (blockIdx.x >= p.residual.shape[0]) return;
  normalize<kHeldCols / 2, AddNormedSumArgs::kMoments>(
      p.residual.shape[1], [&](int64_t col) { return p.load(blockIdx.x, col); },
      [](auto& sums, const Column& column) {
        AddNormedSumArgs::add_moments(sums, column);
        return AddNormedSumArgs::terms_of(column);
      },
      [&](const auto& sums) { return p.factors(sums); },
      [&](auto factors, const auto& terms, int64_t col) {
        p.store(factors, terms, blockIdx.x, col);
      });
}

}  // namespace

void rms_norm(const DeviceContext& ctx, const RmsNormArgs& args) {
  const auto kernel = args.x.dtype == DType::kF32   ? normalizer<float>(args.y.dtype)
                      : args.x.dtype == DType::kF16 ? normalizer<half>(args.y.dtype)
                                                    : normalizer<nv_bfloat16>(args.y.dtype);
  launch(ctx, kernel, between_products(ctx, args.x.shape[0], kThreads, kWarps * sizeof(double)),
         args);
}

void add_normed_sum(const DeviceContext& ctx, const AddNormedSumArgs& args) {
  constexpr int kSharedBytes = kWarps * sizeof(AddNormedSumArgs::Moments);
  launch(ctx, add_normed_sums,
         between_products(ctx, args.residual.shape[0], kThreads, kSharedBytes), args);
}

}  // namespace qmill::cuda
