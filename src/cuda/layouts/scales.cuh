// Turns the fields of formats/tiled/scales.h into a multiplier and an addend for each group.
#pragma once

#include "cuda/layouts/words.cuh"
#include "cuda/ptx/bits.cuh"
#include "cuda/tile/half2.cuh"
#include "formats/tiled/layout.h"

namespace qmill::cuda {

/// A weight is its isolated code times `scale`, plus `offset`. The halves are the pair's two rows.
struct Affine {
  half2 scale;
  half2 offset;
};

/// Made from a tile's header. `group(scales, step, group)` takes one step's scales, that step's
/// number and a group within it.
template <int Bits, Scaling S>
class ScaleReader;

/// What the readers share.
template <int Bits, Scaling S>
class ScaleReaderBase {
 protected:
  using Fields = tiled::Scales<S>;
  using Codes = tiled::Codes<Bits>;

  __device__ explicit ScaleReaderBase(int pair) : pair_(pair) {}

  __device__ auto step_words(const std::byte* scales) const {
    return Words<Fields::kStepWords>::load(scales, pair_);
  }

  /// For codes whose middle stands for zero.
  __device__ static Affine centred(half2 scale) {
    constexpr float kMid = 1 << (Bits - 1);
    constexpr uint32_t kZero = half2_bits(-kMid * Codes::unit(0), -kMid * Codes::unit(1));
    return {scale, __hmul2(scale, as_half2(kZero))};
  }

  /// What a min, taken as a subnormal, is multiplied by to give the offset.
  __device__ static half2 min_factor(uint32_t m) {
    constexpr float kUnit = -Fields::kScaleUnit * 0x1p24F;
    constexpr uint32_t kFactor = half2_bits(kUnit * Codes::unit(0), kUnit * Codes::unit(1));
    return __hmul2(as_half2(m), as_half2(kFactor));
  }

  /// d times the fraction that `mask` leaves in fp16's ten fraction bits: (1 + f) d - d.
  __device__ static half2 times_fraction(half2 d, uint32_t bits, uint32_t mask) {
    const uint32_t sum = ptx::lop3_and_or(bits, in_both_halves(mask), half2_bits(1, 1));
    return __hfma2(as_half2(sum), d, __hneg2(d));
  }

 private:
  int pair_;
};

template <int Bits>
class ScaleReader<Bits, Scaling::kBlock> : ScaleReaderBase<Bits, Scaling::kBlock> {
 public:
  __device__ ScaleReader(const std::byte* /*header*/, int pair)
      : ScaleReader::ScaleReaderBase(pair) {}

  __device__ Affine group(const std::byte* scales, int /*step*/, int group) const {
    return this->centred(as_half2(this->step_words(scales)[group]));
  }
};

template <int Bits>
class ScaleReader<Bits, Scaling::kBlockOffset> : ScaleReaderBase<Bits, Scaling::kBlockOffset> {
 public:
  __device__ ScaleReader(const std::byte* /*header*/, int pair)
      : ScaleReader::ScaleReaderBase(pair) {}

  __device__ Affine group(const std::byte* scales, int /*step*/, int group) const {
    using Codes = tiled::Codes<Bits>;
    constexpr uint32_t kUnit = half2_bits(Codes::unit(0), Codes::unit(1));
    const auto words = this->step_words(scales);
    return {as_half2(words[2 * group]), __hmul2(as_half2(words[2 * group + 1]), as_half2(kUnit))};
  }
};

template <int Bits>
class ScaleReader<Bits, Scaling::kScale16> : ScaleReaderBase<Bits, Scaling::kScale16> {
 public:
  __device__ ScaleReader(const std::byte* header, int pair)
      : ScaleReader::ScaleReaderBase(pair), d_(as_half2(Words<1>::load(header, pair)[0])) {}

  __device__ Affine group(const std::byte* scales, int /*step*/, int group) const {
    // Under the high byte of 8.0, the byte scale + 128 reads as 9 + scale / 128.
    const uint32_t biased = __byte_perm(this->step_words(scales)[group / 2], half2_bits(8, 8),
                                        group % 2 == 0 ? 0x5250 : 0x5351);
    return this->centred(__hmul2(d_, __hsub2(as_half2(biased), as_half2(half2_bits(9, 9)))));
  }

 private:
  half2 d_;
};

template <int Bits>
class ScaleReader<Bits, Scaling::kScaleMin16> : ScaleReaderBase<Bits, Scaling::kScaleMin16> {
 public:
  __device__ ScaleReader(const std::byte* header, int pair) : ScaleReader::ScaleReaderBase(pair) {
    const Words<2> words = Words<2>::load(header, pair);
    d_ = as_half2(words[0]);
    min_factor_ = this->min_factor(words[1]);
  }

  __device__ Affine group(const std::byte* scales, int /*step*/, int group) const {
    const uint32_t bytes = this->step_words(scales)[group / 2] >> 8 * (group % 2);
    return {this->times_fraction(d_, bytes << 2, 0x03C0),
            __hmul2(as_half2(bytes & in_both_halves(0x000F)), min_factor_)};
  }

 private:
  half2 d_;
  half2 min_factor_;
};

template <int Bits>
class ScaleReader<Bits, Scaling::kScaleMin32> : ScaleReaderBase<Bits, Scaling::kScaleMin32> {
 public:
  __device__ ScaleReader(const std::byte* header, int pair)
      : ScaleReader::ScaleReaderBase(pair),
        words_(Words<8>::load(header, pair)),
        min_factor_(this->min_factor(words_[1])) {}

  __device__ Affine group(const std::byte* /*scales*/, int step, int group) const {
    const uint32_t word = group_word(2 * step + group);
    return {this->times_fraction(as_half2(words_[0]), word, 0x03F0),
            __hmul2(as_half2(word >> 10 & in_both_halves(0x003F)), min_factor_)};
  }

 private:
  __device__ uint32_t group_word(int group) const {
    using Fields = tiled::Scales<Scaling::kScaleMin32>;
    if (group < Fields::kWholeGroups) return words_[Fields::kFirstGroupWord + group];
    const int first = Fields::first_spare_word(group);
    const uint32_t low =
        ptx::lop3_select(words_[first + 1] << 8, in_both_halves(0x0F00), words_[first] << 4);
    return ptx::lop3_select(words_[first + 2] << 12, in_both_halves(0xF000), low);
  }

  Words<8> words_;
  half2 min_factor_;
};

}  // namespace qmill::cuda
