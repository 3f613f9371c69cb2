// The matmul's inner loops, written once over an instruction set `V`. Each lane of a vector serves
// one row of a panel, and activations are broadcast to all lanes.
//
// This is compiled once for each instruction set, so everything in it is a template on `V`, and it
// includes only what those source files have included before it.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/matmul/groups.h"
#include "cpu/matmul/kernels.h"
#include "cpu/simd/exp.h"
#include "cpu/simd/vectors.h"
#include "formats/list.h"

namespace qmill::cpu {

/// How many vectors hold a value for each row of a panel.
template <class V>
inline constexpr int kPanelVectors = kPanelRows / V::kLanes;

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

/// How far ahead weights are asked for, and into which cache. On Zen 3, this is 20 to 40% faster
/// than no prefetch.
template <class V>
struct Prefetch {
  static constexpr uintptr_t kDistance = 2048;
  static constexpr int kLocality = 3;  ///< L1.
};

/// Asks for the weights that lie a fixed distance beyond piece `index` of those from `start`. They
/// may be past the end.
template <class V, size_t PieceBytes>
[[gnu::always_inline]] inline void prefetch_beyond(const void* start, int64_t index) {
  const uintptr_t piece =
      reinterpret_cast<uintptr_t>(start) + index * PieceBytes + Prefetch<V>::kDistance;
#pragma GCC unroll 9
  for (size_t offset = 0; offset < PieceBytes; offset += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(piece + offset), 0, Prefetch<V>::kLocality);
  }
}

/// Unpacks a group once, and passes the tokens by it.
template <class V, class F>
[[gnu::always_inline]] inline void add_group(const PanelBlock<F>& block, GroupPlace place,
                                             const Run* x, int tokens,
                                             F32<V> (*sums)[kPanelVectors<V>]) {
  const Group<V, F> group(block, place);
  for (int t = 0; t < tokens; ++t) {
    F32<V>& sum = sums[t][place.row / V::kLanes];
    const I32<V> products = group.codes().sum_products(x[t], place.part);
    sum = V::fma(group.scaled(products, x[t]), V::splat(x[t].step), sum);
  }
}

/// With `Single` there is one token, and the sums stay in registers.
template <class V, class F, bool Single>
void multiply_blocks(const PanelBlock<F>* blocks, const TokenTile& tile, PerRow<float>* out) {
  constexpr int kRuns = F::kValues / Run::kValues;
  const int tokens = Single ? 1 : tile.tokens;
  F32<V> sums[Single ? 1 : TokenTile::kMaxTokens][kPanelVectors<V>];
  std::memset(sums, 0, tokens * sizeof(*sums));

  const Run* x = tile.runs;
  for (const auto* block = blocks; block < blocks + tile.cols / F::kValues; ++block) {
    for (int run = 0; run < kRuns; ++run, x += tokens) {
      prefetch_beyond<V, sizeof(*block) / kRuns>(block, run);
#pragma GCC unroll 2
      for (int part = 0; part < Group<V, F>::kPerRun; ++part) {
        if constexpr (Single) {
#pragma GCC unroll 4
          for (int row = 0; row < kPanelRows; row += V::kLanes)
            add_group<V>(*block, {run, part, row}, x, 1, sums);
        } else {
#pragma GCC unroll 1
          for (int row = 0; row < kPanelRows; row += V::kLanes)
            add_group<V>(*block, {run, part, row}, x, tokens, sums);
        }
      }
    }
  }
  std::memcpy(out, sums, tokens * sizeof(*out));
}

/// How a panel of a block format is multiplied, unless an instruction set has a better way.
struct VectorBlocks {
  template <class V, class F>
  static void multiply(const PanelBlock<F>* blocks, const TokenTile& tile, PerRow<float>* out) {
    tile.tokens == 1 ? multiply_blocks<V, F, (V::kSumRegisters > 0)>(blocks, tile, out)
                     : multiply_blocks<V, F, false>(blocks, tile, out);
  }
};

/// A vector of a dense column's rows. Those of FP8 are `Float8::kInHalf` times their values.
template <class V, class T>
[[gnu::always_inline]] inline F32<V> load_column(const T* values) {
  if constexpr (std::is_same_v<T, Float8>) {
    return V::load_e4m3(&values->bits);
  } else if constexpr (std::is_same_v<T, Int8>) {
    return __builtin_convertvector(V::load_signed(&values->bits), F32<V>);
  } else {
    return V::load(values);
  }
}

