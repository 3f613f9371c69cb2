// Flash attention with `mma.sync`, for any GPU, any head size and any storage. Bound by the tensor
// cores.
//
// A block takes one query tile and walks its keys from the newest, up to 64 a step. Each warp owns
// a quarter of the rows. A step's values arrive while its keys are multiplied, and the next keys
// while its values are.

#include "cuda/attention/output_rows.cuh"
#include "cuda/attention/quantized_rows.cuh"
#include "cuda/launch.cuh"

namespace qmill::attn {
namespace {

using cuda::Quarters;
using cuda::SwizzledTile;

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

template <int Dim, bool Turing = ptx::kTuring>
struct Shared {
  static constexpr int kRows = mma_rows(Dim);
  static constexpr int kKeys = mma_step_keys(Dim, Turing);

  SwizzledTile<kRows, Dim> queries;
  SwizzledTile<kKeys, Dim> keys, values;
  // These are in shared memory because the accumulators leave no registers for them.
  QueryTile tile;
  KeyWalk<kKeys> walk;
};

/// Fills `tile` from rows of `channels` 16-bit values at `row(r)`, with zeros where that is null.
/// Aligned rows are copied asynchronously, and the caller must wait for them.
template <int Rows, int Dim, class Row>
__device__ void gather(SwizzledTile<Rows, Dim>& tile, bool aligned, int channels, Row row) {
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < Rows * Dim / 8; i += kThreads) {
    const int col = i % (Dim / 8) * 8;
    const auto* source = reinterpret_cast<const uint16_t*>(row(i / (Dim / 8)));
    const int count = source != nullptr ? channels - col : 0;
    uint4& target = tile.chunk(i / (Dim / 8), col / 8);
    if (aligned && count > 0) {
      ptx::cp_async(&target, source + col);
      continue;
    }
    const auto at = [&](int j) -> uint32_t { return j < count ? source[col + j] : 0; };
    target = {at(0) | at(1) << 16, at(2) | at(3) << 16, at(4) | at(5) << 16, at(6) | at(7) << 16};
  }
}

template <int Dim>
__device__ void fetch_queries(const TileParams& p, Shared<Dim>& shared, int first_channel) {
  const QueryTile& tile = shared.tile;
  gather(shared.queries, p.queries.aligned, p.queries.dim - first_channel, [&](int row) {
    const Query query = p.tiling.query(tile, row);
    return row < p.tiling.rows(tile) && query.keys > 0
               ? p.queries.row(tile.sequence.queries.outer, query.token, query.head) +
                     2 * first_channel
               : nullptr;
  });
}

/// Starts fetching the keys or values from `start` on, which lie in `outer`. Those past the
/// sequence's end are not read, and become zeros.
template <int Keys, int Dim>
__device__ void fetch(SwizzledTile<Keys, Dim>& target, const HeadRows& source, const TileParams& p,
                      const QueryTile& tile, int outer, int start, int first_channel) {
  const int rows = source.has(outer) ? tile.sequence.keys.tokens - start : 0;
  const std::byte* head = source.row(outer, p.batch.key_token(start), tile.kv_head);
  const std::byte* first = head + 2 * first_channel;
  const int channels = source.dim - first_channel;
  if (source.aligned) {
    target.template copy_async<kThreads>(first, source.token_stride, rows, channels, threadIdx.x);
  } else if (source.quantized()) {  // The operands are then bf16.
    using Run = QuantizedRun<kThreads, Keys, 2>;
    const int skipped = Dim == kMaxSliceChannels ? first_channel / kv::kBlockChannels : 0;
#pragma unroll 1
    for (int done = 0; done < Dim / kv::kBlockChannels; done += Run::kSpan) {
      Run(source, head, rows, skipped + done).store(target, source.encoding, done);
    }
  } else {
    gather(target, false, channels,
           [&](int row) { return row < rows ? first + row * source.token_stride : nullptr; });
  }
}

__device__ void await_tiles() {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  __syncthreads();
}

/// A warp's rows, in strips of 16 that share each fragment of keys and values.
template <class T, int Dim>
class WarpRows {
 public:
  __device__ void clear_scores() {
#pragma unroll
    for (Strip& strip : strips_) {
#pragma unroll
      for (float& score : strip.scores) score = 0;
    }
  }

  __device__ void add_scores(Shared<Dim>& shared) {
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      uint32_t a[kStrips][4];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        shared.queries.template load<Quarters::kDownFirst>(a[s], first_row(s), col);
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        shared.keys.template load<Quarters::kAcrossFirst>(b, key, col);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) multiply(strips_[s].scores, key, a[s], b);
      }
    }
  }

  __device__ void weigh(const TileParams& p, const Shared<Dim>& shared, int start) {
    const QueryTile& tile = shared.tile;
    const auto for_rows = [&](auto body) {
      int top = first_row(0) + lane_row(0);
      ptx::forget(top);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        body(p.tiling.query(tile, top + 8 * i), strips_[i / 2].scores, i % 2);
      }
    };
    if (!p.scoring.plain) {
      for_rows([&](const Query& query, auto& scores, int half) {
        adjust<(Dim >= kMinTableDim)>(p.scoring, query, start, scores, half);
      });
    }
    if (!shared.walk.sees_all(p.visibility, tile, start)) {
      for_rows([&](const Query& query, auto& scores, int half) {
        ptx::forget(start);  // Otherwise the terms that the rows share would spill.
        mask(scores, half, p.visibility.bits<uint64_t>(query, start));
      });
    }
    const float factor = exponent_factor(p.scoring);
