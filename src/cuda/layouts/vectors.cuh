// Unpacks the tiles of formats/tiled/vector_layout.h.
#pragma once

#include "cuda/layouts/scales.cuh"
#include "cuda/layouts/tables.cuh"
#include "cuda/layouts/words.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/half2.cuh"
#include "formats/tiled/layout.h"

namespace qmill::cuda {

/// An owner's share of a `tiled::IndexPlane`.
template <class Plane>
class IndexBits {
 public:
  __device__ IndexBits(const std::byte* header, int owner) {
    if constexpr (Plane::kOwnerBits >= 8) {
      words_ = decltype(words_)::load(header + Plane::kOffsetBytes, owner);
    } else if constexpr (Plane::kWidth > 0) {
      const int position = owner * Plane::kOwnerBits;
      words_ = {Words<1>::load(header + Plane::kOffsetBytes, position / 8)[0] >> position % 8};
    }
  }

  /// In each byte, the plane's part of index / 256 for that byte of the owner's word `word`.
  __device__ uint32_t operator[](int word) const {
    if constexpr (Plane::kWidth == 0) return 0;
    constexpr int kTo = Plane::kFirst - 8;
    const int position = word * Plane::kWidth;
    return move_bits(words_[position / 8], position % 8, kTo) & (Plane::kMask << kTo) * 0x01010101U;
  }

 private:
  Words<Plane::kOwnerBits >= 8 ? Plane::kOwnerBits / 8 : 1> words_{};
};

template <VectorEncoding E>
class TileReader<E> {
  using Layout = tiled::Layout<E>;
  using Owners = typename Layout::Owners;
  static constexpr float kLevelUnit = Layout::Codebook::kLevelUnit;

 public:
  static constexpr tiled::Shape kShape = Layout::kShape;

  __device__ TileReader(const std::byte* header, int lane, SharedTable codebook)
      : lane_(lane),
        codebook_(ptx::shared_address(codebook.entries) +
                  (owner() & (codebook.copies - 1)) * Layout::kEntryBytes),
        entry_pitch_(codebook.copies * Layout::kEntryBytes),
        d_(as_half2(PairFields<typename Layout::D>(header, lane / 4).at(0))),
        scales_(header, lane / 4),
        shifts_(header, lane / 4),
        middle_(header, owner()),
        top_(header, owner()) {}

  __device__ void unpack(const std::byte* data, int step, StepFragments& fragments) const {
    read(data, step, fragments, [](int /*group*/, half2 scale) { return Affine{scale, {}}; });
  }

  __device__ void unpack_levels(const std::byte* data, int step, StepLevels<E>& levels) const {
    StepFragments codes;
    read(data, step, codes, [&](int group, half2 scale) {
      levels.scales[group][0] = __low2float(scale) * kLevelUnit;
      levels.scales[group][1] = __high2float(scale) * kLevelUnit;
      // The lowest bit of an fp16 subnormal is worth 2^-24, so the level ends up in the low byte.
      constexpr float kGain = 0x1p-24F / kLevelUnit;
      return Affine{as_half2(half2_bits(kGain, kGain)), as_half2(in_both_halves(128))};
    });
    levels.pack(codes, 128);
  }

