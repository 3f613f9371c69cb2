// The gated delta rule token by token, in fp32. Bound by reading and writing the state, once each.
//
// A block keeps one head's state in registers: a warp has 16 rows, and a lane 4 columns. One pass
// over the old state gives both S^T k and S^T q, since the output is the latter plus (q . k) times
// the update. So a token needs one exchange between the warps.
//
// With few blocks, latency bounds it instead, and each thread first convolves its own channels.
#include "cuda/ptx/forget.cuh"
#include "cuda/recurrence/channels.cuh"
#include "cuda/recurrence/delta/convolution.cuh"
#include "cuda/recurrence/delta/inputs.cuh"
#include "cuda/small_launch.cuh"
#include "cuda/tile/activation.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda::delta {
namespace {

constexpr int kRows = 16;
constexpr int kCols = kHeadDim / 32;
constexpr int kWarps = kHeadDim / kRows;
constexpr int kThreads = 32 * kWarps;
static_assert(kThreads == 2 * kHeadDim);
constexpr int kBlocksPerMultiprocessor = 2;

struct StepParams : Params {
  bool aligned_state;  ///< Whether a lane's columns can move as one 16-byte access.
  bool prefetch;
  recurrence::CausalConv conv;
  uint32_t* counters;  ///< With a convolution, one for each key head of each sequence.
};

struct alignas(16) Columns {
  float at[kCols];
};

/// The partial sums that the warps exchange for one token. Each warp sums over its own rows, with q
/// and k not yet normalized.
struct Exchange {
  Columns state_key[kWarps][32];
  Columns state_query[kWarps][32];
  Columns products[kWarps];  ///< k . k, q . q and q . k.
  Columns v_then_z[2 * 32];
};

struct Shared {
  Exchange exchanges[2];  ///< Tokens alternate, so that one barrier serves each.
  Columns norm_weight[32];
};

/// In a block that convolves, this follows `Shared` in shared memory. Each entry belongs to one
/// thread.
template <class T>
struct Convolved {
  T key_or_query[kMostSteppedTokens][kThreads];
  T v[kMostSteppedTokens][kHeadDim];
  Window next_state[kThreads];  ///< The convolution's new state for the key or query channel.
};

__device__ int first_row() { return threadIdx.x / 32 * kRows; }
__device__ int first_col() { return threadIdx.x % 32 * kCols; }

/// The thread's channel of q or k, and of v, among the convolution's. Negative if it has none.
__device__ int key_or_query_channel(const GatedDeltaRule& op, int head) {
  const int row = first_row() + threadIdx.x % kRows;
  const int first_head = threadIdx.x % 32 < kRows ? op.key_heads : 0;
  return row < op.key_dim ? (first_head + op.key_head(head)) * op.key_dim + row : -1;
}
__device__ int value_channel(const GatedDeltaRule& op, int head) {
  const int col = threadIdx.x;
  return col < op.value_dim ? 2 * op.key_heads * op.key_dim + head * op.value_dim + col : -1;
}

template <class Part>
__device__ Columns sum_over_warps(const Part& part) {
  Columns sum = part(0);
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) {
    const Columns next = part(warp);
#pragma unroll
    for (int j = 0; j < kCols; ++j) sum.at[j] += next.at[j];
  }
  return sum;
}

/// A thread's inputs of one token. They keep their type, so that nothing waits for the loads.
template <class T>
struct Token {
  T key_or_query{};  ///< Of the warp's rows: k in the first 16 lanes, and q in the others.
  T v_or_z{};        ///< One channel: v in the first half of the block, and z in the second.
  T a, b;

  __device__ Token(const GatedDeltaRule& op, const Sequence& sequence, int token, int head,
                   int key_head, const Convolved<T>* convolved) {
    const int row = first_row() + threadIdx.x % kRows, col = threadIdx.x % kHeadDim;
    const recurrence::Rows& keys = threadIdx.x % 32 < kRows ? op.k : op.q;
    const recurrence::Rows& values = threadIdx.x < kHeadDim ? op.v : op.z;
    if (convolved != nullptr) {
      key_or_query = convolved->key_or_query[token][threadIdx.x];
    } else if (row < op.key_dim) {
      key_or_query = row_of<T>(keys, sequence, token)[key_head * op.key_dim + row];
    }
    if (convolved != nullptr && threadIdx.x < kHeadDim) {
      v_or_z = convolved->v[token][col];
    } else if (col < op.value_dim && values.data != nullptr) {
      v_or_z = row_of<T>(values, sequence, token)[head * op.value_dim + col];
    }
    a = row_of<T>(op.a, sequence, token)[head];
    b = row_of<T>(op.b, sequence, token)[head];
  }
};

