// The depthwise causal convolution. Bound by memory. A thread takes a run of tokens in a few
// channels, and reads the inputs just before the run again, from L2.
//
// Only a sequence's first run reads the state, so the same thread also writes the new one.
#include "cuda/ptx/sync.cuh"
#include "cuda/recurrence/channels.cuh"
#include "cuda/recurrence/recurrence.h"
#include "cuda/small_launch.cuh"
#include "cuda/tile/activation.cuh"
#include "qmill/recurrence.h"

namespace qmill::cuda {
namespace {

using recurrence::CausalConv;
using recurrence::Chunk;
using recurrence::Sequence;

constexpr int kThreads = 128;
constexpr int kLongRun = 16;
static_assert(kLongRun >= CausalConvArgs::kMaxWidth - 1);

struct Params {
  CausalConv op;
  int strips;
  unsigned blocks;  ///< The number of blocks that have work.
  bool prefetch;
};

/// Serves any width up to `kTaps`. Tap j multiplies the input j tokens before the output. For a
/// decoding step `kRunTokens` is 1, which leaves much less code to fetch.
template <class C, int kTaps, int kRunTokens>
__global__ __launch_bounds__(kThreads) void convolve(const __grid_constant__ Params p) {
  constexpr int N = C::kCount;
  using One = Channels<typename C::Element, 1>;
  const CausalConv& op = p.op;
  const int channel = (blockIdx.x % p.strips * kThreads + threadIdx.x) * N;
  const bool idle = blockIdx.x >= p.blocks || channel >= op.channels;
  ptx::griddep_launch_dependents();
  if (p.prefetch && !idle)
    prefetch_channel<typename C::Element>(op, min(blockIdx.x / p.strips, op.batch.size - 1),
                                          channel);
  ptx::griddep_wait();
  if (idle) return;
  const Chunk chunk = op.batch.chunk(blockIdx.x / p.strips, kRunTokens);
  if (!chunk.exists(kRunTokens)) return;
  const Sequence& sequence = chunk.sequence;
  const int first = chunk.number * kRunTokens;

  const Column<C> x(op.x, sequence, first, channel);
  // The address of the state for `token`, which ranges from 1 - width to -1.
  const auto state = [&](int token) {
    return op.state + sequence.slot * op.slot_stride +
           (token + op.width - 1) * op.state_token_stride + channel;
  };

  C inputs[kRunTokens];
#pragma unroll
  for (int t = 0; t < kRunTokens; ++t) {
    if (first + t < sequence.length) inputs[t] = x.load(t);
  }
  const C bias = C::load_optional(op.bias, channel);
  float weights[kTaps][N] = {}, window[kTaps][N] = {};
#pragma unroll
  for (int j = 0; j < kTaps; ++j) {
    if (j >= op.width) break;
    const C earlier = j > 0 && first > 0 ? x.load(-j) : C{};
    const bool stored = j > 0 && first == 0 && sequence.resumes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      weights[j][i] = One::load(op.weight, (channel + i) * op.weight_stride + op.width - 1 - j)[0];
      window[j][i] = stored ? state(-j)[i] : earlier[i];
    }
  }

  // The new state holds the last kept tokens, after what remains of the old one.
  const int kept = op.batch.kept(sequence);
  const bool stores = first == 0;
  float next_state[kTaps][N];
#pragma unroll
  for (int j = 1; j < kTaps; ++j) {
    if (!stores || j >= op.width) break;
    const C given = kept >= j ? x.load(kept - j) : C{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      next_state[j][i] = kept < j && sequence.resumes ? state(kept - j)[i] : given[i];
    }
  }
#pragma unroll
  for (int j = 1; j < kTaps; ++j) {
    if (!stores || j >= op.width) break;
#pragma unroll
    for (int i = 0; i < N; ++i) state(-j)[i] = next_state[j][i];
  }

  const Column<C> out(op.out, sequence, first, channel);
#pragma unroll
  for (int t = 0; t < kRunTokens; ++t) {
    if (first + t >= sequence.length) break;
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      window[0][i] = inputs[t][i];
      values[i] = bias[i];
#pragma unroll
      for (int j = kTaps - 1; j >= 0; --j) {
        if (j < op.width) values[i] = fmaf(weights[j][i], window[j][i], values[i]);
        if (j > 0) window[j][i] = window[j - 1][i];
      }
      if (op.silu) values[i] = Gate(Activation::kSilu)(values[i], 1);
    }
    out.store(t, values);
  }
}

}  // namespace

void causal_conv(const DeviceContext& ctx, const CausalConv& op) {
  const bool aligned = Alignment(op.dtype).holds_for(op.channels, op.x, op.out, op.bias);
  visit_channels(op.dtype, aligned, [&]<class C>(C) {
    const int strips = ceil_div(op.channels, kThreads * C::kCount);
    const unsigned grid = grid_of("causal_conv", op.batch.chunk_places(kLongRun), strips);
    const bool few = fits_between_products(ctx, grid);
    LaunchShape shape = between_products(ctx, grid, kThreads);
    shape.prefer_l1 = !few;
    auto kernel =
        op.width <= 4 ? convolve<C, 4, kLongRun> : convolve<C, CausalConvArgs::kMaxWidth, kLongRun>;
    if (op.width <= 4 && !op.batch.packed && op.batch.rows == 1) kernel = convolve<C, 4, 1>;
    launch(ctx, kernel, shape, {op, strips, grid, few});
  });
}

}  // namespace qmill::cuda
