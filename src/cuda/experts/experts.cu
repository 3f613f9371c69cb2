// The separate kernels around the experts' products. Routing is bound by latency, and the
// activation and the weighted sum by memory.
#include "cuda/experts/experts.h"

#include "base/rows.h"
#include "cuda/experts/route.cuh"
#include "cuda/experts/sum.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/tile/activation.cuh"
#include "cuda/tile/elements.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;

/// A warp takes a token.
template <int Held>
__global__ void __launch_bounds__(kThreads) route_tokens(const __grid_constant__ RouteArgs p) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (token >= p.logits.shape[0]) return;
  const int lane = threadIdx.x % 32;
  int32_t* const ids = row_of<int32_t>(p.ids, token);
  choose_experts<Held>(p, token, lane, static_cast<int>(p.ids.shape[1]), [&](int use, int id) {
    if (lane == 0) ids[use] = id;
  });
  __syncwarp();
  weigh_experts(p, token, lane, ids, row_of<float>(p.weights, token));
}

/// A thread takes one output, or `Width` of them as a vector.
template <int Width>
__global__ void __launch_bounds__(kThreads) gate_outputs(const __grid_constant__ ExpertGateArgs p) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Width;
  const int64_t slot = first / p.cols;
  const int64_t col = first % p.cols;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (slot >= p.slots()) return;

  const auto products = *reinterpret_cast<const Floats<2 * Width>*>(p.products + 2 * first);
  const int32_t id = p.id_of(slot);
  Floats<Width> results;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    const auto [gate, up] =
        p.operands(id, col + i, products.values[2 * i], products.values[2 * i + 1]);
    results.values[i] = Gate(p.activation)(gate, up);
  }
  *reinterpret_cast<Floats<Width>*>(p.out + first) = results;
}

/// A thread computes `Width` neighbouring outputs of the weighted sum.
template <int Width, bool Biased, class Stored = float>
__global__ void __launch_bounds__(kThreads) sum_tokens(const __grid_constant__ ExpertSumArgs p) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Width;
  const int64_t token = first / p.y.shape[1];
  const int64_t col = first % p.y.shape[1];
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (token < p.y.shape[0]) sum_outputs<Width, Biased, Stored>(p, token, col);
}

}  // namespace

void route(const DeviceContext& ctx, const RouteArgs& args) {
  const auto kernel = visit_held(args, [](auto held) { return route_tokens<held.value>; });
  launch(ctx, kernel, between_products(ctx, ceil_div(args.logits.shape[0], kWarps), kThreads),
         args);
}

void gate_experts(const DeviceContext& ctx, const ExpertGateArgs& args) {
  const int width = args.cols % 2 == 0 ? 2 : 1;
  launch(ctx, width == 2 ? gate_outputs<2> : gate_outputs<1>,
         between_products(ctx, ceil_div(args.slots() * args.cols, kThreads * width), kThreads),
         args);
}

void sum_experts(const DeviceContext& ctx, const ExpertSumArgs& args) {
  const auto start = [&](auto plain, auto biased, int width) {
    launch(ctx, args.bias.present() ? biased : plain,
           between_products(ctx, ceil_div(args.y.elements(), kThreads * width), kThreads), args);
  };
  if (args.outputs_type == DType::kBF16) {
    return start(sum_tokens<kOctet, false, nv_bfloat16>, sum_tokens<kOctet, true, nv_bfloat16>,
                 kOctet);
  }
  if (args.y.shape[1] % 4 == 0) return start(sum_tokens<4, false>, sum_tokens<4, true>, 4);
  start(sum_tokens<1, false>, sum_tokens<1, true>, 1);
}

}  // namespace qmill::cuda