/// A thread's part of the state, with zeros past the head's size.
struct State {
  Columns rows[kRows] = {};

  /// Calls `move(registers, address)` for each piece.
  template <class Move>
  __device__ void transfer(const StepParams& p, int slot, int head, const Move& move) {
    const GatedDeltaRule& op = p.op;
    float* row = op.state_of(slot, head) + first_row() * op.state_row_stride + first_col();
    const int count = first_col() < op.value_dim ? op.key_dim - first_row() : 0;
    if (p.aligned_state) {
#pragma unroll
      for (int i = 0; i < kRows; ++i, row += op.state_row_stride) {
        if (i < count) move(reinterpret_cast<float4&>(rows[i]), reinterpret_cast<float4*>(row));
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i, row += op.state_row_stride) {
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        if (i < count && first_col() + j < op.value_dim) move(rows[i].at[j], row + j);
      }
    }
  }

  __device__ void publish_sums(float key_or_query, Exchange& sums) const {
    Columns with_key{}, with_query{};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float k = __shfl_sync(kAllLanes, key_or_query, i);
      const float q = __shfl_sync(kAllLanes, key_or_query, kRows + i);
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        with_key.at[j] += k * rows[i].at[j];
        with_query.at[j] += q * rows[i].at[j];
      }
    }
    const float square = warp_sum<kRows>(key_or_query * key_or_query);
    const float cross =
        warp_sum<kRows>(key_or_query * __shfl_xor_sync(kAllLanes, key_or_query, kRows));
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    sums.state_key[warp][lane] = with_key;
    sums.state_query[warp][lane] = with_query;
    if (lane % kRows == 0) sums.products[warp].at[lane / kRows] = square;
    if (lane == 0) sums.products[warp].at[2] = cross;
  }

  __device__ void update(float decay, float key_or_query, const Columns& change) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float k = __shfl_sync(kAllLanes, key_or_query, i);
#pragma unroll
      for (int j = 0; j < kCols; ++j) rows[i].at[j] = fmaf(decay, rows[i].at[j], k * change.at[j]);
    }
  }
};

/// Prefetches the block's parameters and state into L2 while the previous kernel still runs.
__device__ void prefetch_state(const GatedDeltaRule& op, int index, int head) {
  constexpr int kLineFloats = 32, kRowLines = kHeadDim / kLineFloats;
  prefetch_entry(op.a_log, head);
  prefetch_entry(op.dt_bias, head);
  if (op.z.data != nullptr && threadIdx.x < op.value_dim)
    prefetch_entry(op.norm_weight, threadIdx.x);
  const int slot = likely_slot(op.batch, index);
  const int col = threadIdx.x % kRowLines * kLineFloats;
  if (slot < 0 || col >= op.value_dim) return;
  for (int row = threadIdx.x / kRowLines; row < op.key_dim; row += kThreads / kRowLines) {
    ptx::prefetch_l2(op.state_of(slot, head) + row * op.state_row_stride + col);
  }
}

