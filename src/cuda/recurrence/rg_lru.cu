// The RG-LRU, parallel in time. Bound by memory: each input is read once.
//
// A block takes a chunk of 64 tokens in a strip of channels, and a thread 8 of those tokens. A
// thread does not know the state before its tokens, so it computes each output as an affine map of
// that state. The block composes its threads' maps, publishes the chunk's map, and applies those of
// the chunks before it (decoupled look-back).
//
// Every eighth chunk is an *anchor*: it publishes the state after it instead, as a constant map. So
// a block looks back at most eight chunks, and always the same ones, which makes the results
// deterministic. It takes its chunk and strip from a ticket, and waits only for lower tickets.
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/recurrence/recurrence.h"
#include "cuda/recurrence/rg_lru_token.cuh"
#include "cuda/tile/ticket.cuh"

namespace qmill::cuda {
namespace {

using recurrence::Chunk;
using recurrence::RgLru;
using recurrence::Sequence;

constexpr int kLanes = 16;  // Threads across a strip. Together they read a 128-byte line.
constexpr int kSegments = 8;
constexpr int kSegmentTokens = 8;
constexpr int kChunkTokens = kSegments * kSegmentTokens;
constexpr int kThreads = kLanes * kSegments;
constexpr int kAnchorSpacing = 8;
constexpr unsigned kMaxGridHeight = 65535;
// Measured on an H100 with 2560 channels of bf16. With `kStepBlocksPerMultiprocessor`, a decoding
// step of 256 sequences takes one wave.
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kStepBlocksPerMultiprocessor = ptx::resident_blocks(kThreads, 10);

/// A published `Affine`. It is stored and loaded atomically, so it needs no separate flag.
using Record = unsigned long long;
/// Arithmetic never gives a NaN with these bits.
constexpr Record kUnpublished = ~Record{0};

struct Params {
  RgLru op;
  int strips;
  Record* records;  ///< [chunk places, channels]. Null if no sequence can have two chunks.
  int64_t record_count;
  uint32_t* ticket_counter;  ///< With records.
};

__global__ void clear_records(const __grid_constant__ Params p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < p.record_count; i += threads) {
    p.records[i] = kUnpublished;
  }
}

/// One channel's records, as seen from one chunk.
class Chain {
 public:
  __device__ Chain(const Params& p, int place, int channel)
      : own_(p.records ? p.records + int64_t{place} * p.op.channels + channel : nullptr),
        stride_(p.op.channels) {}

  __device__ void publish(Affine map) const {
    if (own_) *own_ = __float_as_uint(map.a) | Record{__float_as_uint(map.b)} << 32;
  }

  /// The state after the `count` chunks before this one, the first of which is an anchor.
  __device__ float look_back(int count) const {
    Record records[kAnchorSpacing];
    for (bool complete = false; !complete;) {
      complete = true;
#pragma unroll
      for (int i = 0; i < kAnchorSpacing; ++i) {
        records[i] = i < count ? own_[-(i + 1) * stride_] : 0;
      }
#pragma unroll
      for (const Record record : records) complete &= record != kUnpublished;
    }
    float h = 0;
#pragma unroll
    for (int i = kAnchorSpacing - 1; i >= 0; --i) {
      h = Affine{__uint_as_float(records[i]), __uint_as_float(records[i] >> 32)}(h);
    }
    return h;
  }

