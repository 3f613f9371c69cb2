// Fills the `ChunkRecord`s of params.h. Bound by memory: it reads q and k, and writes as much
// again.
//
// A block takes one chunk of one key head, and computes K K^T and Q K^T once. Each warp then takes
// a value head, and inverts I + A in its registers by substitution in blocks. Every partial result
// is a block of an inverse or a product of keys, so it lies within [-1, 1] and fp16 holds it well,
// even if all keys are the same. A power series in A would overflow on those.
#include <numbers>

#include "cuda/launch.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/recurrence/delta/inputs.cuh"
#include "cuda/recurrence/delta/warp_range.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda::delta {
namespace {

constexpr int kWarps = kBlockRows;
constexpr int kThreads = 32 * kWarps;
constexpr int kBlocksPerMultiprocessor = 4;
/// A token's decay counts as at least 2 to this power, so that the differences of its running total
/// keep their precision.
constexpr float kLeastLog2Decay = -128;

constexpr int blocks_per_key_head(const GatedDeltaRule& op) { return ceil_div(op.group(), kWarps); }

/// A warp holds a 16 x 16 block as four pairs of neighbours in each lane, as an mma's A.
__device__ int pair_row(int pair) { return threadIdx.x % 32 / 4 + 8 * (pair % 2); }
__device__ int pair_col(int pair) { return threadIdx.x % 4 * 2 + 8 * (pair / 2); }

struct Block {
  uint32_t pairs[4];
};

struct BlockSums {
  float halves[2][4] = {};

  __device__ float2 pair(int i) const {
    return {halves[i / 2][i % 2 * 2], halves[i / 2][i % 2 * 2 + 1]};
  }

  /// Adds x y^T.
  template <class T = half>
  __device__ BlockSums& add(const Block& x, const Block& y) {
    ptx::mma_m16n8k16<T>(halves[0], x.pairs, y.pairs[0], y.pairs[2]);
    ptx::mma_m16n8k16<T>(halves[1], x.pairs, y.pairs[1], y.pairs[3]);
    return *this;
  }

  __device__ Block rounded(float sign = 1) const {
    Block block;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      block.pairs[i] = narrow_pair<half>({sign * pair(i).x, sign * pair(i).y});
    return block;
  }
};

/// The gates of one value head's tokens. Past the last token, they leave the state as it is.
struct alignas(8) ChunkGates {
  float log2_decay[kChunkTokens];  ///< The cumulative decay from the chunk's start.
  float beta[kChunkTokens];
};

struct Shared {
  HeadTile q, k;
  float2 key_key[kTriangleBlocks][4][32], query_key[kTriangleBlocks][4][32];
  alignas(8) float key_scale[kChunkTokens], query_scale[kChunkTokens];
  ChunkGates gates[kWarps];
};
static_assert(sizeof(Shared) <= DeviceInfo::kTuringSharedBytes);

__device__ float2 pair_at(const float* values, int index) {
  return *reinterpret_cast<const float2*>(values + index);
}

/// Lists the long sequences for `scan_chunks`. One warp calls this.
__device__ void fill_queue(const Params& p) {
  const int lane = threadIdx.x % 32;
  int count = 0;
  for (int first = 0; first < p.op.batch.size; first += 32) {
    const int index = first + lane;
    const bool is_long = index < p.op.batch.size && p.chunked_tokens(p.op.batch[index]) > 0;
    const unsigned votes = __ballot_sync(kAllLanes, is_long);
    if (is_long) p.long_sequences[count + __popc(votes & ((1U << lane) - 1))] = index;
    count += __popc(votes);
  }
  if (lane == 0) *p.queue = {.items = count * p.op.value_heads, .taken = 0};
}

/// A lane takes two neighbouring tokens.
template <class T>
__device__ void load_gates(const GatedDeltaRule& op, const Sequence& sequence, int first,
                           int tokens, int head, ChunkGates& to) {
  const int lane = threadIdx.x % 32;
  float a[2], b[2], steps[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = first + min(2 * lane + i, tokens - 1);
    a[i] = row_of<T>(op.a, sequence, token)[head];
    b[i] = row_of<T>(op.b, sequence, token)[head];
  }
  const Gates gates(op, head);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool real = 2 * lane + i < tokens;
    const float step = gates.log_decay(a[i]) * std::numbers::log2e_v<float>;
    steps[i] = !real ? 0 : step < kLeastLog2Decay ? kLeastLog2Decay : step;
    to.beta[2 * lane + i] = real ? Gates::beta(b[i]) : 0;
  }
  float total = steps[0] + steps[1];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float before = __shfl_up_sync(kAllLanes, total, distance);
    if (lane >= distance) total += before;
  }
  to.log2_decay[2 * lane] = total - steps[1];
  to.log2_decay[2 * lane + 1] = total;
}