/// Applies the gated norm and writes a head's output. One warp calls this, and holds all of it.
template <class T>
__device__ void write_output(const GatedDeltaRule& op, Columns out, Columns z, Columns norm_weight,
                             T* to) {
  if (op.z.data != nullptr) {
    float squares = 0;
#pragma unroll
    for (const float value : out.at) squares += value * value;
    const float scale = rsqrtf(__fdividef(warp_sum(squares), op.value_dim) + op.norm_eps);
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      out.at[j] = Gate(Activation::kSilu)(z.at[j], out.at[j] * scale * norm_weight.at[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < kCols; ++j) {
    if (first_col() + j < op.value_dim) to[first_col() + j] = T(out.at[j]);
  }
}

/// Takes `state` through the tokens from `first` to `end`, and writes their outputs.
template <class T>
__device__ void advance(const GatedDeltaRule& op, const Sequence& sequence, int head, int first,
                        int end, State& state, Shared& shared, const Convolved<T>* convolved) {
  if (first == end) return;
  const int key_head = op.key_head(head), lane = threadIdx.x % 32;
  const auto own_entry = [](Columns* columns) -> float& {
    return columns[threadIdx.x / kCols].at[threadIdx.x % kCols];
  };
  Token<T> next(op, sequence, first, head, key_head, convolved);
  const Gates gates(op, head);
  const Entry norm_weight = norm_weight_of(op, threadIdx.x);

#pragma unroll 1
  for (int t = first; t < end; ++t) {
    Exchange& exchange = shared.exchanges[t % 2];
    const Token<T> token = next;
    // Only Hopper has the registers to keep the inputs' addresses beside a convolution's results.
    if (!ptx::kHopper && convolved != nullptr) ptx::forget(head);
    if (t + 1 < end) next = Token<T>(op, sequence, t + 1, head, key_head, convolved);
    const float decay = expf(gates.log_decay(token.a)), beta = Gates::beta(token.b);
    state.publish_sums(token.key_or_query, exchange);
    own_entry(exchange.v_then_z) = token.v_or_z;
    if (t == first && threadIdx.x < kHeadDim) own_entry(shared.norm_weight) = norm_weight.value();
    __syncthreads();

    const Columns products = sum_over_warps([&](int warp) { return exchange.products[warp]; });
    const float key_scale = inverse_norm(products.at[0]);
    Columns change = sum_over_warps([&](int warp) { return exchange.state_key[warp][lane]; });
    const Columns v = exchange.v_then_z[lane];
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      change.at[j] = key_scale * beta * (v.at[j] - decay * key_scale * change.at[j]);
    }
    state.update(decay, token.key_or_query, change);

    if (threadIdx.x >= 32) continue;
    const float query_scale = inverse_norm(products.at[1]) * rsqrtf(op.key_dim);
    Columns out = sum_over_warps([&](int warp) { return exchange.state_query[warp][lane]; });
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      out.at[j] = query_scale * (decay * out.at[j] + products.at[2] * change.at[j]);
    }
    write_output(op, out, exchange.v_then_z[32 + lane], shared.norm_weight[lane],
                 row_of<T>(op.out, sequence, t) + head * op.value_dim);
  }
}

/// Convolves the thread's channels. The state of v is its head's alone, and is stored at once.
template <class T>
__device__ void convolve(const StepParams& p, const Sequence& sequence, int head, int kept,
                         bool stores, Convolved<T>& results) {
  using Convolution = ChannelConvolution<T>;
  const GatedDeltaRule& op = p.op;
  Convolution key_or_query(p.conv, sequence, key_or_query_channel(op, head));
  Convolution value(p.conv, sequence, value_channel(op, head));
  const bool first_of_group = head == op.value_head(op.key_head(head), 0);
#pragma unroll 1
  for (int t = 0;; ++t) {
    if (t == kept && stores) {
      Convolution::store_state(p.conv, sequence, value_channel(op, head), value.window());
      memcpy(results.next_state[threadIdx.x], key_or_query.window(), sizeof(Window));
    }
    if (t == sequence.length) return;
    results.key_or_query[t][threadIdx.x] = key_or_query.advance(t, first_of_group);
    const T v = value.advance(t, true);
    if (threadIdx.x < kHeadDim) results.v[t][threadIdx.x] = v;
  }
}

