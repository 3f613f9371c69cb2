#include "cuda/glue/glue.h"

#include <algorithm>

#include "base/integer.h"
#include "base/rows.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/tile/activation.cuh"
#include "cuda/tile/elements.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 256;

/// Rows along x, and a row's columns along y, as far as the grid's limits allow.
LaunchShape shape_for(const TensorView& out) {
  const auto blocks = [](int64_t wanted) { return std::min<int64_t>(wanted, 65535); };
  return {.grid = dim3(blocks(out.shape[0]), blocks(ceil_div(out.shape[1], kThreads))),
          .block = kThreads};
}

/// Calls `body(row, col)` for this thread's elements of `out`, once the kernel before has ended.
template <class Body>
__device__ void for_each_element(const TensorView& out, Body body) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  for (int64_t row = blockIdx.x; row < out.shape[0]; row += gridDim.x) {
    for (int64_t col = blockIdx.y * kThreads + threadIdx.x; col < out.shape[1];
         col += gridDim.y * kThreads) {
      body(row, col);
    }
  }
}

__global__ void select_rows_kernel(const __grid_constant__ SelectRowsArgs p) {
  for_each_element(p.out, [&](int64_t i, int64_t col) {
    const int32_t row = *row_of<int32_t>(p.rows, i);
    const bool exists = row >= 0 && row < p.x.shape[0];
    row_of<float>(p.out, i)[col] = exists ? row_of<float>(p.x, row)[col] : 0;
  });
}

__global__ void apply_gate_kernel(const __grid_constant__ GateArgs p) {
  for_each_element(p.out, [&](int64_t token, int64_t col) {
    store_float(
        p.out, token, col,
        Gate(p.activation)(row_of<float>(p.gate, token)[col], row_of<float>(p.up, token)[col]));
  });
}

constexpr int kGatedPerThread = 4;

/// Threads take the elements in row-major order, so narrow rows leave none idle.
__global__ void sigmoid_gate_kernel(const __grid_constant__ SigmoidGateArgs p) {
  const int64_t cols = p.x.shape[1];
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.x.shape[0] * cols;
       i += threads) {
    const int64_t token = i / cols;
    const int64_t col = i - token * cols;
    const float gate = load_float(p.gate, token, p.gate_col(col));
    store_float(p.x, token, col, load_float(p.x, token, col) / (1 + expf(-gate)));
  }
}

__global__ void rescale_kernel(const __grid_constant__ RescaleArgs p) {
  for_each_element(p.x, [&](int64_t row, int64_t col) {
    float& x = row_of<float>(p.x, row)[col];
    x = p.soft_cap == 0 ? x * p.factor : p.soft_cap * tanhf(x * p.factor / p.soft_cap);
  });
}

template <class Args>
struct EachParams {
  Args args;
  int64_t count;
};

/// A thread for each call of `args.apply`.
template <class Args>
__global__ void apply_each_kernel(const __grid_constant__ EachParams<Args> p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.count) p.args.apply(i);
}

template <class Args>
void apply_each(const DeviceContext& ctx, const Args& args, int64_t count) {
  launch(ctx, apply_each_kernel<Args>, {.grid = dim3(ceil_div(count, kThreads)), .block = kThreads},
         {args, count});
}

}  // namespace

void select_rows(const DeviceContext& ctx, const SelectRowsArgs& args) {
  launch(ctx, select_rows_kernel, shape_for(args.out), args);
}

void apply_gate(const DeviceContext& ctx, const GateArgs& args) {
  launch(ctx, apply_gate_kernel, shape_for(args.out), args);
}

void sigmoid_gate(const DeviceContext& ctx, const SigmoidGateArgs& args) {
  const int64_t blocks = ceil_div(args.x.elements(), kThreads * kGatedPerThread);
  launch(ctx, sigmoid_gate_kernel, between_products(ctx, blocks, kThreads), args);
}

void rescale(const DeviceContext& ctx, const RescaleArgs& args) {
  launch(ctx, rescale_kernel, shape_for(args.x), args);
}

void patch(const DeviceContext& ctx, const PatchArgs& args) {
  apply_each(ctx, args, args.patches.shape[0]);
}

void record_tokens(const DeviceContext& ctx, const RecordTokensArgs& args) {
  apply_each(ctx, args, args.tokens.shape[0]);
}

}  // namespace qmill::cuda
