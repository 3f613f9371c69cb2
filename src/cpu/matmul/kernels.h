// The matmul's inner loops, as a table for each instruction set.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/activation.h"
#include "cpu/simd/isa.h"
#include "cpu/weights/panel.h"
#include "qmill/weight.h"

namespace qmill::cpu {

/// 32 activations, each close to `step * code`.
struct Run {
  static constexpr int kValues = 32;

  std::array<uint32_t, kValues / 4> quads;  ///< Codes in [-127, 127], as signed bytes.
  float step;
  float sum;                       ///< Of the codes.
  std::array<float, 2> half_sums;  ///< Of the first and the last 16 codes.
};

/// The activations of the tokens that share one pass over a panel.
struct TokenTile {
  static constexpr int kMaxTokens = 32;

  int tokens;
  int64_t cols;
  const float* values;  ///< [tokens, cols], for dense weights.
  const Run* runs;      ///< [cols / 32, tokens], for block formats.
};

/// A codebook's levels as signed bytes: [quad][index] is that quad of that entry's values.
template <VectorEncoding E>
inline constexpr auto kLevelQuads = [] {
  std::array<std::array<uint32_t, 1 << E::kIndexBits>, E::kVectorValues / 4> quads{};
  for (int index = 0; index < 1 << E::kIndexBits; ++index) {
    for (int i = 0; i < E::kVectorValues; ++i) {
      quads[i / 4][index] |= (E::entry_level(index, i) & 0xFFU) << 8 * (i % 4);
    }
  }
  return quads;
}();

/// sums[token][row] = the product of that token and that row of the panel. A sum does not depend on
/// the tile's other tokens.
using PanelKernel = void (*)(const void* panel, const TokenTile& tile, PerRow<float>* sums);

/// A token's sums for several panels are finished together, so that their stores fill cache lines.
inline constexpr int kStripRows = 4 * kPanelRows;
using StripRows = std::array<float, kStripRows>;

struct MatmulKernels {
  const char* name;
  /// Rounds `count` runs of values to runs[0], runs[stride] and so on.
  void (*quantize)(const float* values, int64_t count, Run* runs, int64_t stride);
  PanelKernel (*panel_kernel)(Format format);
  /// Replaces the first half of `rows` by the activation of each even row times the row after it.
  void (*gate)(Activation activation, StripRows& rows);
};

/// Each is defined only for the processors that `Isa` lists it for.
extern const MatmulKernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAmxKernels,
    kNeonKernels;

inline const MatmulKernels& matmul_kernels([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::kAmx) return kAmxKernels;
  if (isa == Isa::kAvx512) return kAvx512Kernels;
  if (isa == Isa::kAvx2) return kAvx2Kernels;
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return kNeonKernels;
#endif
  return kPortableKernels;
}

}  // namespace qmill::cpu
