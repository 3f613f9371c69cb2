// Unpacks tiles in shared memory into fp16 tensor-core operands. This is all that differs between
// formats: the kernels' main loops are written over `TileReader`.
#pragma once

#include <type_traits>

#include "cuda/layouts/scaled.cuh"
#include "cuda/layouts/scales.cuh"
#include "cuda/layouts/tables.cuh"
#include "cuda/layouts/vectors.cuh"
#include "cuda/layouts/words.cuh"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/tile/floats.cuh"
#include "cuda/tile/half2.cuh"
#include "formats/tiled/layout.h"

namespace qmill::cuda {

template <ScalarEncoding E>
class TileReader<E> {
  using Layout = tiled::Layout<E>;
  using Codes = typename Layout::Codes;

 public:
  static constexpr tiled::Shape kShape = Layout::kShape;

  __device__ TileReader(const std::byte* header, int lane, SharedTable table)
      : scales_(header, lane / 4), lane_(lane), table_(table) {}

  __device__ void unpack(const std::byte* data, int step, StepFragments& fragments) const {
    read_codes(data, fragments);

    constexpr int kGroups = ceil_div(tiled::kStepCols, E::kGroupValues);
    constexpr int kPairsPerGroup = tiled::kStepCols / kGroups / 8;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto [scale, offset] = affine(data, step, group);
#pragma unroll
      for (int i = 0; i < 2 * kPairsPerGroup; ++i) {
        const int odd = i % 2;
        uint32_t& pair = fragment_register(fragments, group * kPairsPerGroup + i / 2, odd);
        pair = as_word(__hfma2(as_half2(pair), broadcast(scale, odd), broadcast(offset, odd)));
      }
    }
  }

  __device__ void unpack_levels(const std::byte* data, int step, StepLevels<E>& levels) const {
    using Isolated = typename Layout::Isolated;
    constexpr int kMid = 1 << (Isolated::kBits - 1);
    StepFragments codes;
    read_codes(data, codes);
    levels.pack(codes, kMid, Isolated::kOddShift);
#pragma unroll
    for (int i = 0; i < 2 * levels.kGroups; ++i) {
      const int odd = i % 2;
      const Affine group = affine(data, step, i / 2 * levels.kGroupCols / E::kGroupValues);
      const float scale = __low2float(broadcast(group.scale, odd)) * Isolated::unit(odd);
      levels.scales[i / 2][odd] = scale;
      levels.offsets[i / 2][odd] = fmaf(kMid, scale, __low2float(broadcast(group.offset, odd)));
    }
  }

  /// The first half of `unpack`: the codes as fp16 subnormals, to which `affine` applies.
  __device__ void read_codes(const std::byte* data, StepFragments& fragments) const {
    if constexpr (MappedEncoding<E>) {
      takes_level_pairs<E>(table_) ? load_levels(data, fragments) : permute_levels(data, fragments);
    } else {
      isolate<typename Codes::Low>(data, fragments);
      if constexpr (Codes::High::kWidth > 0) isolate<typename Codes::High>(data, fragments);
    }
  }

  /// The scale and offset of a group of the step that lies at `data`.
  __device__ Affine affine(const std::byte* data, int step, int group) const {
    return scales_.group(data + Codes::kBytes, step, group);
  }

 private:
  /// The even (0) or odd (1) bytes of `word`, each alone in its half.
  __device__ static uint32_t isolate_bytes(uint32_t word, int odd) {
    return __byte_perm(word, 0, odd == 0 ? 0x4240 : 0x4341);
  }

