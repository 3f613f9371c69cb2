// The matmul's inner loops, written once over an instruction set `V`. Each lane of a vector serves
// one row of a panel, and activations are broadcast to all lanes.
//
// This is compiled once for each instruction set, so everything in it is a template on `V`, and it
// includes only what those source files have included before it.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/matmul/kernels.h"
#include "cpu/simd/vectors.h"

namespace qmill::cpu {

/// Rounds to 8 bits with halves away from zero. A run with a NaN or an infinity gets that as its
/// step, and so passes a NaN on.
template <class V>
void quantize_runs(const float* values, int64_t count, Run* runs, int64_t stride) {
  for (int64_t r = 0; r < count; ++r, values += Run::kValues, runs += stride) {
    int32_t peak_bits = 0;  // Magnitudes compare as their bits do, with NaN the largest.
    for (int i = 0; i < Run::kValues; ++i) {
      peak_bits = std::max(peak_bits, std::bit_cast<int32_t>(values[i]) & 0x7FFFFFFF);
    }
    const auto peak = std::bit_cast<float>(peak_bits);
    std::array<int8_t, Run::kValues> codes{};
    std::array<int32_t, 2> sums{};
    if (peak_bits > 0 && peak_bits < 0x7F800000) {
      for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 1  // Unrolled first, the sum would not become vector code.
        for (int i = 16 * half; i < 16 * half + 16; ++i) {
          const float scaled = values[i] / peak * 127;  // 127 / peak could overflow.
          const auto code = static_cast<int32_t>(scaled + __builtin_copysignf(0.5F, scaled));
          codes[i] = static_cast<int8_t>(code);
          sums[half] += code;
        }
      }
    }
    std::memcpy(runs->quads.data(), codes.data(), sizeof(codes));
    runs->step = peak / 127;
    runs->sum = static_cast<float>(sums[0] + sums[1]);
    runs->half_sums = {static_cast<float>(sums[0]), static_cast<float>(sums[1])};
  }
}

/// One group of values in eight rows, unpacked into registers.
template <class V, class E, int N>
class Group {
 public:
  using Block = PanelBlock<E, N>;
  static constexpr int kQuads = group_values(E::kScaling) / 4;
  static constexpr int kPerRun = 8 / kQuads;

  /// Group `part` of run `run`, in the rows from `row`.
  [[gnu::always_inline]] Group(const Block& block, int run, int part, int row) : part_(part) {
    load_scales(block, run * kPerRun + part, row);
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) codes_[q] = load_codes(block, run, part * kQuads + q, row);
  }

  /// The group's product with its share of `x`, in units of `x.step`.
  [[gnu::always_inline]] F32x8 times(const Run& x) const {
    const F32x8 dot = __builtin_convertvector(dot_codes(&x.quads[part_ * kQuads]), F32x8);
    if constexpr (E::kBits == 8) return scale_ * dot;
    const F32x8 sum = V::splat(kPerRun == 1 ? x.sum : x.half_sums[part_]);
    if constexpr (Block::kCentered) {
      return scale_ * V::fma(V::splat(-float{1 << (E::kBits - 1)}), sum, dot);
    } else {
      return V::fma(scale_, dot, offset_ * sum);
    }
  }

 private:
  using Words = typename Block::Words;
  /// How many quads' products 16 bits can sum: each adds up to 2 * 127 * the largest code.
  static constexpr int kShortQuads = std::clamp(128 >> E::kBits, 1, kQuads);

  [[gnu::always_inline]] void load_scales(const Block& block, int group, int row) {
    scale_ = V::load(&block.halves[0][row]);
    if constexpr (!Block::kCentered) offset_ = V::load(&block.halves[1][row]);
    if constexpr (Block::kGroups > 1) {
      I32x8 scale = V::load_signed(&block.groups[group][row]);
      if constexpr (E::kScaling == Scaling::kScaleMin16) {
        offset_ *= -__builtin_convertvector((scale >> 4) & 15, F32x8);
        scale &= 15;
      } else if constexpr (E::kScaling == Scaling::kScaleMin32) {
        const I32x8 min = V::load_signed(&block.groups[Block::kGroups + group][row]);
        offset_ *= -__builtin_convertvector(min, F32x8);
      }
      scale_ *= __builtin_convertvector(scale, F32x8);
    }
  }

  [[gnu::always_inline]] static U32x8 load_codes(const Block& block, int run, int quad, int row) {
    const U32x8 low = V::load(&block.words[run][Words::low_word(quad)][row]);
    U32x8 codes = (low >> Words::low_shift(quad)) & Words::kLowMask;
    if constexpr (Words::kHighBits > 0) {
      const U32x8 high = V::load(&block.words[run][Words::high_word(quad)][row]);
      const int shift = Words::high_shift(quad);
      codes |= (shift >= 0 ? high >> shift : high << -shift) & Words::kHighMask;
    }
    return codes;
  }

  [[gnu::always_inline]] I32x8 dot_codes(const uint32_t* quads) const {
    I32x8 total{};
    I16x16 partial{};
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) {
      const U32x8 x = V::splat(quads[q]);
      partial +=
          E::kBits == 8 ? V::multiply_signed_bytes(codes_[q], x) : V::multiply_bytes(codes_[q], x);
      if ((q + 1) % kShortQuads == 0) {
        total += V::add_pairs(partial);
        partial = I16x16{};
      }
    }
    return total;
  }

  int part_;
  F32x8 scale_;  ///< A value is scale_ * code + offset_, or scale_ * (code - mid).
  F32x8 offset_{};
  U32x8 codes_[kQuads];
};

