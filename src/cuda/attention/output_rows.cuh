// How the prefill kernels' results reach the output.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace qmill::cuda::attention {

/// Where a warp's 16 rows of a tile go in the output. Lane l knows of row l % 16.
class OutputRows {
 public:
  __device__ OutputRows(const Params& p, const QueryTile& tile, int first)
      : rows_(tile.rows - first) {
    const unsigned row = tile.first_row + first + threadIdx.x % 16;
    const int head = tile.kv_head * p.group + row % p.group;
    offset_ = row / p.group * p.out.stride + head * p.head_dim;
  }

  /// Writes `out` divided by the rows' `sums`. Rows `first` to `first + 15` of `staging` are the
  /// warp's own; going through them turns a fragment's scattered pairs into whole lines.
  template <int Rows, int Dim>
  __device__ void store(const Params& p, float (&out)[Dim / 2], const float (&sums)[2],
                        SwizzledTile<Rows, Dim>& staging, int first) const {
    scale_rows(out, {__fdividef(1, sums[0]), __fdividef(1, sums[1])});
    if (p.out.type == DType::kF32) return store_floats(p, out);
    if (p.out.type == DType::kF16) {
      stage<half>(out, staging, first);
    } else {
      stage<nv_bfloat16>(out, staging, first);
    }
    __syncwarp();
    copy_out(p, staging, first);
    __syncwarp();
  }

 private:
  __device__ int64_t offset_of(int row) const { return __shfl_sync(kAllLanes, offset_, row); }

  template <int N>
  __device__ void store_floats(const Params& p, const float (&out)[N]) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + lane / 4;
      float* target = static_cast<float*>(p.out.data) + offset_of(row) + 2 * (lane % 4);
      const int cols = row < rows_ ? p.head_dim - 2 * (lane % 4) : 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (half_of(i) == half && column_of(i) < cols) target[column_of(i)] = out[i];
      }
    }
  }

  template <class T, int Rows, int Dim>
  __device__ static void stage(const float (&out)[Dim / 2], SwizzledTile<Rows, Dim>& staging,
                               int first) {
#pragma unroll
    for (int col = 0; col < Dim; col += 16) {
      uint32_t block[4];
      to_operand<T>(block, out, col);
      staging.store(block, first, col);
    }
  }

  template <int Rows, int Dim>
  __device__ void copy_out(const Params& p, SwizzledTile<Rows, Dim>& staging, int first) const {
    constexpr int kChunks = Dim / 8;
    auto* base = static_cast<uint16_t*>(p.out.data);
    const unsigned lane = threadIdx.x % 32;
    if (reinterpret_cast<uintptr_t>(base) % 16 == 0 && (p.out.stride | p.head_dim) % 8 == 0) {
      const int col = lane % kChunks * 8;
#pragma unroll 4
      for (int top = 0; top < 16; top += 32 / kChunks) {
        const int row = top + lane / kChunks;
        auto* target = reinterpret_cast<uint4*>(base + offset_of(row) + col);
        const uint4 chunk = staging.chunk(first + row, col / 8);
        if (row < rows_ && col < p.head_dim) *target = chunk;
      }
      return;
    }
#pragma unroll 1
    for (int row = 0; row < min(rows_, 16); ++row) {
      uint16_t* target = base + offset_of(row);
#pragma unroll 1
      for (int col = lane; col < p.head_dim; col += 32) {
        target[col] = staging.template at<uint16_t>(first + row, col);
      }
    }
  }

  int rows_;
  int64_t offset_;
};

}  // namespace qmill::cuda::attention
