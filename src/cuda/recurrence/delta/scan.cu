// Carries the state through a sequence's chunks, by the equations of params.h. Bound by the time
// that one multiprocessor takes for a chunk.
//
// A block takes one value head. It works on the transposes of S, U and the output, of which a warp
// holds the rows of 16 value channels. Each product then has its left operand in the warp's own
// registers and its right one in shared memory, and the warps exchange nothing but the output, for
// its norm. On Hopper, the next chunk is copied and the last one's output written during a product.
#include <algorithm>
#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/ptx/transpose.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/recurrence/delta/inputs.cuh"
#include "cuda/recurrence/delta/warp_range.cuh"
#include "cuda/tile/activation.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda::delta {
namespace {

constexpr int kWarps = kHeadDim / 16;
constexpr int kThreads = 32 * kWarps;

using TriangleTile = SwizzledTile<kChunkTokens, kChunkTokens>;

/// The shared memory of one chunk. Hopper has two stages. Other GPUs have one, which must fit in
/// Turing's shared memory. On those, the triangular matrices keep the layout of their
/// `ChunkRecord`, and each warp's output overwrites its channels of v.
template <bool Hopper>
struct alignas(1024) StageOn {
  static constexpr int kCount = Hopper ? 2 : 1;

  HeadTile q, k;
  HeadTile v_and_out[Hopper ? 2 : 1];
  std::conditional_t<Hopper, TriangleTile, ChunkRecord::Triangle> inverse, scores;
  ChunkScales scales;
  float out_unit[kWarps];  ///< The scale of each warp's channels in `out`.
  int next_item;           ///< Only the first stage's is used.

  __device__ HeadTile& v() { return v_and_out[0]; }
  __device__ HeadTile& out() { return v_and_out[Hopper ? 1 : 0]; }  ///< Before the norm.
};
static_assert(sizeof(StageOn<false>) <= DeviceInfo::kTuringSharedBytes);

using Stage = StageOn<ptx::kHopper>;
constexpr int kStages = Stage::kCount;

/// A warp's 16 rows of a matrix, in fp32 as an mma's D and in 16 bits as its A. In either, pair i
/// of a lane is in the row and the columns that these functions give.
template <int Cols>
using Sums = float[Cols / 2];
template <int Cols>
using Operand = uint32_t[Cols / 16][4];

__device__ int pair_row(int i) { return threadIdx.x % 32 / 4 + 8 * (i % 2); }
__device__ int pair_col(int i) { return threadIdx.x % 4 * 2 + 8 * (i / 2); }

/// Rounds `pair(i)` into each pair of `to`.
template <class T, int Blocks, class Pair>
__device__ void fill(uint32_t (&to)[Blocks][4], const Pair& pair) {
#pragma unroll
  for (int i = 0; i < 4 * Blocks; ++i) to[i / 4][i % 4] = narrow_pair<T>(pair(i));
#pragma unroll
  for (auto& block : to) ptx::pin(block);
}

template <int N>
__device__ float2 pair_of(const float (&sums)[N], int i) {
  return {sums[2 * i], sums[2 * i + 1]};
}

/// Pair i of `sums`, times its two tokens' scales.
__device__ float2 scaled_pair(const Sums<kChunkTokens>& sums, const float* scales, int i) {
  const float2 scale = *reinterpret_cast<const float2*>(scales + pair_col(i));
  return {sums[2 * i] * scale.x, sums[2 * i + 1] * scale.y};
}

enum class Right { kTransposed, kPlain };

/// Adds the product of two 16 x 16 blocks to the eight sums from `d` on.
template <class T>
__device__ void multiply_block(float* d, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
  using Tile = float[4];
  ptx::mma_m16n8k16<T>(reinterpret_cast<Tile&>(d[0]), a, b[0], b[1]);
  ptx::mma_m16n8k16<T>(reinterpret_cast<Tile&>(d[4]), a, b[2], b[3]);
}

/// Starts d = a b^T or d = a b, plus d if `accumulate`. `await` ends it.
template <class T, Right Form, int N, int Blocks, int Rows, int Cols>
__device__ void multiply(float (&d)[N], const uint32_t (&a)[Blocks][4], SwizzledTile<Rows, Cols>& b,
                         bool accumulate) {
  constexpr bool kPlain = Form == Right::kPlain;
  constexpr int kRowBytes = sizeof(b.panels[0][0]), kPanelBytes = sizeof(b.panels[0]);
  if constexpr (ptx::kHopper) {
    const auto tile = ptx::MatrixDescriptor::swizzle128(&b, kPlain ? kPanelBytes : 16);
#pragma unroll
    for (int k = 0; k < Blocks; ++k) {
      const int offset = kPlain ? 16 * k * kRowBytes : k / 4 * kPanelBytes + k % 4 * 32;
      ptx::wgmma<T, 2 * N, kPlain>(d, a[k], tile.advanced(offset), accumulate || k > 0);
    }
  } else {
#pragma unroll
    for (float& sum : d) sum = accumulate ? sum : 0;
#pragma unroll
    for (int k = 0; k < Blocks; ++k) {
#pragma unroll
      for (int n = 0; n < N / 8; ++n) {
        uint32_t right[4];
        if constexpr (kPlain) {
          b.template load<Quarters::kDownFirst, true>(right, 16 * k, 16 * n);
        } else {
          b.template load<Quarters::kAcrossFirst>(right, 16 * n, 16 * k);
        }
        multiply_block<T>(&d[8 * n], a[k], right);
      }
    }
  }
}

/// The same for a triangle in the form of its record. The blocks above its diagonal are skipped.
template <class T, Right Form>
__device__ void multiply(Sums<kChunkTokens>& d, const Operand<kChunkTokens>& a,
                         const ChunkRecord::Triangle& b, bool accumulate) {
  static_assert(Form == Right::kTransposed);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (float& sum : d) sum = accumulate ? sum : 0;
#pragma unroll
  for (int k = 0; k < kBlockRows; ++k) {
#pragma unroll
    for (int n = k; n < kBlockRows; ++n) {
      const auto& block = b[block_number(n, k)];
      multiply_block<T>(&d[8 * n], a[k],
                        {block[0][lane], block[2][lane], block[1][lane], block[3][lane]});
    }
  }
}

/// Waits for the products that write `sums`, which are all but the last `Pending` committed groups.
template <int Pending = 0, int N>
__device__ void await(float (&sums)[N]) {
  ptx::wgmma_wait<Pending>();
  ptx::pin(sums);
}

/// One value head of one sequence.
struct Item {
  Sequence sequence;
  int tokens, first_place, head, key_head;