  /// Moves plane P's bits of each code to their place in `fragments`.
  template <class P>
  __device__ void isolate(const std::byte* data, StepFragments& fragments) const {
    const auto words = Words<P::kWords>::load_interleaved(data + P::kOffsetBytes, lane_);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int column_pair = i / 2;
      const int odd = i % 2;
      const uint32_t word = words[P::word(column_pair)];
      const int to = P::kFirst + odd * Codes::kOddShift;
      const uint32_t moved = move_bits(word, P::bit(column_pair, odd), to);
      const uint32_t mask = in_both_halves(P::kMask << to);
      uint32_t& pair = fragment_register(fragments, column_pair, odd);
      if constexpr (P::kWidth == 8) {
        pair = isolate_bytes(word, odd);
      } else if constexpr (P::kFirst == 0) {
        pair = moved & mask;
      } else {
        pair = ptx::lop3_and_or(moved, mask, pair);
      }
    }
  }

  /// Leaves each code's level plus 128 in `fragments`. Four codes are the selectors of a byte
  /// permutation of eight levels' magnitudes, which gives zero for the other eight codes.
  __device__ void permute_levels(const std::byte* data, StepFragments& fragments) const {
    constexpr tiled::LevelHalf kFirst = tiled::level_half<E>(0);
    constexpr tiled::LevelHalf kLast = tiled::level_half<E>(8);
    const auto words = Words<4>::load(data, lane_);
#pragma unroll
    for (int column_pair = 0; column_pair < 8; ++column_pair) {
      const uint32_t codes = words[column_pair / 2];
      const int shift = 16 * (column_pair % 2);
      const uint32_t first = ptx::prmt(kFirst.low, kFirst.high, codes >> shift);
      const uint32_t last = ptx::prmt(kLast.low, kLast.high, (codes ^ 0x88888888) >> shift);
      const uint32_t bytes =
          0x80808080 + (kFirst.negative ? -first : first) + (kLast.negative ? -last : last);
      // Bit operations bound this loop, so it uses a multiply-add, which runs in another pipeline.
      const uint32_t odd = isolate_bytes(bytes, 1);
      fragment_register(fragments, column_pair, 0) = bytes - 256 * odd;
      fragment_register(fragments, column_pair, 1) = odd;
    }
  }

  /// Like `permute_levels`, but reads a table of level pairs. A row's two codes lie in neighbouring
  /// bytes, and their dot product with two pitches is the offset of their entry.
  __device__ void load_levels(const std::byte* data, StepFragments& fragments) const {
    constexpr uint32_t kPitches = tiled::kBankRowBytes | 16 * tiled::kBankRowBytes << 16;
    const uint32_t own_copy = ptx::shared_address(table_.entries) + 4 * lane_;
    const auto words = Words<4>::load(data, lane_);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int column_pair = i / 2;
      const int odd = i % 2;
      const uint32_t codes = words[column_pair / 2] & 0x0F0F0F0FU << 4 * odd;
      const uint32_t entry = ptx::dp2a(kPitches >> 4 * odd, codes, column_pair % 2, own_copy);
      fragment_register(fragments, column_pair, odd) =
          Words<1>::load(ptx::shared_pointer(entry), 0)[0];
    }
  }

  ScaleReader<E> scales_;
  int lane_;
  SharedTable table_;
};

template <class T>
class TileReader<Dense<T>> {
  using Layout = tiled::Layout<Dense<T>>;

 public:
  static constexpr tiled::Shape kShape = Layout::kShape;

  __device__ TileReader(const std::byte* /*header*/, int lane, SharedTable /*table*/)
      : lane_(lane) {}

  __device__ void unpack(const std::byte* data, int /*step*/, StepFragments& fragments) const {
    if constexpr (std::is_same_v<T, float>) {
      const auto words = Words<32>::load_interleaved(data, lane_);
      const float2 gains = widen_pair<nv_bfloat16>(pair_gains(data));
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float gain = i % 2 == 0 ? gains.x : gains.y;
        fragment_register(fragments, i / 2, i % 2) = narrow_pair<half>(
            {__uint_as_float(words[2 * i]) * gain, __uint_as_float(words[2 * i + 1]) * gain});
      }
    } else {
      read(data, fragments);
      if constexpr (Layout::kHasGain) {
        const nv_bfloat162 gains = as_bf16x2(pair_gains(data));
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          uint32_t& pair = fragment_register(fragments, i / 2, i % 2);
          pair =
              scaled_to_fp16(pair, i % 2 == 0 ? __low2bfloat162(gains) : __high2bfloat162(gains));
        }
      }
    }
  }

  /// Leaves 16-bit values in their own type, and without their row's gain.
  __device__ void read(const std::byte* data, StepFragments& fragments) const {
    static_assert(sizeof(T) == 2);
    const auto words = Words<16>::load_interleaved(data, lane_);
#pragma unroll
    for (int i = 0; i < 16; ++i) fragment_register(fragments, i / 2, i % 2) = words[i];
  }

 private:
  __device__ uint32_t pair_gains(const std::byte* data) const {
    return Words<1>::load(data + Layout::kValueBytes, lane_ / 4)[0];
  }

  int lane_;
};

}  // namespace qmill::cuda