/// The sums over the columns [begin, end). Takes `Tokens` tokens at a time from `first` on, and
/// then the rest with fewer.
template <class V, class Block, int Tokens = std::max(V::kSumRegisters / kPanelVectors<V>, 2)>
void multiply_dense(const Block* blocks, int64_t begin, int64_t end, const TokenTile& tile,
                    int first, PerRow<float>* out) {
  for (; first + Tokens <= tile.tokens; first += Tokens) {
    const float* x = tile.values + first * tile.cols;
    F32<V> sums[Tokens][kPanelVectors<V>] = {};
    for (int64_t k = begin; k < end; ++k) {
      prefetch_beyond<V, sizeof(Block)>(blocks, k);
      F32<V> column[kPanelVectors<V>];
#pragma GCC unroll 4
      for (int i = 0; i < kPanelVectors<V>; ++i)
        column[i] = load_column<V>(&blocks[k].values[i * V::kLanes]);
#pragma GCC unroll 16
      for (int t = 0; t < Tokens; ++t) {
        const F32<V> value = V::splat(x[t * tile.cols + k]);
#pragma GCC unroll 4
        for (int i = 0; i < kPanelVectors<V>; ++i)
          sums[t][i] = V::fma(column[i], value, sums[t][i]);
      }
    }
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 4
      for (int i = 0; i < kPanelVectors<V>; ++i)
        V::store(&out[first + t][i * V::kLanes], sums[t][i]);
    }
  }
  if constexpr (Tokens > 1)
    multiply_dense<V, Block, Tokens / 2>(blocks, begin, end, tile, first, out);
}

/// Scales the sums of each run of columns that has an outer scale.
template <class V, class F>
void multiply_bytes(const PanelBlock<F>* blocks, const PerRow<float>* scales, const TokenTile& tile,
                    PerRow<float>* out) {
  constexpr int64_t kCols = kOuterScaleCols<typename F::Encoding>;
  constexpr float kUnit = std::is_same_v<typename F::Block, Float8> ? Float8::kInHalf : 1;
  std::memset(out, 0, tile.tokens * sizeof(*out));
  for (int64_t begin = 0; begin < tile.cols; begin += kCols, ++scales) {
    PerRow<float> sums[TokenTile::kMaxTokens];
    multiply_dense<V>(blocks, begin, std::min(begin + kCols, tile.cols), tile, 0, sums);
    for (int row = 0; row < kPanelRows; row += V::kLanes) {
      const F32<V> scale = V::load(&(*scales)[row]) / kUnit;
      for (int t = 0; t < tile.tokens; ++t)
        V::store(&out[t][row], V::fma(V::load(&sums[t][row]), scale, V::load(&out[t][row])));
    }
  }
}

/// The `PanelKernel` of the format F.
template <class V, class Blocks, class F>
void multiply_panel(const void* panel, const TokenTile& tile, PerRow<float>* sums) {
  const auto* blocks = static_cast<const PanelBlock<F>*>(panel);
  const auto* scales = reinterpret_cast<const PerRow<float>*>(blocks + tile.cols / F::kValues);
  if constexpr (BlockFormat<F>) {
    Blocks::template multiply<V>(blocks, tile, sums);
    for (int t = 0; OuterScaledFormat<F> && t < tile.tokens; ++t) {
      for (int row = 0; row < kPanelRows; ++row) sums[t][row] *= (*scales)[row];
    }
  } else if constexpr (OuterScaledFormat<F>) {
    multiply_bytes<V>(blocks, scales, tile, sums);
  } else {
    multiply_dense<V>(blocks, 0, tile.cols, tile, 0, sums);
  }
}

template <class V, class Blocks>
PanelKernel panel_kernel(Format format) {
  return visit_format(format,
                      []<class F>(F) -> PanelKernel { return multiply_panel<V, Blocks, F>; });
}

template <class V>
void gate_rows(Activation activation, StripRows& rows) {
  constexpr float kLog2E = 1.4426950409F;
  std::array<float, kStripRows / 2> gates, ups;
  for (size_t i = 0; i < gates.size(); ++i) {
    gates[i] = rows[2 * i];
    ups[i] = rows[2 * i + 1];
  }
  for (size_t i = 0; i < gates.size(); i += V::kLanes) {
    const F32<V> z = V::load(&gates[i]);
    const F32<V> f = activation == Activation::kSilu ? z : z * (kGeluLinear + kGeluCubic * z * z);
    // sigmoid(f) is 1 / (1 + e), or e / (1 + e) for a negative f, with e = exp(-|f|).
    const F32<V> e = exp2_of_negative<V>((f < 0 ? f : -f) * kLog2E);
    V::store(&rows[i], (f < 0 ? z * e : z) / (1 + e) * V::load(&ups[i]));
  }
}

template <class V, class Blocks = VectorBlocks>
constexpr MatmulKernels kernels_of(const char* name) {
  return {name, quantize_runs<V>, panel_kernel<V, Blocks>, gate_rows<V>};
}

}  // namespace qmill::cpu