/// Asks for the weights that lie a fixed distance beyond `object`, which may be past their end.
template <class V, class T>
[[gnu::always_inline]] inline void prefetch_beyond(const T& object) {
  constexpr uintptr_t kDistance = 2048;  // On Zen 3, 20 to 40% faster than no prefetch.
#pragma GCC unroll 8
  for (size_t offset = 0; offset < sizeof(T); offset += 64) {
    __builtin_prefetch(
        reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(&object) + kDistance + offset));
  }
}

/// Unpacks each group once, and passes the tokens by it. With `Single` there is one token, and the
/// sums stay in registers.
template <class V, class E, int N, bool Single>
void multiply_blocks(const PanelBlock<E, N>* blocks, const TokenTile& tile, PerRow<float>* out) {
  using G = Group<V, E, N>;
  const int tokens = Single ? 1 : tile.tokens;
  F32x8 sums[Single ? 1 : TokenTile::kMaxTokens][2];
  for (int t = 0; t < tokens; ++t) sums[t][0] = sums[t][1] = F32x8{};

  const Run* x = tile.runs;
  for (const auto* block = blocks; block < blocks + tile.cols / N; ++block) {
    if constexpr (N > Run::kValues) prefetch_beyond<V>(block->groups);
    for (int run = 0; run < N / Run::kValues; ++run, x += tokens) {
      prefetch_beyond<V>(block->words[run]);
#pragma GCC unroll 4
      for (int i = 0; i < 2 * G::kPerRun; ++i) {
        const int half = i % 2;
        const G group(*block, run, i / 2, half * kLanes);
        for (int t = 0; t < tokens; ++t) {
          sums[t][half] = V::fma(group.times(x[t]), V::splat(x[t].step), sums[t][half]);
        }
      }
    }
  }
  std::memcpy(out, sums, tokens * sizeof(*out));
}

/// Takes `Tokens` tokens at a time from `first` on, and then the rest with fewer.
template <class V, class Block, int Tokens>
void multiply_dense(const Block* blocks, const TokenTile& tile, int first, PerRow<float>* out) {
  for (; first + Tokens <= tile.tokens; first += Tokens) {
    const float* x = tile.values + first * tile.cols;
    F32x8 sums[Tokens][2] = {};
    for (int64_t k = 0; k < tile.cols; ++k) {
      prefetch_beyond<V>(blocks[k]);
      const F32x8 low = V::load(&blocks[k].values[0]);
      const F32x8 high = V::load(&blocks[k].values[kLanes]);
#pragma GCC unroll 6
      for (int t = 0; t < Tokens; ++t) {
        const F32x8 value = V::splat(x[t * tile.cols + k]);
        sums[t][0] = V::fma(low, value, sums[t][0]);
        sums[t][1] = V::fma(high, value, sums[t][1]);
      }
    }
#pragma GCC unroll 6
    for (int t = 0; t < Tokens; ++t) {
      V::store(&out[first + t][0], sums[t][0]);
      V::store(&out[first + t][kLanes], sums[t][1]);
    }
  }
  if constexpr (Tokens > 1) multiply_dense<V, Block, Tokens / 2>(blocks, tile, first, out);
}

/// The `PanelKernel` of the format F.
template <class V, class F>
void multiply_panel(const void* panel, const TokenTile& tile, PerRow<float>* sums) {
  static_assert(kPanelRows == 2 * kLanes);
  const auto* blocks = static_cast<const PanelBlockOf<F>*>(panel);
  if constexpr (!BlockFormat<F>) {
    // Six tokens' sums, a column and an activation fill 15 of AVX2's 16 registers.
    multiply_dense<V, PanelBlockOf<F>, 6>(blocks, tile, 0, sums);
  } else if (tile.tokens == 1) {
    multiply_blocks<V, typename F::Encoding, F::kValues, true>(blocks, tile, sums);
  } else {
    multiply_blocks<V, typename F::Encoding, F::kValues, false>(blocks, tile, sums);
  }
}

}  // namespace qmill::cpu
