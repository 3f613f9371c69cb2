// Turns the fields of formats/tiled/scales.h into a multiplier and an addend for each group.
#pragma once

#include "cuda/layouts/words.cuh"
#include "cuda/ptx/bits.cuh"
#include "cuda/tile/half2.cuh"
#include "formats/tiled/layout.h"

namespace qmill::cuda {

/// A weight is its code, as masked out of its word, times `scale` plus `offset`. The two halves of
/// each member belong to the two rows of a pair.
struct Affine {
  half2 scale;
  half2 offset;
};

/// A lane constructs this from a tile's header. `group(scales, step, group)` returns the `Affine`
/// of a group, given the scales of one step, that step's number, and the group's index within it.
/// The step may differ from lane to lane.
template <class Encoding>
class ScaleReader;

/// What the readers share.
template <class E>
class ScaleReaderBase {
 protected:
  using Fields = tiled::Scales<E>;
  using Isolated = typename tiled::Layout<E>::Isolated;

  __device__ explicit ScaleReaderBase(int pair) : pair_(pair) {}

  __device__ auto step_words(const std::byte* scales) const {
    return Words<Fields::kStepWords>::load(scales, pair_);
  }

  /// Returns `word_of(step)`, and calls `word_of` with constants alone, so that it may index
  /// registers.
  template <class WordOf>
  __device__ static uint32_t for_step(int step, WordOf word_of) {
    uint32_t word = word_of(0);
#pragma unroll
    for (int other = 1; other < tiled::kTileSteps; ++other)
      word = step == other ? word_of(other) : word;
    return word;
  }

  /// The field of `fields`, which lie in a tile's header, for the group that holds a step.
  template <class F>
  __device__ static uint32_t header_field(const PairFields<F>& fields, int step) {
    return for_step(step, [&](int s) { return fields.at(s * tiled::kStepCols / E::kGroupValues); });
  }

  /// The `Affine` for codes whose middle value stands for zero.
  __device__ static Affine centred(half2 scale) {
    constexpr float kMid = 1 << (Isolated::kBits - 1);
    constexpr uint32_t kZero = half2_bits(-kMid * Isolated::unit(0), -kMid * Isolated::unit(1));
    return {scale, __hmul2(scale, as_half2(kZero))};
  }

  /// The factor that turns an integer n, read as an fp16 subnormal, into the value of -n codes, in
  /// the unit of the scales.
  static constexpr uint32_t kMinusCodes =
      half2_bits(-Fields::kScaleUnit * 0x1p24F * Isolated::unit(0),
                 -Fields::kScaleUnit * 0x1p24F * Isolated::unit(1));

  /// What a min, taken as a subnormal, is multiplied by to give the offset.
  __device__ static half2 min_factor(uint32_t m) {
    return __hmul2(as_half2(m), as_half2(kMinusCodes));
  }

  int pair_;
};

template <ScaledBy<Scaling::kBlock> E>
class ScaleReader<E> : ScaleReaderBase<E> {
 public:
  __device__ ScaleReader(const std::byte* /*header*/, int pair) : ScaleReaderBase<E>(pair) {}

  __device__ Affine group(const std::byte* scales, int /*step*/, int group) const {
    return this->centred(as_half2(this->step_words(scales)[group]));
  }
};

template <ScaledBy<Scaling::kBlockOffset> E>
class ScaleReader<E> : ScaleReaderBase<E> {
 public:
  __device__ ScaleReader(const std::byte* /*header*/, int pair) : ScaleReaderBase<E>(pair) {}

  __device__ Affine group(const std::byte* scales, int /*step*/, int group) const {
    using Isolated = typename tiled::Layout<E>::Isolated;
    constexpr uint32_t kUnit = half2_bits(Isolated::unit(0), Isolated::unit(1));
    const auto words = this->step_words(scales);
    return {as_half2(words[2 * group]), __hmul2(as_half2(words[2 * group + 1]), as_half2(kUnit))};
  }
};

template <ScaledBy<Scaling::kBlockZero> E>
class ScaleReader<E> : ScaleReaderBase<E> {
  using Fields = tiled::Scales<E>;

 public:
  __device__ ScaleReader(const std::byte* header, int pair) : ScaleReaderBase<E>(pair) {
    if constexpr (Fields::kInHeader) in_header_ = load(header);
  }

  __device__ Affine group(const std::byte* scales, int step, int group) const {
    const Groups groups = Fields::kInHeader ? in_header_ : load(scales);
    const auto field = [&](const auto& fields) {
      return Fields::kInHeader ? this->header_field(fields, step) : fields.at(group);
    };
    const half2 d = as_half2(field(groups.d));
    const half2 zero = as_half2(field(groups.zeros) & in_both_halves(Fields::Zeros::kMask));
    return {d, __hmul2(d, __hmul2(zero, as_half2(this->kMinusCodes)))};
  }