  __device__ Item(const Params& p, int number)
      : sequence(p.op.batch[p.long_sequences[number / p.op.value_heads]]),
        tokens(p.chunked_tokens(sequence)),
        first_place(p.op.batch.first_place(sequence.index, kChunkTokens)),
        head(number % p.op.value_heads),
        key_head(p.op.key_head(head)) {}
};

/// Calls `move(in_registers, in_memory)` for each entry of the state that this thread holds.
template <class Move>
__device__ void transfer_state(const GatedDeltaRule& op, const Item& item, Sums<kHeadDim>& state,
                               const Move& move) {
  const int channel = threadIdx.x / 32 * 16 + pair_row(0);
  float* row =
      op.state_of(item.sequence.slot, item.head) + pair_col(0) * op.state_row_stride + channel;
#pragma unroll
  for (int tile = 0; tile < kHeadDim / 8; ++tile, row += 8 * op.state_row_stride) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (8 * tile < op.key_dim && channel + i / 2 * 8 < op.value_dim) {
        move(state[4 * tile + i], row[i % 2 * op.state_row_stride + i / 2 * 8]);
      }
    }
  }
}

/// A warp starts to copy block (`row`, `col`) of a triangle.
template <class To>
__device__ void copy_block(To& to, const ChunkRecord::Triangle& from, int row, int col) {
  const int lane = threadIdx.x % 32, quarter = lane / 8;
  const auto piece = [&](auto& triangle) {
    return &triangle[block_number(row, col)][quarter][lane % 8 * 4];
  };
  if constexpr (std::is_same_v<To, TriangleTile>) {
    ptx::cp_async(&to.chunk(16 * row + quarter % 2 * 8 + lane % 8, 2 * col + quarter / 2),
                  piece(from));
  } else {
    ptx::cp_async(piece(to), piece(from));
  }
}

