// Flash attention over the paged cache with `mma.sync`, for any GPU. Bound by the tensor cores.
//
// A block takes one query tile and walks its pages from the newest. Each warp owns a quarter of the
// rows. The values of a page arrive while its keys are multiplied, and the next keys while its
// values are.

#include "cuda/attention/output_rows.cuh"
#include "cuda/launch.cuh"

namespace qmill::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

template <int Dim>
struct Shared {
  static constexpr int kRows = prefill_tile_rows(Dim);

  SwizzledTile<kRows, Dim> queries;  ///< At the end, the output.
  SwizzledTile<kPageTokens, Dim> keys, values;
  QueryTile tile;  ///< Here because the accumulators leave no registers for it.
};

/// Starts copying the keys or values of `page`, which start at `position`. Those that the tile does
/// not see are not read, and become zeros.
template <int Dim>
__device__ void copy_page(SwizzledTile<kPageTokens, Dim>& target, const uint16_t* pages,
                          const Params& p, const QueryTile& tile, int position, int page) {
  target.template copy_async<kThreads>(pages + p.cache.offset(page, tile.kv_head, 0),
                                       p.cache.has(page) ? tile.keys - position : 0, p.cache.width,
                                       threadIdx.x);
  ptx::cp_async_commit();
}

/// A warp's rows, in strips of 16 that share each fragment of keys and values.
template <class T, int Dim>
class WarpRows {
 public:
  __device__ void score(Shared<Dim>& shared) {
#pragma unroll
    for (Strip& strip : strips_) {
#pragma unroll
      for (float& score : strip.scores) score = 0;
    }
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      uint32_t a[kStrips][4];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        shared.queries.template load<Quarters::kDownFirst>(a[s], first_row(s), col);
      }
#pragma unroll
      for (int key = 0; key < kPageTokens; key += 16) {
        uint32_t b[4];
        shared.keys.template load<Quarters::kAcrossFirst>(b, key, col);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) multiply(strips_[s].scores, key, a[s], b);
      }
    }
  }

  __device__ void hide_future(const Params& p, const QueryTile& tile, int position) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row(s) + 8 * half + threadIdx.x % 32 / 4;
        mask(strips_[s].scores, half, 0, tile.keys_of(row, p.group) - position);
      }
    }
  }

  __device__ void weigh(float log2_scale) {
#pragma unroll
    for (Strip& strip : strips_) {
      scale_rows(strip.out, {strip.softmax[0].update(strip.scores, 0, log2_scale),
                             strip.softmax[1].update(strip.scores, 1, log2_scale)});
    }
  }

  __device__ void accumulate(Shared<Dim>& shared) {
#pragma unroll
    for (int key = 0; key < kPageTokens; key += 16) {
      uint32_t a[kStrips][4];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) to_operand<T>(a[s], strips_[s].scores, key);
#pragma unroll
      for (int col = 0; col < Dim; col += 16) {
        uint32_t b[4];
        shared.values.template load<Quarters::kDownFirst, true>(b, key, col);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) multiply(strips_[s].out, col, a[s], b);
      }
    }
  }

  __device__ void store(const Params& p, const QueryTile& tile, Shared<Dim>& shared) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      Strip& strip = strips_[s];
      OutputRows(p, tile, first_row(s))
          .store(p, strip.out, {strip.softmax[0].sum(), strip.softmax[1].sum()}, shared.queries,
                 first_row(s));
    }
  }

 private:
  static constexpr int kStrips = Shared<Dim>::kRows / 16 / kWarps;

  struct Strip {
    float scores[kPageTokens / 2];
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
__global__ void __launch_bounds__(kThreads, 2)
    prefill_mma_kernel(const __grid_constant__ Params p) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Dim>*>(memory);
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();

  if (threadIdx.x == 0) shared.tile = p.query_tile(blockIdx.x, Shared<Dim>::kRows);
  __syncthreads();
  const QueryTile& tile = shared.tile;
  if (tile.rows == 0) return;
  int position = (tile.keys - 1) / kPageTokens * kPageTokens;
  int page = p.batch.page(tile.sequence, position);
  shared.queries.template copy_async<kThreads>(
      p.queries + int64_t{p.query_row(tile)} * p.cache.width, tile.rows, p.cache.width,
      threadIdx.x);
  copy_page(shared.keys, p.cache.keys, p, tile, position, page);

  WarpRows<T, Dim> rows;
  for (; position >= 0; position -= kPageTokens) {
    ptx::cp_async_wait<0>();
    __syncthreads();  // The keys are here, and the previous values have been used.
    copy_page(shared.values, p.cache.values, p, tile, position, page);
    if (position > 0) page = p.batch.page(tile.sequence, position - kPageTokens);
    rows.score(shared);

    ptx::cp_async_wait<0>();
    __syncthreads();  // The values are here, and the keys have been used.
    if (position > 0) copy_page(shared.keys, p.cache.keys, p, tile, position - kPageTokens, page);
    if (position + kPageTokens > tile.common_keys) rows.hide_future(p, tile, position);
    rows.weigh(p.log2_scale);
    rows.accumulate(shared);
  }
  rows.store(p, tile, shared);
}

}  // namespace

void prefill_mma(const DeviceContext& ctx, const Params& params) {
  with_type_and_dim(params, [&]<class T, int Dim>() {
    launch(ctx, prefill_mma_kernel<T, Dim>,
           {.grid = dim3(params.plan.prefill_blocks),
            .block = dim3(kThreads),
            .shared_bytes = sizeof(Shared<Dim>)},
           params);
  });
}

}  // namespace qmill::cuda::attention