 private:
  volatile Record* own_;
  int64_t stride_;
};

/// The state that `chunk` starts from in one channel, given that its tokens amount to `map`.
__device__ float enter_chunk(const RgLru& op, const Chain& chain, const Chunk& chunk, int channel,
                             Affine map) {
  const Sequence& sequence = chunk.sequence;
  float* const state = op.state + sequence.slot * op.slot_stride + channel;
  const bool anchor = chunk.number % kAnchorSpacing == 0;
  if (!anchor) chain.publish(map);
  float h = 0;
  if (chunk.number > 0) {
    h = chain.look_back((chunk.number - 1) % kAnchorSpacing + 1);
  } else if (sequence.resumes) {
    h = *state;  // The last chunk, which overwrites it, waits for this one.
  }
  if (anchor) chain.publish({0, map(h)});
  if ((chunk.number + 1) * kChunkTokens >= sequence.length) *state = map(h);
  return h;
}

template <class C>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerMultiprocessor) void scan(const __grid_constant__ Params p) {
  constexpr int N = C::kCount, kStripChannels = kLanes * N;
  __shared__ Chunk shared_chunk;  // Spares registers while the outputs fill them.
  __shared__ Parameters strip_parameters[kStripChannels];
  __shared__ alignas(16) Affine segment_maps[kSegments][kStripChannels];
  __shared__ alignas(16) float segment_states[kSegments][kStripChannels];
  __shared__ int shared_ticket;

  unsigned ticket = blockIdx.x;
  if (p.ticket_counter != nullptr) {
    const int drawn = threadIdx.x == 0 ? draw_ticket(p.ticket_counter, gridDim.x) : 0;
    ticket = share_ticket(drawn, shared_ticket);
  }

  const RgLru& op = p.op;
  const int place = ticket / p.strips;
  const int strip_start = ticket % p.strips * kStripChannels;
  // The first threads also look after one channel each, for the whole chunk.
  const int chain_channel = strip_start + threadIdx.x;
  const bool has_chain = threadIdx.x < kStripChannels && chain_channel < op.channels;

  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const Chunk chunk = op.batch.chunk(place, kChunkTokens);
  const Sequence& sequence = chunk.sequence;
  if (!chunk.exists(kChunkTokens)) {
    // If the sequences' ends are out of order, a later block might wait for this one.
    if (has_chain) Chain(p, place, chain_channel).publish({});
    return;
  }
  if (sequence.length == 0) {
    if (has_chain) enter_chunk(op, Chain(p, place, chain_channel), chunk, chain_channel, {});
    return;
  }

  const int segment = threadIdx.x / kLanes, column = threadIdx.x % kLanes * N;
  const int first = chunk.number * kChunkTokens + segment * kSegmentTokens;
  const int count = strip_start + column < op.channels ? sequence.length - first : 0;
  // Past the last channel or token, a thread reads that one again, and so needs no branch.
  const int channel = min(strip_start + column, op.channels - N);

  using Stored = StoredParameters<Channels<typename C::Element, 1>>;
  const Stored stored = has_chain ? Stored::load(op, chain_channel) : Stored{};
  Token<C> tokens[kSegmentTokens];
  const Inputs<C> inputs(op, sequence, min(first, sequence.length - 1), channel);
#pragma unroll
  for (int t = 0; t < kSegmentTokens; ++t) tokens[t] = inputs.load(min(t, max(count - 1, 0)));
  if (threadIdx.x == 0) shared_chunk = chunk;
  if (threadIdx.x < kStripChannels) strip_parameters[threadIdx.x] = Parameters(op, stored, 0);
  __syncthreads();

  Affine outputs[kSegmentTokens][N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Parameters parameters = strip_parameters[column + i];
    Affine map;
#pragma unroll
    for (int t = 0; t < kSegmentTokens; ++t) {
      const Affine step = parameters.step(tokens[t], i, t == 0 && first == 0 && !sequence.resumes);
      if (t < count) map = t == 0 ? step : map.then(step);
      const float branch = parameters.branch(tokens[t], i, op.gelu);
      outputs[t][i] = {map.a * branch, map.b * branch};
    }
    segment_maps[segment][column + i] = map;
  }
  __syncthreads();

  if (has_chain) {
    Affine map;
    for (const auto& row : segment_maps) map = map.then(row[threadIdx.x]);
    float h = enter_chunk(op, Chain(p, place, chain_channel), shared_chunk, chain_channel, map);
#pragma unroll
    for (int s = 0; s < kSegments; ++s) {
      segment_states[s][threadIdx.x] = h;
      h = segment_maps[s][threadIdx.x](h);
    }
  }
  __syncthreads();

  const Column<C> out(op.out, shared_chunk.sequence, first, channel);
#pragma unroll
  for (int t = 0; t < kSegmentTokens; ++t) {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = outputs[t][i](segment_states[segment][column + i]);
    if (t < count) out.store(t, values);
  }
}

/// For at most one token a sequence. Block (x, y) takes `kThreads * N` channels of sequence x.
template <class C>
__global__ __launch_bounds__(kThreads, kStepBlocksPerMultiprocessor) void step(
    const __grid_constant__ RgLru op) {
  constexpr int N = C::kCount;
  struct alignas(N * sizeof(float)) State {
    float h[N];
  };
  const int channel = (blockIdx.y * kThreads + threadIdx.x) * N;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const Sequence sequence = op.batch[blockIdx.x];
  if (sequence.slot < 0 || channel >= op.channels) return;

  State& slot = *reinterpret_cast<State*>(op.state + sequence.slot * op.slot_stride + channel);
  State state{};
  if (sequence.resumes) state = slot;
  if (sequence.length > 0) {
    const Token<C> token = Inputs<C>(op, sequence, 0, channel).load(0);
    const auto stored = StoredParameters<C>::load(op, channel);
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Parameters parameters(op, stored, i);
      state.h[i] = parameters.step(token, i, !sequence.resumes)(state.h[i]);
      values[i] = state.h[i] * parameters.branch(token, i, op.gelu);
    }
    Column<C>(op.out, sequence, 0, channel).store(0, values);
  }
  slot = state;
}

}  // namespace

size_t rg_lru_workspace_bytes(const RgLru& op) {
  if (op.batch.rows <= kChunkTokens) return 0;
  return op.batch.chunk_places(kChunkTokens) * op.channels * sizeof(Record);
}

void rg_lru(const DeviceContext& ctx, const RgLru& op, void* workspace) {
  const bool aligned = Alignment(op.dtype).holds_for(op.channels, op.gate_block, op.x, op.gate_x,
                                                     op.gate_a, op.y, op.out, op.decay_param,
                                                     op.gate_x_bias, op.gate_a_bias, op.y_bias) &&
                       reinterpret_cast<uintptr_t>(op.state) % 16 == 0 && op.slot_stride % 4 == 0;
  visit_channels(op.dtype, aligned, [&]<class C>(C) {
    const unsigned step_strips = ceil_div(op.channels, kThreads * C::kCount);
    if (op.batch.rows <= 1 && step_strips <= kMaxGridHeight) {
      launch(ctx, step<C>,
             {.grid = dim3(op.batch.size, step_strips), .block = kThreads, .prefer_l1 = true}, op);
      return;
    }
    const auto records = static_cast<int64_t>(rg_lru_workspace_bytes(op) / sizeof(Record));
    const Params p{op, ceil_div(op.channels, kLanes * C::kCount),
                   records > 0 ? static_cast<Record*>(workspace) : nullptr, records,
                   records > 0 ? ctx.ticket_counter() : nullptr};
    const unsigned grid = grid_of("rg_lru", op.batch.chunk_places(kChunkTokens), p.strips);
    if (records > 0) {
      launch(ctx, clear_records,
             {.grid = ctx.info().multiprocessors * 2U, .block = 256, .prefer_l1 = true}, p);
    }
    launch(ctx, scan<C>, {.grid = grid, .block = kThreads, .prefer_l1 = true}, p);
  });
}

}  // namespace qmill::cuda
