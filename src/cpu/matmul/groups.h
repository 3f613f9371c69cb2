// Unpacks one group of values in eight rows of a panel into registers. This is all that differs
// between the block formats.
//
// Like loops.h, this is compiled once for each instruction set `V`.
#pragma once

#include <algorithm>

#include "cpu/matmul/kernels.h"
#include "cpu/simd/vectors.h"

namespace qmill::cpu {

/// Where a group lies: it is part `part` of run `run` of a block, in the rows from `row`.
struct GroupPlace {
  int run;
  int part;
  int row;
};

/// A group's codes, four to a lane in each of `Quads` vectors. Those of 8 bits are signed.
template <class V, int Bits, int Quads>
struct GroupCodes {
  /// How many quads' products 16 bits can sum: each adds up to 2 * 127 * the largest code.
  static constexpr int kShortQuads = std::clamp(128 >> Bits, 1, Quads);

  /// The product with part `part` of `x`'s codes. It is an exact integer.
  [[gnu::always_inline]] F32x8 dot(const Run& x, int part) const {
    I32x8 total{};
    I16x16 partial{};
#pragma GCC unroll 8
    for (int q = 0; q < Quads; ++q) {
      const U32x8 other = V::splat(x.quads[part * Quads + q]);
      partial += Bits == 8 ? V::multiply_signed_bytes(quads[q], other)
                           : V::multiply_bytes(quads[q], other);
      if ((q + 1) % kShortQuads == 0) {
        total += V::add_pairs(partial);
        partial = I16x16{};
      }
    }
    return __builtin_convertvector(total, F32x8);
  }

  U32x8 quads[Quads];
};

/// `times(x)` is the group's product with its share of `x`, in units of `x.step`. A group that is
/// longer than a run is taken a run at a time.
template <class V, class F>
class Group;

template <class V, ScalarFormat F>
class Group<V, F> {
  using E = typename F::Encoding;
  using Block = PanelBlock<F>;
  using Words = typename Block::Words;

 public:
  static constexpr int kPerRun = E::kGroupValues == 16 ? 2 : 1;

  [[gnu::always_inline]] Group(const Block& block, GroupPlace place) : part_(place.part) {
    load_scales(block, place.run * kPerRun + place.part, place.row);
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) {
      codes_.quads[q] = load_codes(block, place.run, place.part * kQuads + q, place.row);
    }
  }

  [[gnu::always_inline]] F32x8 times(const Run& x) const {
    const F32x8 dot = codes_.dot(x, part_);
    const F32x8 sum = V::splat(kPerRun == 1 ? x.sum : x.half_sums[part_]);
    if constexpr (Block::kHasOffset) {
      return V::fma(scale_, dot, offset_ * sum);
    } else if constexpr (E::kScaling == Scaling::kBlockZero) {
      return scale_ * V::fma(offset_, sum, dot);
    } else if constexpr (kSigned) {
      return scale_ * dot;
    } else {
      constexpr float kSpacing = E::level(1) - E::level(0);
      return scale_ * V::fma(V::splat(static_cast<float>(E::level(0))), sum, kSpacing * dot);
    }
  }

 private:
  static constexpr int kQuads = 8 / kPerRun;
  static constexpr bool kSigned = E::kBits == 8 || MappedEncoding<E>;

  [[gnu::always_inline]] void load_scales(const Block& block, int group, int row) {
    if constexpr (E::kScaling == Scaling::kExponent) {
      // The product of two normal numbers, because the power itself may be subnormal.
      const I32x8 half = load_byte(block, 0, row) >> 1;
      scale_ = (F32x8)((half + 127) << 23) * (F32x8)((load_byte(block, 0, row) - half + 127) << 23);
    } else if constexpr (E::kScaling == Scaling::kFloat8) {
      const auto magnitude = (F32x8)((U32x8)V::load_e4m3(&block.bytes[group][row]) & 0x7FFFFFFF);
      scale_ = magnitude * (0.5F / Float8::kInHalf);
    } else {
      scale_ = V::load(&block.halves[0][row]);
    }
    if constexpr (Block::kHasOffset) offset_ = V::load(&block.halves[1][row]);

    if constexpr (E::kScaling == Scaling::kBlockZero) {
      I32x8 zero = load_byte(block, 0, row) & 255;
      if constexpr (E::kBits == 8) zero += load_byte(block, 1, row) * 256 - 128;
      offset_ = -__builtin_convertvector(zero, F32x8);
    } else if constexpr (E::kScaling == Scaling::kScaleMin16) {
      scale_ *= __builtin_convertvector(load_byte(block, group, row) & 15, F32x8);
      offset_ *= -__builtin_convertvector((load_byte(block, group, row) >> 4) & 15, F32x8);
    } else if constexpr (Block::kHalves > 0 && Block::kGroups > 1) {
      scale_ *= __builtin_convertvector(load_byte(block, group, row), F32x8);
      if constexpr (Block::kHasOffset)
        offset_ *= -__builtin_convertvector(load_byte(block, Block::kGroups + group, row), F32x8);
    }
  }

