// A warp's product of one token with one tile of integer codes.
//
// One token would fill only one of an mma's eight columns. Here column n holds the token's values
// for the tile's n-th half step of 32 columns, so the sums of each step end up in lanes of their
// own. The codes can then be multiplied as they are, and each lane applies the scales of just one
// step, to the sums. That takes fewer instructions than scaling every weight, and rounds less. An
// infinite activation gives NaNs, since its products with scale and offset cancel.
#pragma once

#include "cuda/matmul/tile_product.cuh"

namespace qmill::cuda::matvec {

/// An encoding whose weights are integer codes, times a group's scale, plus its offset.
template <class E>
concept AffineCodes = requires {
  &TileReader<E>::affine;
};

/// This lane's `ldmatrix` address for `multiply_codes`, in halves from the start of a tile.
__device__ inline int half_step_offset(int lane) { return 32 * (lane & 7) + (lane & 24); }

/// Returns the products of this lane's pair of rows with step `lane % 4` of the tile. `steps` is
/// the number of steps from the tile's start to the slab's end.
template <AffineCodes E>
__device__ __forceinline__ float2 multiply_codes(const std::byte* tile, int steps,
                                                 SharedTable table, int lane, const half* x) {
  constexpr tiled::Shape kShape = TileReader<E>::kShape;
  // A *span* is one or two fragments of a step, which have the same scale and half step.
  constexpr int kSpanCols = StepLevels<E>::kGroupCols;
  constexpr int kSpans = StepLevels<E>::kGroups;
  const auto multiply = [](float(&sums)[4], const StepFragments& a, const uint32_t(&b)[4],
                           int span) {
#pragma unroll
    for (int i = span * kSpanCols / 16; i < (span + 1) * kSpanCols / 16; ++i)
      ptx::mma_m16n8k16<half>(sums, a[i], b[2 * (i % 2)], b[2 * (i % 2) + 1]);
  };
  const TileReader<E> reader(tile, lane, table);
  uint32_t half_steps[4];
  ptx::ldmatrix_x4(half_steps, x);

  // An offset is multiplied by the sum of its span's activations, which is their product with ones.
  StepFragments ones;
#pragma unroll
  for (int i = 0; i < 4 * tiled::kStepFragments; ++i) ones[i / 4][i % 4] = half2_bits(1, 1);
  const int own_step = lane & 3;
  half2 scales[kSpans];
  float2 sums{};
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    const auto [scale, offset] = reader.affine(tile + kShape.tile_bytes(own_step), own_step,
                                               span * kSpanCols / E::kGroupValues);
    scales[span] = scale;
    float totals[4] = {};
    multiply(totals, ones, half_steps, span);
    sums.x += __low2float(offset) * totals[span * kSpanCols / 32];
    sums.y += __high2float(offset) * totals[span * kSpanCols / 32];
  }

  float products[kSpans][4] = {};
#pragma unroll
  for (int step = 0; step < tiled::kTileSteps; ++step) {
    if (kShape.short_tiles && step > 0 && step == steps) break;
    uint32_t b[4];  // The columns of other steps are zeros, so that all steps share their sums.
#pragma unroll
    for (int i = 0; i < 4; ++i) b[i] = lane >> 3 == step ? half_steps[i] : 0;
    StepFragments codes;
    reader.read_codes(tile + kShape.tile_bytes(step), codes);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) multiply(products[span], codes, b, span);
  }

#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    sums.x += __low2float(scales[span]) * products[span][span * kSpanCols / 32];
    sums.y += __high2float(scales[span]) * products[span][2 + span * kSpanCols / 32];
  }
  return !kShape.short_tiles || own_step < steps ? sums : float2{};
}

}  // namespace qmill::cuda::matvec