/// In a tile, the blocks above the diagonal are never copied, and stay zero.
template <class S>
__device__ void clear_triangles(S& stage) {
  if constexpr (std::is_same_v<decltype(stage.inverse), TriangleTile>) {
    for (unsigned i = threadIdx.x; i < kChunkTokens * TriangleTile::kRowChunks; i += kThreads) {
      const unsigned row = i / TriangleTile::kRowChunks, piece = i % TriangleTile::kRowChunks;
      stage.inverse.chunk(row, piece) = stage.scores.chunk(row, piece) = {};
    }
  }
}

/// Starts the copies of a chunk.
__device__ void copy_chunk(const Params& p, const Item& item, int chunk, Stage& stage) {
  const GatedDeltaRule& op = p.op;
  const int first = chunk * kChunkTokens, tokens = item.tokens - first;
  copy_head<kThreads>(stage.k, op.k, item.sequence, first, tokens, item.key_head, op.key_dim);
  copy_head<kThreads>(stage.q, op.q, item.sequence, first, tokens, item.key_head, op.key_dim);
  copy_head<kThreads>(stage.v(), op.v, item.sequence, first, tokens, item.head, op.value_dim);

  const ChunkRecord& record = p.record(item.first_place + chunk, item.head);
  const int warp = threadIdx.x / 32;
#pragma unroll
  for (int round = 0; round < kBlockRows * kBlockRows / kWarps; ++round) {
    const int row = (round * kWarps + warp) / kBlockRows, col = warp % kBlockRows;
    if (col > row) continue;
    copy_block(stage.inverse, record.inverse, row, col);
    copy_block(stage.scores, record.scores, row, col);
  }
  if (threadIdx.x < sizeof(ChunkScales) / sizeof(uint4)) {
    ptx::cp_async(reinterpret_cast<uint4*>(&stage.scales) + threadIdx.x,
                  reinterpret_cast<const uint4*>(&record.scales) + threadIdx.x);
  }
}

/// Multiplies each key by its `key_gain`, so that fp16 holds an update divided by the key's norm.
__device__ void scale_keys(Stage& stage) {
#pragma unroll
  for (int first = 0; first < kChunkTokens; first += kThreads / HeadTile::kRowChunks) {
    const int token = first + threadIdx.x / HeadTile::kRowChunks;
    const half2 gain = __float2half2_rn(stage.scales.key_gain[token]);
    const auto scaled = [&](uint32_t pair) { return as_word(__hmul2(as_half2(pair), gain)); };
    uint4& piece = stage.k.chunk(token, threadIdx.x % HeadTile::kRowChunks);
    const uint4 given = piece;
    piece = {scaled(given.x), scaled(given.y), scaled(given.z), scaled(given.w)};
  }
}

/// Applies the gated norm to a chunk's output, and writes it. A thread has 8 channels of 4 tokens.
template <class T>
class Epilogue {
 public:
  __device__ explicit Epilogue(const GatedDeltaRule& op) : op_(op) {
#pragma unroll
    for (int j = 0; j < 8; ++j) weight_[j] = norm_weight_of(op, channel() + j).value();
  }

  /// Starts to load the z that `write` will need.
  __device__ void load_gate(const Item& item, int chunk) {
    if (op_.z.data == nullptr) return;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (exists(item, chunk, round)) z_[round] = piece(op_.z, item, chunk, round);
    }
  }

  __device__ void write(const Item& item, int chunk, Stage& stage) const {
    const float unit = kScalesOperands<T> ? stage.out_unit[channel() / 16] : 1;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Piece out = reinterpret_cast<const Piece&>(stage.out().chunk(token(round), channel() / 8));
      float2 values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = widen_pair<T>(out.pairs[j]);
        values[j] = {pair.x * unit, pair.y * unit};
      }
      if (op_.z.data != nullptr) normalize(values, z_[round]);
