// Unpacks one group of values in as many rows of a panel as a vector has lanes, into registers.
// This is all that differs between the block formats.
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
class GroupCodes {
 public:
  [[gnu::always_inline]] void set(int quad, U32<V> codes) {
    quads_[quad] = kBiased ? codes ^ 0x80808080 : codes;
  }

  const U32<V>* quads() const { return quads_; }

  /// The product with part `part` of `x`'s codes, from what `sum_products` gives for those. It is
  /// an exact integer.
  [[gnu::always_inline]] static F32<V> dot(I32<V> products, const Run& x, int part) {
    const F32<V> total = __builtin_convertvector(products, F32<V>);
    return kBiased ? V::fma(V::splat(-128.0F), sum_of(x, part), total) : total;
  }

  /// Of those codes of `x`.
  [[gnu::always_inline]] static F32<V> sum_of(const Run& x, int part) {
    return V::splat(4 * Quads == Run::kValues ? x.sum : x.half_sums[part]);
  }

  /// Of `quads()` and that part of `run`.
  [[gnu::always_inline]] I32<V> sum_products(const Run& run, int part) const {
    const uint32_t* const x = &run.quads[part * Quads];
    if constexpr (V::kByteProducts == ByteProducts::kPairs) {
      // How many quads' products 16 bits can sum: each adds up to 2 * 127 * the largest code.
      constexpr int kShortQuads = std::clamp(128 >> Bits, 1, Quads);
      I32<V> total{};
      I16x16 partial{};
#pragma GCC unroll 8
      for (int q = 0; q < Quads; ++q) {
        partial += Bits == 8 ? V::multiply_signed_bytes(quads_[q], V::splat(x[q]))
                             : V::multiply_bytes(quads_[q], V::splat(x[q]));
        if ((q + 1) % kShortQuads == 0) {
          total += V::add_pairs(partial);
          partial = I16x16{};
        }
      }
      return total;
    } else {
      return V::dot(quads_, x);
    }
  }

 private:
  /// Whether 128 is added to each code, to make it unsigned.
  static constexpr bool kBiased = Bits == 8 && V::kByteProducts == ByteProducts::kUnsignedQuads;

  U32<V> quads_[Quads];
};

/// `scaled(products, x)` is the group's product with its share of `x`, in units of `x.step`, from
/// the `sum_products` of its codes. A group that is longer than a run is taken a run at a time.
template <class V, class F>
class Group;

template <class V, ScalarFormat F>
class Group<V, F> {
  using E = typename F::Encoding;
  using Block = PanelBlock<F>;
  using Words = typename Block::Words;

 public:
  static constexpr int kPerRun = E::kGroupValues == 16 ? 2 : 1;

  Group() = default;
  [[gnu::always_inline]] Group(const Block& block, GroupPlace place) : part_(place.part) {
    load_scales(block, place.run * kPerRun + place.part, place.row);
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) {
      codes_.set(q, load_codes(block, place.run, place.part * kQuads + q, place.row));
    }
  }

  const auto& codes() const { return codes_; }

  [[gnu::always_inline]] F32<V> scaled(I32<V> products, const Run& x) const {
    const F32<V> dot = codes_.dot(products, x, part_);
    const F32<V> sum = codes_.sum_of(x, part_);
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
      const I32<V> half = load_byte(block, 0, row) >> 1;
      scale_ =
          (F32<V>)((half + 127) << 23) * (F32<V>)((load_byte(block, 0, row) - half + 127) << 23);
    } else if constexpr (E::kScaling == Scaling::kFloat8) {
      const auto magnitude = (F32<V>)((U32<V>)V::load_e4m3(&block.bytes[group][row]) & 0x7FFFFFFF);
      scale_ = magnitude * (0.5F / Float8::kInHalf);
    } else {
      scale_ = V::load(&block.halves[0][row]);
    }
    if constexpr (Block::kHasOffset) offset_ = V::load(&block.halves[1][row]);

    if constexpr (E::kScaling == Scaling::kBlockZero) {
      I32<V> zero = load_byte(block, 0, row) & 255;
      if constexpr (E::kBits == 8) zero += load_byte(block, 1, row) * 256 - 128;
      offset_ = -__builtin_convertvector(zero, F32<V>);
    } else if constexpr (E::kScaling == Scaling::kScaleMin16) {
      scale_ *= __builtin_convertvector(load_byte(block, group, row) & 15, F32<V>);
      offset_ *= -__builtin_convertvector((load_byte(block, group, row) >> 4) & 15, F32<V>);
    } else if constexpr (Block::kHalves > 0 && Block::kGroups > 1) {
      scale_ *= __builtin_convertvector(load_byte(block, group, row), F32<V>);
      if constexpr (Block::kHasOffset)
        offset_ *= -__builtin_convertvector(load_byte(block, Block::kGroups + group, row), F32<V>);
    }
  }

  [[gnu::always_inline]] static I32<V> load_byte(const Block& block, int index, int row) {
    return V::load_signed(&block.bytes[index][row]);
  }

  [[gnu::always_inline]] static U32<V> load_codes(const Block& block, int run, int quad, int row) {
    const U32<V> low = V::load(&block.words[run][Words::low_word(quad)][row]);
    U32<V> codes = (low >> Words::low_shift(quad)) & Words::kLowMask;
    if constexpr (Words::kHighBits > 0) {
      const U32<V> high = V::load(&block.words[run][Words::high_word(quad)][row]);
      const int shift = Words::high_shift(quad);
      codes |= (shift >= 0 ? high >> shift : high << -shift) & Words::kHighMask;
    }
    if constexpr (MappedEncoding<E>) codes = V::look_up_bytes(E::kLevels.data(), codes);
    return codes;
  }

  int part_;
  F32<V> scale_;
  F32<V> offset_{};  ///< Added to a value; with zero points, to a code.
  GroupCodes<V, kSigned ? 8 : E::kBits, kQuads> codes_;
};

