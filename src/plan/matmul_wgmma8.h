// When and how the wgmma kernel for 8-bit operands runs a product.
//
// Byte for byte, that kernel moves what the 16-bit one moves for half as many columns. So the two
// share their plan and their producers, for which two neighbouring columns count as one.
#pragma once

#include "plan/matmul_wgmma.h"
#include "qmill/matmul.h"

namespace qmill {

/// The columns that a stage of activations holds, and that share a scale in `kF8_E4M3_128`.
inline constexpr int kWgmma8StepCols = 2 * tiled::kStepCols;
inline constexpr int kWgmma8MinTileTokens = 128;

enum class OperandType : uint8_t {
  k16Bit,
  kFp8,          ///< The weights as they are stored.
  kInt8,         ///< The weights as they are stored.
  kRequantized,  ///< The weights are converted to int8 in each call.
};

/// The operand type that all weights of `shape` can use, within the precision that is `allowed`.
OperandType choose_operands(const MatmulShape& shape, Precision allowed, MatmulPath path,
                            const DeviceInfo& device);

/// A `ByteCodes` layout with each two columns counted as one. Two steps of the result make one tile
/// of the original, including its header.
constexpr tiled::Shape paired_shape(tiled::Shape fp8) {
  return {.header_bytes = 0, .step_bytes = fp8.tile_bytes() / 2, .short_tiles = true};
}

/// The weights of `shape` are `ByteCodes`.
WgmmaPlan plan_wgmma8(const MatmulShape& shape, const DeviceInfo& device);

}  // namespace qmill