#pragma unroll
      for (int j = 0; j < 4; ++j) out.pairs[j] = narrow_pair<T>(values[j]);
      if (exists(item, chunk, round)) piece(op_.out, item, chunk, round) = out;
    }
  }

 private:
  static constexpr int kLanes = HeadTile::kRowChunks;  // The lanes that share a token.
  static constexpr int kRounds = kChunkTokens * kLanes / kThreads;

  struct alignas(16) Piece {
    uint32_t pairs[4];
  };

  __device__ static int channel() { return threadIdx.x % kLanes * 8; }
  __device__ static int token(int round) {
    return round * (kThreads / kLanes) + threadIdx.x / kLanes;
  }

  __device__ bool exists(const Item& item, int chunk, int round) const {
    return chunk * kChunkTokens + token(round) < item.tokens && channel() < op_.value_dim;
  }
  __device__ Piece& piece(const recurrence::Rows& rows, const Item& item, int chunk,
                          int round) const {
    T* const row = row_of<T>(rows, item.sequence, chunk * kChunkTokens + token(round));
    return *reinterpret_cast<Piece*>(row + item.head * op_.value_dim + channel());
  }

  __device__ void normalize(float2 (&values)[4], const Piece& z) const {
    float squares = 0;
#pragma unroll
    for (const float2 pair : values) squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
    const float scale =
        rsqrtf(warp_sum<kLanes>(squares) * ptx::rcp_approx(op_.value_dim) + op_.norm_eps);
    const Gate silu(Activation::kSilu);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 gate = widen_pair<T>(z.pairs[j]);
      values[j] = {silu(gate.x, values[j].x * scale * weight_[2 * j]),
                   silu(gate.y, values[j].y * scale * weight_[2 * j + 1])};
    }
  }

  const GatedDeltaRule& op_;
  float weight_[8];
  Piece z_[kRounds] = {};
};

/// Takes `state` through the chunk in `stage`, and leaves the output there. `meanwhile` runs during
/// the first products.
template <class T, class Meanwhile>
__device__ void advance(Sums<kHeadDim>& state, WarpRange<T>& range, Stage& stage,
                        const Meanwhile& meanwhile) {
  const ChunkScales& scales = stage.scales;
  const int first_channel = threadIdx.x / 32 * 16;

  Operand<kChunkTokens> values;
  const auto load_values = [&] {
#pragma unroll
    for (int block = 0; block < kBlockRows; ++block) {
      stage.v().load<Quarters::kAcrossFirst, true>(values[block], 16 * block, first_channel);
    }
  };
  if constexpr (kScalesOperands<T>) {
    load_values();
    range.fit(state, values);
    if (threadIdx.x % 32 == 0) stage.out_unit[threadIdx.x / 32] = range.unit();
  }

  Operand<kHeadDim> rounded_state;
  Sums<kChunkTokens> recalled, out;
  fill<T>(rounded_state, [&](int i) { return pair_of(state, i); });
  ptx::wgmma_fence();
  multiply<T, Right::kTransposed>(recalled, rounded_state, stage.k, false);
  multiply<T, Right::kTransposed>(out, rounded_state, stage.q, false);
  ptx::wgmma_commit();
  meanwhile();
  await(recalled);
  ptx::pin(out);

  Operand<kChunkTokens> residuals;
  load_values();  // Keeping them through `meanwhile` would take too many registers.
  fill<T>(residuals, [&](int i) {
    const float2 v = widen_pair<T>(values[i / 4][i % 4]),
                 known = scaled_pair(recalled, scales.key_read, i);
    return float2{v.x * range.gain() - known.x, v.y * range.gain() - known.y};
  });
  Sums<kChunkTokens> updates;
  ptx::wgmma_fence();
  multiply<T, Right::kTransposed>(updates, residuals, stage.inverse, false);
  ptx::wgmma_commit();
#pragma unroll
  for (float& entry : state) entry *= scales.decay;
#pragma unroll
  for (int i = 0; i < kChunkTokens / 4; ++i) {
    const float2 pair = scaled_pair(out, scales.query_read, i);
    out[2 * i] = pair.x;
    out[2 * i + 1] = pair.y;
  }
  ptx::pin(state);
  ptx::pin(out);
  await(updates);

  Operand<kChunkTokens> rounded_updates, writes;
  fill<T>(rounded_updates, [&](int i) { return pair_of(updates, i); });
  fill<T>(writes, [&](int i) { return scaled_pair(updates, scales.key_write, i); });
  ptx::wgmma_fence();
  multiply<T, Right::kTransposed>(out, rounded_updates, stage.scores, true);
  ptx::wgmma_commit();
  multiply<T, Right::kPlain>(state, writes, stage.k, true);
  ptx::wgmma_commit();
  await<1>(out);
#pragma unroll
  for (int i = 0; i < kChunkTokens / 4; ++i) {
    stage.out().at<uint32_t>(i / 2 * 8 + pair_row(0), first_channel + i % 2 * 8 + pair_col(0)) =
        ptx::movmatrix_trans(narrow_pair<T>(pair_of(out, i)));
  }
  await(state);
}

