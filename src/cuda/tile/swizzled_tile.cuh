#pragma once

#include <cstddef>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace qmill::cuda {

/// The order in which a warp loads the four 8 x 8 quarters of a 16 x 16 block.
enum class Quarters { kDownFirst, kAcrossFirst };

/// A matrix of 16-bit values in shared memory, in the 128-byte swizzle that TMA writes and wgmma
/// reads: panels of 64 columns, in which the 16-byte chunks of row r are permuted by xor with
/// `r % 8`. Neither a row nor one chunk of eight rows then has a bank conflict.
template <int Rows, int Cols>
struct SwizzledTile {
  static_assert(Rows % 8 == 0 && Cols % 64 == 0);
  static constexpr int kPanels = Cols / 64;
  static constexpr int kRowChunks = Cols / 8;

  uint4 panels[kPanels][Rows][8];

  __device__ uint4& chunk(unsigned row, unsigned index) {
    return panels[index / 8][row][(index % 8) ^ (row % 8)];
  }

  template <class T>
  __device__ T& at(unsigned row, unsigned col) {
    return reinterpret_cast<T*>(&chunk(row, col / 8))[col % 8 * 2 / sizeof(T)];
  }

  /// Starts copying the `rows` x `cols` matrix at `source` into the top left corner, and zeros into
  /// the rest. `thread` is in [0, Threads); `cols` is a multiple of 8.
  template <int Threads>
  __device__ void copy_async(const std::byte* source, int64_t stride_bytes, int rows, int cols,
                             unsigned thread) {
    constexpr int kStep = Threads / kRowChunks;
    const unsigned first = thread / kRowChunks;
    const unsigned index = thread % kRowChunks;
    const int rows_left = static_cast<int>(index * 8) < cols ? rows - static_cast<int>(first) : 0;
    source += first * stride_bytes + index * 16;
#pragma unroll
    for (int row = 0; row < Rows; row += kStep, source += kStep * stride_bytes) {
      uint4* target = &panels[index / 8][first + row][(index % 8) ^ ((first + row % 8) % 8)];
      ptx::cp_async(target, source, row < rows_left);
    }
  }

  /// Loads the 16 x 16 block at (`row`, `col`), both multiples of 16, into a warp's fragments.
  template <Quarters Order, bool Transpose = false>
  __device__ void load(uint32_t (&fragments)[4], int row, int col) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned down = Order == Quarters::kDownFirst ? lane / 8 % 2 : lane / 16;
    const unsigned across = Order == Quarters::kDownFirst ? lane / 16 : lane / 8 % 2;
    const uint4* address =
        &panels[col / 64][row + 8 * down + lane % 8][(col % 64 / 8) ^ across ^ (lane % 8)];
    if constexpr (Transpose) {
      ptx::ldmatrix_x4_trans(fragments, address);
    } else {
      ptx::ldmatrix_x4(fragments, address);
    }
  }
};

}  // namespace qmill::cuda
