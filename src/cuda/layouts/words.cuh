#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/bits.cuh"
#include "cuda/tile/half2.cuh"
#include "formats/parts.h"
#include "formats/tiled/shape.h"

namespace qmill::cuda {

/// A warp's tensor-core A operands for one step: 16 rows by 64 columns of fp16.
using StepFragments = uint32_t[tiled::kStepFragments][4];

/// Unpacks one tile of weights. Each lane of a warp constructs one from the tile's header and the
/// encoding's `SharedTable`, which is empty for most encodings. `unpack(data, step, fragments)`
/// takes the bytes of one step and its number, which must be a constant once loops are unrolled.
template <class Encoding>
class TileReader;

/// The register of `fragments` that holds a column pair of the even (0) or odd (1) row.
__device__ inline uint32_t& fragment_register(StepFragments& fragments, int column_pair, int odd) {
  return fragments[column_pair / 2][2 * (column_pair % 2) + odd];
}

/// A step as int8 tensor-core operands: a weight is its signed level times its group's scale, plus
/// any offset. `unpack_levels` gives this in place of `unpack`'s fragments.
template <class E>
struct StepLevels {
  static constexpr int kGroupCols = E::kGroupValues == 16 ? 16 : 32;
  static constexpr int kGroups = tiled::kStepCols / kGroupCols;
  static constexpr bool kHasOffsets =
      ScaledBy<E, Scaling::kBlockOffset, Scaling::kBlockZero, Scaling::kLongBlock,
               Scaling::kScaleMin16, Scaling::kScaleMin32>;

  /// Packs `fragments` into `bytes`. Each 16-bit half must hold a level plus `zero` in its low
  /// byte, or for the odd row `odd_shift` bits higher.
  __device__ void pack(const StepFragments& fragments, int zero, int odd_shift = 0) {
#pragma unroll
    for (int i = 0; i < 2 * tiled::kStepFragments; ++i) {
      const int shift = i % 2 * odd_shift;
      const uint32_t codes = __byte_perm(fragments[i / 2][i % 2] >> shift,
                                         fragments[i / 2][2 + i % 2] >> shift, 0x6420);
      bytes[i] = (codes + (128 - zero) * 0x01010101U) ^ 0x80808080;
    }
  }

  uint32_t
      bytes[2 * tiled::kStepFragments];  ///< For each 16 columns, the even row's and the odd's.
  float scales[kGroups][2];
  float offsets[kGroups][2];
};

/// N words from shared memory, read with the widest loads there are.
template <int N>
struct alignas(N >= 4 ? 16 : 4 * N) Words {
  uint32_t word[N];

  __device__ uint32_t operator[](int i) const { return word[i]; }

  /// Entry `index` of an array of these.
  __device__ static Words load(const std::byte* array, int index) {
    return reinterpret_cast<const Words*>(array)[index];
  }

  /// A lane's words, where each run of four is interleaved with those of the other lanes.
  __device__ static Words load_interleaved(const std::byte* array, int lane) {
    if constexpr (N <= 4) {
      return load(array, lane);
    } else {
      Words words;
#pragma unroll
      for (int run = 0; run < N / 4; ++run) {
        const Words<4> four = Words<4>::load(array, run * tiled::kLanes + lane);
#pragma unroll
        for (int i = 0; i < 4; ++i) words.word[4 * run + i] = four[i];
      }
      return words;
    }
  }
};

/// Shifts `word` so that bit `from` lands at `to`.
__device__ inline uint32_t move_bits(uint32_t word, int from, int to) {
  return from >= to ? word >> (from - to) : word << (to - from);
}

/// One row pair's share of a `tiled::RowFields`.
template <class Fields>
class PairFields {
 public:
  PairFields() = default;
  __device__ PairFields(const std::byte* base, int pair) {
    if constexpr (Fields::kWords > 0)
      words_ = Words<Fields::kWords>::load(base + Fields::kOffsetBytes, pair);
  }

  /// A word that has the field at bit `to` of each half, among other bits.
  __device__ uint32_t at(int field, int to = 0) const {
    return move_bits(words_[Fields::word(field)], Fields::bit(field), to);
  }

 private:
  Words<Fields::kWords == 0 ? 1 : Fields::kWords> words_{};
};

/// Returns d * f, where f is the fraction whose ten fp16 bits are `(bits & mask) | set`. It is
/// computed as `(1 + f) * d - d`.
__device__ inline half2 times_fraction(half2 d, uint32_t bits, uint32_t mask, uint32_t set = 0) {
  const uint32_t sum =
      ptx::lop3_and_or(bits, in_both_halves(mask), half2_bits(1, 1) | in_both_halves(set));
  return __hfma2(as_half2(sum), d, __hneg2(d));
}

}  // namespace qmill::cuda