 private:
  struct Groups {
    PairFields<typename Fields::D> d;
    PairFields<typename Fields::Zeros> zeros;
  };

  __device__ Groups load(const std::byte* base) const {
    return {{base, this->pair_}, {base, this->pair_}};
  }

  Groups in_header_{};
};

template <ScaledBy<Scaling::kLongBlock> E>
class ScaleReader<E> : ScaleReaderBase<E> {
  using Fields = tiled::Scales<E>;
  using D = PairFields<typename Fields::D>;

 public:
  __device__ ScaleReader(const std::byte* header, int pair) : ScaleReaderBase<E>(pair) {
    if constexpr (Fields::kInHeader) in_header_ = D(header, pair);
  }

  __device__ Affine group(const std::byte* scales, int step, int /*group*/) const {
    using Isolated = typename tiled::Layout<E>::Isolated;
    // Two factors, because fp16 cannot hold half of the even row's unit.
    constexpr float kLowest = E::level(0) * Fields::kScaleUnit;
    constexpr uint32_t kLowests = half2_bits(kLowest, kLowest);
    constexpr uint32_t kUnit = half2_bits(Isolated::unit(0), Isolated::unit(1));
    const half2 d = as_half2(Fields::kInHeader ? this->header_field(in_header_, step)
                                               : D(scales, this->pair_).at(0));
    return {d, __hmul2(__hmul2(d, as_half2(kLowests)), as_half2(kUnit))};
  }

 private:
  D in_header_{};
};

template <ScaledBy<Scaling::kExponent> E>
class ScaleReader<E> : ScaleReaderBase<E> {
 public:
  __device__ ScaleReader(const std::byte* /*header*/, int pair) : ScaleReaderBase<E>(pair) {}

  __device__ Affine group(const std::byte* scales, int /*step*/, int group) const {
    // 2^15 has the exponent field 30. Subnormals compare as their bits do.
    constexpr uint32_t kTop = in_both_halves(30);
    const uint32_t below =
        __byte_perm(this->step_words(scales)[0], 0, group == 0 ? 0x4240 : 0x4341);
    return this->centred(
        as_half2((kTop - as_word(__hmin2(as_half2(below), as_half2(kTop)))) << 10));
  }
};

template <ScaledBy<Scaling::kScale16, Scaling::kScale32> E>
class ScaleReader<E> : ScaleReaderBase<E> {
 public:
  __device__ ScaleReader(const std::byte* header, int pair)
      : ScaleReaderBase<E>(pair), d_(as_half2(Words<1>::load(header, pair)[0])) {}

  __device__ Affine group(const std::byte* scales, int /*step*/, int group) const {
    // With the high byte of the fp16 8.0 above it, the byte scale + 128 reads as 9 + scale / 128.
    const uint32_t biased = __byte_perm(this->step_words(scales)[group / 2], half2_bits(8, 8),
                                        group % 2 == 0 ? 0x5250 : 0x5351);
    return this->centred(__hmul2(d_, __hsub2(as_half2(biased), as_half2(half2_bits(9, 9)))));
  }

 private:
  half2 d_;
};

template <ScaledBy<Scaling::kScaleMin16> E>
class ScaleReader<E> : ScaleReaderBase<E> {
 public:
  __device__ ScaleReader(const std::byte* header, int pair) : ScaleReaderBase<E>(pair) {
    const Words<2> words = Words<2>::load(header, pair);
    d_ = as_half2(words[0]);
    min_factor_ = this->min_factor(words[1]);
  }

  __device__ Affine group(const std::byte* scales, int /*step*/, int group) const {
    const uint32_t bytes = this->step_words(scales)[group / 2] >> 8 * (group % 2);
    return {times_fraction(d_, bytes << 2, 0x03C0),
            __hmul2(as_half2(bytes & in_both_halves(0x000F)), min_factor_)};
  }

 private:
  half2 d_;
  half2 min_factor_;
};

template <ScaledBy<Scaling::kScaleMin32> E>
class ScaleReader<E> : ScaleReaderBase<E> {
 public:
  __device__ ScaleReader(const std::byte* header, int pair)
      : ScaleReaderBase<E>(pair),
        words_(Words<8>::load(header, pair)),
        min_factor_(this->min_factor(words_[1])) {}

  __device__ Affine group(const std::byte* /*scales*/, int step, int group) const {
    const uint32_t word = this->for_step(step, [&](int s) { return group_word(2 * s + group); });
    return {times_fraction(as_half2(words_[0]), word, 0x03F0),
            __hmul2(as_half2(word >> 10 & in_both_halves(0x003F)), min_factor_)};
  }

 private:
  __device__ uint32_t group_word(int group) const {
    using Fields = tiled::Scales<E>;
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
