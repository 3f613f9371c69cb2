#include "cuda/glue/glue.h"

#include <algorithm>

#include "base/integer.h"
#include "base/rows.h"
#include "cuda/glue/apply_each.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/tile/activation.cuh"
#include "cuda/tile/elements.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 32;

/// Enough blocks for a thread for each element of `out`, but no more than fill the GPU several
/// times.
int64_t blocks_for(const DeviceContext& ctx, const TensorView& out) {
  const int64_t most = int64_t{ctx.info().multiprocessors} * kBlocksPerMultiprocessor;
  return std::min(ceil_div(out.elements(), kThreads), most);
}

LaunchShape shape_for(const DeviceContext& ctx, const TensorView& out) {
  return between_products(ctx, blocks_for(ctx, out), kThreads);
}

/// Calls `body(row, col)` for this thread's elements of `out`, once the kernel before has ended.
/// Threads take the elements in row-major order, so narrow rows leave none idle.
template <class Body>
__device__ void for_each_element(const TensorView& out, Body body) {
  const int64_t cols = out.shape[1];
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t step = int64_t{gridDim.x} * kThreads;
  const int64_t row_step = step / cols, col_step = step % cols;
  int64_t row = first / cols, col = first % cols;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  while (row < out.shape[0]) {
    body(row, col);
    const bool wraps = col + col_step >= cols;
    row += row_step + wraps;
    col += col_step - (wraps ? cols : 0);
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

__global__ void sigmoid_gate_kernel(const __grid_constant__ SigmoidGateArgs p) {
  for_each_element(p.x, [&](int64_t token, int64_t col) {
    const float gate = load_float(p.gate, token, p.gate_col(col));
    store_float(p.x, token, col, load_float(p.x, token, col) / (1 + expf(-gate)));
  });
}

__global__ void scale_queries_kernel(const __grid_constant__ ScaleQueriesArgs p) {
  for_each_element(p.queries, [&](int64_t token, int64_t col) {
    const float factor = p.factor(token);
    if (factor != 1) store_float(p.queries, token, col, factor * load_float(p.queries, token, col));
  });
}

__global__ void rescale_kernel(const __grid_constant__ RescaleArgs p) {
  for_each_element(p.x, [&](int64_t row, int64_t col) {
    float& x = row_of<float>(p.x, row)[col];
    x = p.soft_cap == 0 ? x * p.factor : p.soft_cap * tanhf(x * p.factor / p.soft_cap);
  });
}

}  // namespace

void select_rows(const DeviceContext& ctx, const SelectRowsArgs& args) {
  launch(ctx, select_rows_kernel, shape_for(ctx, args.out), args);
}

void apply_gate(const DeviceContext& ctx, const GateArgs& args) {
  launch(ctx, apply_gate_kernel, shape_for(ctx, args.out), args);
}

void sigmoid_gate(const DeviceContext& ctx, const SigmoidGateArgs& args) {
  launch(ctx, sigmoid_gate_kernel, shape_for(ctx, args.x), args);
}

void scale_queries(const DeviceContext& ctx, const ScaleQueriesArgs& args) {
  launch(ctx, scale_queries_kernel, shape_for(ctx, args.queries), args);
}

void rescale(const DeviceContext& ctx, const RescaleArgs& args) {
  // This kernel precedes a step's first product. With `between_products` it would end while that
  // product's blocks are being placed, which would spread them unevenly. With a plain shape, the
  // product waits for an idle GPU.
  launch(ctx, rescale_kernel, {dim3(blocks_for(ctx, args.x)), dim3(kThreads)}, args);
}

void patch(const DeviceContext& ctx, const PatchArgs& args) {
  apply_each(ctx, args, args.patches.shape[0]);
}

void record_tokens(const DeviceContext& ctx, const RecordTokensArgs& args) {
  apply_each(ctx, args, args.tokens.shape[0]);
}

}  // namespace qmill::cuda
