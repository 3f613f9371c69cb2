// How the int8 kernel splits a product.
#pragma once

#include "formats/int8_rows.h"
#include "plan/device_info.h"
#include "plan/matmul_tiles.h"

namespace qmill {

struct Int8Plan : TilePlan {
  static constexpr int kTileTokens = 64;
  static constexpr int kMaxBlocksPerMultiprocessor = 2;

  int codebook_offset;  ///< The codebook follows the stages in shared memory.
  int shared_bytes;
};

/// A block's shared memory for one layout: each stage's activations, then each slab's stages.
struct Int8Stages {
  constexpr Int8Stages(tiled::Shape layout, bool dense, bool turing)
      : count(turing  ? 1
              : dense ? 2
                      : tiled::kTileSteps),
        token_bytes(dense ? 2 * tiled::kStepCols : static_cast<int>(sizeof(tiled::Int8Record))),
        token_pitch(token_bytes + (dense ? 16 : 0)),
        activation_bytes(count * Int8Plan::kTileTokens * token_pitch),
        slab_bytes(layout.tile_bytes(count)) {}

  int count;
  int token_bytes;  ///< One token's activations for one step.
  int token_pitch;  ///< An odd multiple of 16, which keeps an `ldmatrix` free of bank conflicts.
  int activation_bytes;
  int slab_bytes;
};

/// The weights of `shape` have one format.
Int8Plan plan_int8(const MatmulShape& shape, const DeviceInfo& device);

}  // namespace qmill