/// A warp computes 16 rows of K K^T and Q K^T up to the diagonal, and those tokens' norms.
template <class T>
__device__ void multiply_keys(Shared& shared, int warp, int key_dim) {
  BlockSums key_key[kBlockRows], query_key[kBlockRows], query_query;
#pragma unroll
  for (int col = 0; col < kHeadDim; col += 16) {
    Block q, k, earlier;
    shared.q.load<Quarters::kDownFirst>(q.pairs, 16 * warp, col);
    shared.k.load<Quarters::kDownFirst>(k.pairs, 16 * warp, col);
    query_query.add<T>(q, q);
#pragma unroll
    for (int back = 0; back < kBlockRows; ++back) {
      if (back > warp) break;
      if (back > 0) shared.k.load<Quarters::kDownFirst>(earlier.pairs, 16 * (warp - back), col);
      key_key[back].add<T>(k, back > 0 ? earlier : k);
      query_key[back].add<T>(q, back > 0 ? earlier : k);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int back = 0; back < kBlockRows; ++back) {
      if (back > warp) break;
      const int block = block_number(warp, warp - back);
      shared.key_key[block][i][threadIdx.x % 32] = key_key[back].pair(i);
      shared.query_key[block][i][threadIdx.x % 32] = query_key[back].pair(i);
    }
    if (pair_row(i) / 2 != pair_col(i) / 2) continue;
    const auto diagonal = [&](const BlockSums& sums) {
      return pair_row(i) % 2 ? sums.pair(i).y : sums.pair(i).x;
    };
    shared.key_scale[16 * warp + pair_row(i)] = inverse_norm(diagonal(key_key[0]));
    shared.query_scale[16 * warp + pair_row(i)] =
        inverse_norm(diagonal(query_query)) * rsqrtf(key_dim);
  }
}

/// Stores block (`row`, `col`) of P, and returns that of A.
template <class T>
__device__ Block weigh_block(const Shared& shared, const ChunkGates& gates, int row, int col,
                             ChunkRecord& record) {
  const int block = block_number(row, col), lane = threadIdx.x % 32;
  Block a;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int i = 16 * row + pair_row(pair), j = 16 * col + pair_col(pair);
    const float2 start = pair_at(gates.log2_decay, j), key_scale = pair_at(shared.key_scale, j);
    const float2 weight{ptx::ex2_approx(gates.log2_decay[i] - start.x) * key_scale.x,
                        ptx::ex2_approx(gates.log2_decay[i] - start.y) * key_scale.y};
    const auto weighed = [&](float2 products, float scale, int last_col) {
      return float2{row > col || j <= last_col ? products.x * scale * weight.x : 0,
                    row > col || j < last_col ? products.y * scale * weight.y : 0};
    };
    a.pairs[pair] = narrow_pair<half>(
        weighed(shared.key_key[block][pair][lane], gates.beta[i] * shared.key_scale[i], i - 1));
    record.scores[block][pair][lane] =
        narrow_pair<T>(weighed(shared.query_key[block][pair][lane], shared.query_scale[i], i));
  }
  return a;
}

/// The entries of `block` for which `keep(row, col)` holds, and zeros.
template <class Keep>
__device__ Block masked(Block block, const Keep& keep) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    block.pairs[i] &= (keep(pair_row(i), pair_col(i)) ? 0xFFFFU : 0) |
                      (keep(pair_row(i), pair_col(i) + 1) ? 0xFFFF0000U : 0);
  }
  return block;
}

struct Inverse {
  Block plain, transposed;
};

/// (I + a)^-1 for a strictly lower triangular block. If D inverts the diagonal blocks of one size,
/// and L holds the blocks of `a` that join them in pairs, D - D L D inverts those of twice the
/// size.
__device__ Inverse invert(const Block& a) {
  constexpr uint32_t kOnes = half2_bits(1, 1);
  const Block identity =
      masked({{kOnes, kOnes, kOnes, kOnes}}, [](int i, int j) { return i == j; });
  Inverse d{identity, identity};
#pragma unroll
  for (int size = 1; size < 16; size *= 2) {
    const Block joins = masked(a, [&](int i, int j) { return (i ^ j) / size == 1; });
    const Block right = BlockSums().add(d.transposed, joins).rounded();  // (L D)^T.
    const Block plain = BlockSums().add(d.plain, right).rounded();
    const Block transposed = BlockSums().add(right, d.plain).rounded();
    const auto subtract = [](uint32_t& from, uint32_t pair) {
      from = as_word(__hsub2(as_half2(from), as_half2(pair)));
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      subtract(d.plain.pairs[i], plain.pairs[i]);
      subtract(d.transposed.pairs[i], transposed.pairs[i]);
    }
  }
  return d;
}