template <class T>
__device__ void scan_item(const Params& p, const Item& item, Stage* stages, Epilogue<T>& epilogue) {
  const int chunks = ceil_div(item.tokens, kChunkTokens);
  const auto stage_of = [&](unsigned chunk) -> Stage& { return stages[chunk % kStages]; };
  const auto copy = [&](int chunk) {
    if (chunk < chunks) copy_chunk(p, item, chunk, stage_of(chunk));
  };
  const auto write_last_output = [&](int chunk) {
    if (chunk > 0) epilogue.write(item, chunk - 1, stage_of(chunk - 1));
    epilogue.load_gate(item, chunk);
  };

  if constexpr (kStages > 1) copy(0);
  Sums<kHeadDim> state = {};
  WarpRange<T> range;
  if (item.sequence.resumes)
    transfer_state(p.op, item, state, [](float& own, float& stored) { own = stored; });
  for (int chunk = 0; chunk < chunks; ++chunk) {
    Stage& stage = stage_of(chunk);
    if constexpr (kStages == 1) {
      __syncthreads();  // Every warp has finished the last chunk.
      write_last_output(chunk);
      __syncthreads();  // That output has been read, so v may take its place.
      copy(chunk);
    }
    ptx::cp_async_wait_all();
    if constexpr (kScalesOperands<T>) {
      __syncthreads();  // The keys' gains have arrived.
      scale_keys(stage);
    }
    ptx::fence_proxy_async();
    __syncthreads();  // This chunk has arrived, and every warp has finished the last.
    advance(state, range, stage, [&] {
      if constexpr (kStages > 1) {
        copy(chunk + 1);
        write_last_output(chunk);
      }
    });
  }
  transfer_state(p.op, item, state,
                 [&](float& own, float& stored) { stored = own * range.unit(); });
  __syncthreads();
  epilogue.write(item, chunks - 1, stage_of(chunks - 1));
}

/// A block starts with the item of its own number, and takes further ones from the queue.
template <class T>
__global__ __launch_bounds__(kThreads, 1) void scan(const __grid_constant__ Params p) {
  extern __shared__ Stage stages[];
  for (int s = 0; s < kStages; ++s) clear_triangles(stages[s]);
  __syncthreads();
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();

  Epilogue<T> epilogue(p.op);
  const int items = p.queue->items;
  for (int item = blockIdx.x; item < items; item = uniform(stages[0].next_item)) {
    scan_item(p, Item(p, item), stages, epilogue);
    if (threadIdx.x == 0) stages[0].next_item = gridDim.x + atomicAdd(&p.queue->taken, 1);
    __syncthreads();
  }
}

}  // namespace

void scan_chunks(const DeviceContext& ctx, const Params& p) {
  const int blocks = std::min(p.op.batch.size * p.op.value_heads, ctx.info().multiprocessors);
  const int bytes = ctx.info().hopper ? StageOn<true>::kCount * sizeof(StageOn<true>)
                                      : StageOn<false>::kCount * sizeof(StageOn<false>);
  launch(ctx, p.op.dtype == DType::kF16 ? scan<half> : scan<nv_bfloat16>,
         {.grid = static_cast<unsigned>(blocks), .block = kThreads, .shared_bytes = bytes}, p);
}

}  // namespace qmill::cuda::delta