template <class T, bool Convolves>
__global__ __launch_bounds__(
    kThreads, Convolves && !ptx::kSm90
                  ? 1
                  : kBlocksPerMultiprocessor) void step(const __grid_constant__ StepParams p) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  auto* const convolved = Convolves ? reinterpret_cast<Convolved<T>*>(&shared + 1) : nullptr;
  const GatedDeltaRule& op = p.op;
  const int index = blockIdx.x / op.value_heads;
  int head = blockIdx.x % op.value_heads;

  ptx::griddep_launch_dependents();
  if (index >= op.batch.size) return ptx::griddep_wait();
  if (p.prefetch) prefetch_state(op, index, head);
  if constexpr (Convolves) {
    for (const int channel : {key_or_query_channel(op, head), value_channel(op, head)}) {
      if (channel >= 0) prefetch_channel<T>(p.conv, index, channel);
    }
  }
  ptx::griddep_wait();
  const Sequence sequence = op.batch[index];
  const int first = p.chunked_tokens(sequence), kept = op.batch.kept(sequence);
  const bool resumes = sequence.resumes || first > 0;
  const bool stores = kept > first || !resumes;
  if (sequence.slot < 0 || (first == sequence.length && !stores)) return;

  State state;
  if (resumes)
    state.transfer(p, sequence.slot, head, [](auto& own, auto* from) { own = __ldcs(from); });
  // All blocks of a key head read the convolution's state of q and k, and the last reader
  // overwrites it. A block needs to know whether it is the last only at its end, so it does not
  // wait for the atomic here.
  unsigned readers_before = 0;
  const auto count_reader = [&] {
    if (stores && threadIdx.x == kThreads - 1)
      readers_before =
          atomicInc(p.counters + index * op.key_heads + op.key_head(head), op.group() - 1);
  };
  if constexpr (Convolves) {
    convolve(p, sequence, head, kept, stores, *convolved);
    __syncthreads();  // The block has read that state.
    // Other GPUs count later, because they have no register to keep the count so long.
    if (ptx::kHopper) count_reader();
  }
  advance<T>(op, sequence, head, first, kept, state, shared, convolved);
  ptx::forget(head);
  if (Convolves && !ptx::kHopper) count_reader();
  if (stores) state.transfer(p, sequence.slot, head, [](auto& own, auto* to) { __stcs(to, own); });
  if (Convolves && stores &&
      __syncthreads_or(threadIdx.x == kThreads - 1 && readers_before == op.group() - 1)) {
    ChannelConvolution<T>::store_state(p.conv, sequence, key_or_query_channel(op, head),
                                       convolved->next_state[threadIdx.x]);
  }
  if (kept == sequence.length) return;
  __syncthreads();  // The norm's weights have been read, and are written again.
  advance<T>(op, sequence, head, kept, sequence.length, state, shared, convolved);
}

template <class T>
void launch_step(const DeviceContext& ctx, const StepParams& p, bool convolves) {
  const int blocks = p.op.batch.size * p.op.value_heads;
  const int bytes = sizeof(Shared) + (convolves ? sizeof(Convolved<T>) : 0);
  LaunchShape shape = between_products(ctx, blocks, kThreads, bytes);
  shape.prefer_l1 = !fits_between_products(ctx, blocks);
  static_assert(sizeof(Shared) + sizeof(Convolved<T>) <= 49 << 10, "Half of the least on any GPU");
  launch(ctx, convolves ? step<T, true> : step<T, false>, shape, p);
}

}  // namespace

void step_tokens(const DeviceContext& ctx, const Params& p, const recurrence::CausalConv* conv) {
  const GatedDeltaRule& op = p.op;
  const int blocks = op.batch.size * op.value_heads;
  const bool aligned =
      reinterpret_cast<uintptr_t>(op.state) % sizeof(Columns) == 0 &&
      (op.slot_stride | op.head_stride | op.state_row_stride | op.value_dim) % kCols == 0;
  // Only blocks that fit on the GPU at once can start early.
  const bool prefetch = p.records == nullptr && ctx.info().dependent_launch &&
                        blocks <= kBlocksPerMultiprocessor * ctx.info().multiprocessors;
  const StepParams params{p, aligned, prefetch, conv ? *conv : recurrence::CausalConv{},
                          conv ? ctx.counters() : nullptr};
  const auto launcher = op.dtype == DType::kF32   ? launch_step<float>
                        : op.dtype == DType::kF16 ? launch_step<half>
                                                  : launch_step<nv_bfloat16>;
  launcher(ctx, params, conv != nullptr);
}

}  // namespace qmill::cuda::delta