template <class V, VectorFormat F>
class Group<V, F> {
  using E = typename F::Encoding;

 public:
  static constexpr int kPerRun = Run::kValues / E::kGroupValues;

  Group() = default;
  [[gnu::always_inline]] Group(const PanelBlock<F>& block, GroupPlace place) : part_(place.part) {
    const Fields fields{block, place.row};
    const int group = place.run * kPerRun + place.part;
    const auto odd_scale = (I32<V>)(2 * fields.read(F::scale(group)) + 1);
    scale_ = V::load(&block.d[place.row]) * E::Codebook::kUnit *
             __builtin_convertvector(odd_scale, F32<V>);
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) {
      const int vector = group * (E::kGroupValues / E::kVectorValues) + q / kVectorQuads;
      const U32<V> index = fields.read(F::index_low(vector)) | fields.read(F::index_high(vector))
                                                                   << 8;
      const U32<V> levels = V::gather(kLevelQuads<E>[q % kVectorQuads].data(), index);
      const int sign_field = (group * kQuads + q) / (E::kSignValues / 4);
      codes_.set(q, with_signs(levels, fields.read(F::signs(sign_field)), q % 2));
    }
  }

  const auto& codes() const { return codes_; }

  [[gnu::always_inline]] F32<V> scaled(I32<V> products, const Run& x) const {
    return scale_ * codes_.dot(products, x, part_);
  }

 private:
  static constexpr int kQuads = E::kGroupValues / 4;
  static constexpr int kVectorQuads = E::kVectorValues / 4;

  struct Fields {
    [[gnu::always_inline]] U32<V> read(BitField field) const {
      return V::load(&block.words[field.first / 32][row]) >> field.first % 32 & field.mask();
    }

    const PanelBlock<F>& block;
    int row;
  };

  /// `levels` are the first (0) or second (1) quad of eight values.
  [[gnu::always_inline]] static U32<V> with_signs(U32<V> levels, U32<V> signs, int quad) {
    if constexpr (!E::kFlips) return (U32<V>)((I8<V>)levels + (I8<V>)(-signs | 0x01010101));
    if (E::kSigns == Signs::kEvenFlip && quad == 1) {
      U32<V> parity = signs ^ signs >> 4;
      parity ^= parity >> 2;
      signs |= (parity ^ parity >> 1) << 7;
    }
    // A product spreads four bits over the bytes. No level is zero, so negating carries nowhere.
    const U32<V> ones = (signs >> 4 * quad & 15) * 0x00204081 & 0x01010101;
    return (levels ^ ((ones << 8) - ones)) + ones;
  }

  int part_;
  F32<V> scale_;
  GroupCodes<V, 8, kQuads> codes_;
};

}  // namespace qmill::cpu
