// How the tile kernels' results reach the output.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/ptx/store.cuh"

namespace qmill::attn {

/// Where a lane's two rows of a tile go, and what normalizes them.
class OutputRows {
 public:
  OutputRows() = default;

  /// Prepares the warp's 16 rows from `first_row` on, whose softmax must be complete.
  __device__ OutputRows(const TileParams& p, const QueryTile& tile, int first_row,
                        const OnlineSoftmax (&softmax)[2])
      : channels_(p.out.dim - tile.first_channel) {
    const float sums[] = {softmax[0].sum(), softmax[1].sum()};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_row(half);
      const Query query = p.tiling.query(tile, row);
      const int outer = tile.sequence.queries.outer;
      const bool exists = row < p.tiling.rows(tile);
      const bool reports = exists && lane_column() == 0 && tile.first_channel == 0;
      factors_[half] = p.finish(outer, query.token, query.head, softmax[half].max, sums[half],
                                reports, FastDivide());
      rows_[half] = exists ? p.out.row(outer, query.token, query.head) +
                                 tile.first_channel * size_of(p.out.type)
                           : nullptr;
    }
  }

  template <class T, int N>
  __device__ void store(const HeadRows& out, float (&sums)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] *= factors_[half_of(i)];
    if (out.aligned && out.type == kTypeOf<T>) return store_sectors<T>(sums);
    if (out.type == DType::kF32)
      return store_elements<uint32_t>(sums, [](float x) { return __float_as_uint(x); });
    store_elements<uint16_t>(sums, [&](float x) { return pack(out.type, x, 0); });
  }

 private:
  /// Neighbouring lanes trade pairs, so that a row's four lanes write 32 bytes in one piece.
  template <class T, int N>
  __device__ void store_sectors(const float (&sums)[N]) const {
    const bool odd = threadIdx.x % 2 == 1;
    const int first = odd ? lane_column() + 6 : lane_column();
#pragma unroll
    for (int col = 0; col < 2 * N; col += 16) {
      uint32_t pairs[4];
      to_operand<T>(pairs, sums, col);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t left = pairs[half], right = pairs[2 + half];
        const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
        if (rows_[half] != nullptr && col < channels_ - first) {
          *reinterpret_cast<uint2*>(rows_[half] + sizeof(T) * first + sizeof(T) * col) =
              odd ? uint2{traded, right} : uint2{left, traded};
        }
      }
    }
  }

  template <class Word, int N, class Round>
  __device__ void store_elements(float (&sums)[N], Round round) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int count = rows_[half] != nullptr ? channels_ - lane_column() : 0;
      Word* target = reinterpret_cast<Word*>(rows_[half]) + lane_column();
      for_row(sums, half, [&](float sum, int column) {
        ptx::st_if(column < count, target + column, static_cast<Word>(round(sum)));
      });
    }
  }

  std::byte* rows_[2];  ///< Null for a row beyond the tile.
  float factors_[2];
  int channels_;
};

}  // namespace qmill::attn