/// With X = (I + A)^-1, block (i, j) is -X[i, i] times the sum over j <= m < i of A[i, m] X[m, j].
template <class T>
__device__ void write_matrices(const Shared& shared, const ChunkGates& gates, ChunkRecord& record) {
  const auto store = [&](int row, int col, int pair, float2 values) {
    const float2 beta = pair_at(gates.beta, 16 * col + pair_col(pair));
    record.inverse[block_number(row, col)][pair][threadIdx.x % 32] =
        narrow_pair<T>({values.x * beta.x, values.y * beta.y});
  };
  Block transposed[kTriangleBlocks];  // The transposed blocks of X.
#pragma unroll
  for (int i = 0; i < kBlockRows; ++i) {
    __syncwarp();  // Keeps later rows from being loaded early, which would spill registers.
    Block a[kBlockRows];
#pragma unroll
    for (int j = 0; j <= i; ++j) a[j] = weigh_block<T>(shared, gates, i, j, record);
    const Inverse diagonal = invert(a[i]);
    transposed[block_number(i, i)] = diagonal.transposed;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair)
      store(i, i, pair, widen_pair<half>(diagonal.plain.pairs[pair]));
#pragma unroll
    for (int j = 0; j < i; ++j) {
      BlockSums sum;
#pragma unroll
      for (int m = j; m < i; ++m) sum.add(transposed[block_number(m, j)], a[m]);
      const Block right = sum.rounded(-1);
      const BlockSums plain = BlockSums().add(diagonal.plain, right);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) store(i, j, pair, plain.pair(pair));
      if (i + 1 < kBlockRows)
        transposed[block_number(i, j)] = BlockSums().add(right, diagonal.plain).rounded();
    }
  }
}

template <class T>
__device__ void write_scales(const Shared& shared, const ChunkGates& gates, ChunkScales& scales) {
  const float whole = gates.log2_decay[kChunkTokens - 1];
  for (int t = threadIdx.x % 32; t < kChunkTokens; t += 32) {
    const float decay = ptx::ex2_approx(gates.log2_decay[t]);
    constexpr uint32_t kExponentBits = 0x7F800000;
    const float given = shared.key_scale[t];
    const float gain =
        kScalesOperands<T> ? __uint_as_float(__float_as_uint(given) & kExponentBits) : 1;
    const float key_scale = given / gain;
    scales.key_gain[t] = gain;
    scales.key_read[t] = decay * key_scale;
    scales.query_read[t] = decay * shared.query_scale[t];
    scales.key_write[t] = ptx::ex2_approx(whole - gates.log2_decay[t]) * key_scale;
    if (t == kChunkTokens - 1) scales.decay = decay;
  }
}

template <class T>
__global__ __launch_bounds__(kThreads, kBlocksPerMultiprocessor) void prepare(
    const __grid_constant__ Params p) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const GatedDeltaRule& op = p.op;
  const int parts = blocks_per_key_head(op), part = blockIdx.x % parts;
  const int key_head = blockIdx.x / parts % op.key_heads, place = blockIdx.x / parts / op.key_heads;
  const int warp = warp_index(), member = part * kWarps + warp;

  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (blockIdx.x == 0 && warp == kWarps - 1) fill_queue(p);
  const auto [sequence, number] = op.batch.chunk(place, kChunkTokens);
  const int chunked = p.chunked_tokens(sequence);
  if (number < 0 || number >= ceil_div(chunked, kChunkTokens)) return;
  const int first = number * kChunkTokens, tokens = chunked - first;

  copy_head<kThreads>(shared.q, op.q, sequence, first, tokens, key_head, op.key_dim);
  copy_head<kThreads>(shared.k, op.k, sequence, first, tokens, key_head, op.key_dim);
  ChunkGates& gates = shared.gates[warp];
  const bool has_head = member < op.group();
  const int head = op.value_head(key_head, member);
  if (has_head) load_gates<T>(op, sequence, first, tokens, head, gates);
  ptx::cp_async_wait_all();
  __syncthreads();
  multiply_keys<T>(shared, warp, op.key_dim);
  __syncthreads();

  if (!has_head) return;
  write_scales<T>(shared, gates, p.record(place, head).scales);
  write_matrices<T>(shared, gates, p.record(place, head));
}

}  // namespace

void prepare_chunks(const DeviceContext& ctx, const Params& p) {
  const auto blocks = static_cast<unsigned>(p.op.batch.chunk_places(kChunkTokens) * p.op.key_heads *
                                            blocks_per_key_head(p.op));
  launch(ctx, p.op.dtype == DType::kF16 ? prepare<half> : prepare<nv_bfloat16>,
         {.grid = blocks, .block = kThreads, .shared_bytes = sizeof(Shared)}, p);
}

}  // namespace qmill::cuda::delta