 private:
  /// Leaves in `fragments` each signed level, under the map that `affine_of(group, scale)` gives.
  template <class AffineOf>
  __device__ __forceinline__ void read(const std::byte* data, int step, StepFragments& fragments,
                                       AffineOf affine_of) const {
    look_up(data, step, fragments);
    const Flips flips = load_flips(data + Layout::kLowBytes);

    constexpr int kGroups = tiled::kStepCols / E::kGroupValues;
    constexpr int kPairsPerGroup = E::kGroupValues / 8;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // As the top bits of an fp16's fraction, with a 1 bit after it, a scale reads as
      // `(2 * scale + 1) / 32`.
      const uint32_t bits = Layout::kScalesInSigns ? move_bits(flips.scales, 4 * group, 6)
                                                   : scales_.at(step * kGroups + group, 6);
      const Affine affine = affine_of(group, times_fraction(d_, bits, 0x03C0, 0x0020));
#pragma unroll
      for (int i = 0; i < 2 * kPairsPerGroup; ++i) {
        const int column_pair = group * kPairsPerGroup + i / 2;
        const int odd = i % 2;
        uint32_t& pair = fragment_register(fragments, column_pair, odd);
        half2 offset = affine.offset;
        if constexpr (E::kFlips) {
          pair = flip(pair, move_bits(flips.signs, Layout::flip_bit(column_pair, odd), 15));
        } else {
          const half2 one = __hmul2(affine.scale, as_half2(half2_bits(kLevelUnit, kLevelUnit)));
          const int field = (step * tiled::kStepCols + 8 * column_pair) / E::kSignValues;
          offset = __hadd2(offset, as_half2(flip(as_word(one), shifts_.at(field, 15))));
        }
        pair =
            as_word(__hfma2(as_half2(pair), broadcast(affine.scale, odd), broadcast(offset, odd)));
      }
    }
  }

  struct Flips {
    uint32_t signs;
    /// The scales, if the sign bits encode them. Each row has two, in the low byte of its half.
    uint32_t scales;
  };

  __device__ int owner() const { return lane_ / (tiled::kLanes / Owners::kOwners); }

  /// Negates each half of `pair` whose top bit is set in `signs`.
  __device__ static uint32_t flip(uint32_t pair, uint32_t signs) {
    return pair ^ (signs & in_both_halves(0x8000));
  }

  __device__ Flips load_flips(const std::byte* words) const {
    if constexpr (!E::kFlips) return {};
    const uint32_t own = Words<1>::load(words, lane_)[0];
    if constexpr (!Layout::kScalesInSigns) return {own, 0};
    const Words<4> all = Words<4>::load(words, lane_ / 4);
    const uint32_t sum = all[0] ^ all[1] ^ all[2] ^ all[3];
    const uint32_t parities = sum ^ sum << 16;  // In the high half, where the last signs are.
    return {own ^ (parities & (lane_ % 4 == 3 ? 0xFFFF0000 : 0)), __byte_perm(parities, 0, 0x4342)};
  }

  /// The address of the codebook entry whose index has its low and high bits in byte `byte` of
  /// `low` and `high`. Bit operations bound this reader, so it uses dot products, which run in
  /// another pipeline.
  __device__ const std::byte* find_entry(uint32_t low, uint32_t high, int byte) const {
    if constexpr (Layout::kHighBits == 0)
      return ptx::shared_pointer(__dp4a(low, entry_pitch_ << 8 * byte, codebook_));
    const uint32_t two_indices = __byte_perm(low, high, byte < 2 ? 0x5140 : 0x7362);
    return ptx::shared_pointer(
        ptx::dp2a(entry_pitch_ | entry_pitch_ << 24, two_indices, byte % 2, codebook_));
  }

  __device__ void look_up(const std::byte* data, int step, StepFragments& fragments) const {
    const auto low = Words<Owners::kStepWords>::load(data, owner());
#pragma unroll
    for (int word = 0; word < Owners::kStepWords; ++word) {
      const int tile_word = step * Owners::kStepWords + word;
      const uint32_t high = middle_[tile_word] | top_[tile_word];
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        const std::byte* const entry = find_entry(low[word], high, byte);
        if constexpr (E::kVectorValues == 8) {
          ptx::ldmatrix_x4(fragments[byte], entry);
        } else {
          fragments[word][byte] =
              ptx::prmt(Words<1>::load(entry, 0)[0], 0, lane_ % 2 == 0 ? 0x4140 : 0x4342);
        }
      }
    }
  }

  int lane_;
  uint32_t codebook_;     // The address of this lane's copy of the first entry.
  uint32_t entry_pitch_;  // At most `kBankRowBytes`.
  half2 d_;
  PairFields<typename Layout::Scales> scales_;
  PairFields<typename Layout::Shifts> shifts_;
  IndexBits<typename Layout::Middle> middle_;
  IndexBits<typename Layout::Top> top_;
};

}  // namespace qmill::cuda