#pragma unroll
    for (Strip& strip : strips_) {
      shrink_rows(strip.out, {strip.softmax[0].update(strip.scores, 0, factor),
                              strip.softmax[1].update(strip.scores, 1, factor)});
#pragma unroll
      for (int key = 0; key < kKeys; key += 16)
        to_operand<T>(strip.weights[key / 16], strip.scores, key);
    }
  }

  __device__ void accumulate(Shared<Dim>& shared) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int col = 0; col < Dim; col += 16) {
        uint32_t b[4];
        shared.values.template load<Quarters::kDownFirst, true>(b, key, col);
#pragma unroll
        for (Strip& strip : strips_) multiply(strip.out, col, strip.weights[key / 16], b);
      }
    }
  }

  __device__ void store(const TileParams& p, const QueryTile& tile) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      OutputRows(p, tile, first_row(s), strips_[s].softmax).store<T>(p.out, strips_[s].out);
    }
  }

 private:
  static constexpr int kKeys = Shared<Dim>::kKeys;
  static constexpr int kStrips = Shared<Dim>::kRows / 16 / kWarps;

  struct Strip {
    float scores[kKeys / 2];
    uint32_t weights[kKeys / 16][4];
    float out[Dim / 2] = {};
    OnlineSoftmax softmax[2];
  };

  __device__ static int first_row(int strip) { return 16 * (threadIdx.x / 32 * kStrips + strip); }

  /// Adds a 16 x 16 product to the columns of `sums` from `col` on.
  template <int N>
  __device__ static void multiply(float (&sums)[N], int col, const uint32_t (&a)[4],
                                  const uint32_t (&b)[4]) {
    ptx::mma_m16n8k16<T>(columns<8>(sums, col), a, b[0], b[1]);
    ptx::mma_m16n8k16<T>(columns<8>(sums, col + 8), a, b[2], b[3]);
  }

  Strip strips_[kStrips];
};

template <class T, int Dim>
__global__ void __launch_bounds__(kThreads, Dim == 64 && !ptx::kTuring ? 3 : 2)
    mma_kernel(const __grid_constant__ TileParams p) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();

  if (threadIdx.x == 0) {
    shared.tile = p.tiling.tile(p, blockIdx.x);
    shared.walk = {p.visibility, shared.tile};
  }
  __syncthreads();
  const QueryTile& tile = shared.tile;
  if (tile.tokens == 0) return;
  // A wider head goes through the tiles of queries and keys a slice at a time.
  const bool sliced = Dim == kMaxSliceChannels && p.keys.dim > Dim;

  int chunk = -1, start, outer;
  const auto advance = [&] {
    chunk = shared.walk.skip_hidden(p.visibility, tile, chunk + 1);
    start = shared.walk.start(chunk);
    if (start >= 0) outer = p.batch.key_outer(tile.sequence, start);
  };
  advance();
  fetch_queries(p, shared, 0);
  if (start >= 0) fetch(shared.keys, p.keys, p, tile, outer, start, 0);

  WarpRows<T, Dim> rows;
  while (start >= 0) {
    await_tiles();  // The keys are here, and the previous values have been used.
    fetch(shared.values, p.values, p, tile, outer, start, tile.first_channel);
    const int current = start;
    rows.clear_scores();
    for (int channel = Dim;; channel += Dim) {
      rows.add_scores(shared);
      const bool complete = !sliced || channel >= p.keys.dim;
      if (complete) advance();  // The products hide the page table's latency.
      await_tiles();            // The values are here, and the keys have been used.
      if (sliced) fetch_queries(p, shared, complete ? 0 : channel);
      if (start >= 0) fetch(shared.keys, p.keys, p, tile, outer, start, complete ? 0 : channel);
      if (complete) break;
      await_tiles();
    }
    rows.weigh(p, shared, current);
    rows.accumulate(shared);
  }
  rows.store(p, tile);
}

}  // namespace

void launch_mma(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params) {
  with_type_and_dim<kMaxSliceChannels>(plan, [&]<class T, int Dim>() {
    constexpr int kBytes = sizeof(Shared<Dim, false>), kTuringBytes = sizeof(Shared<Dim, true>);
    static_assert(kBytes <= DeviceInfo::kAmpereSharedBytes);
    static_assert(kTuringBytes <= DeviceInfo::kTuringSharedBytes);
    launch(ctx, mma_kernel<T, Dim>,
           {.grid = dim3(plan.tile_blocks),
            .block = dim3(kThreads),
            .shared_bytes = plan.turing ? kTuringBytes : kBytes},
           params);
  });
}

}  // namespace qmill::attn