  [[gnu::always_inline]] static I32x8 load_byte(const Block& block, int index, int row) {
    return V::load_signed(&block.bytes[index][row]);
  }

  [[gnu::always_inline]] static U32x8 load_codes(const Block& block, int run, int quad, int row) {
    const U32x8 low = V::load(&block.words[run][Words::low_word(quad)][row]);
    U32x8 codes = (low >> Words::low_shift(quad)) & Words::kLowMask;
    if constexpr (Words::kHighBits > 0) {
      const U32x8 high = V::load(&block.words[run][Words::high_word(quad)][row]);
      const int shift = Words::high_shift(quad);
      codes |= (shift >= 0 ? high >> shift : high << -shift) & Words::kHighMask;
    }
    if constexpr (MappedEncoding<E>) codes = V::look_up_bytes(E::kLevels.data(), codes);
    return codes;
  }

  int part_;
  F32x8 scale_;
  F32x8 offset_{};  ///< Added to a value; with zero points, to a code.
  GroupCodes<V, kSigned ? 8 : E::kBits, kQuads> codes_;
};

template <class V, VectorFormat F>
class Group<V, F> {
  using E = typename F::Encoding;

 public:
  static constexpr int kPerRun = Run::kValues / E::kGroupValues;

  [[gnu::always_inline]] Group(const PanelBlock<F>& block, GroupPlace place) : part_(place.part) {
    const Fields fields{block, place.row};
    const int group = place.run * kPerRun + place.part;
    const auto odd_scale = (I32x8)(2 * fields.read(F::scale(group)) + 1);
    scale_ = V::load(&block.d[place.row]) * E::Codebook::kUnit *
             __builtin_convertvector(odd_scale, F32x8);
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) {
      const int vector = group * (E::kGroupValues / E::kVectorValues) + q / kVectorQuads;
      const U32x8 index = fields.read(F::index_low(vector)) | fields.read(F::index_high(vector))
                                                                  << 8;
      const U32x8 levels = V::gather(kLevelQuads<E>[q % kVectorQuads].data(), index);
      const int sign_field = (group * kQuads + q) / (E::kSignValues / 4);
      codes_.quads[q] = with_signs(levels, fields.read(F::signs(sign_field)), q % 2);
    }
  }

  [[gnu::always_inline]] F32x8 times(const Run& x) const { return scale_ * codes_.dot(x, part_); }

 private:
  static constexpr int kQuads = E::kGroupValues / 4;
  static constexpr int kVectorQuads = E::kVectorValues / 4;

  struct Fields {
    [[gnu::always_inline]] U32x8 read(BitField field) const {
      return V::load(&block.words[field.first / 32][row]) >> field.first % 32 & field.mask();
    }

    const PanelBlock<F>& block;
    int row;
  };

  /// `levels` are the first (0) or second (1) quad of eight values.
  [[gnu::always_inline]] static U32x8 with_signs(U32x8 levels, U32x8 signs, int quad) {
    if constexpr (!E::kFlips) return (U32x8)((I8x32)levels + (I8x32)(-signs | 0x01010101));
    if (E::kSigns == Signs::kEvenFlip && quad == 1) {
      U32x8 parity = signs ^ signs >> 4;
      parity ^= parity >> 2;
      signs |= (parity ^ parity >> 1) << 7;
    }
    // A product spreads four bits over the bytes. No level is zero, so negating carries nowhere.
    const U32x8 ones = (signs >> 4 * quad & 15) * 0x00204081 & 0x01010101;
    return (levels ^ ((ones << 8) - ones)) + ones;
  }

  int part_;
  F32x8 scale_;
  GroupCodes<V, 8, kQuads> codes_;
};

}  // namespace qmill::cpu
