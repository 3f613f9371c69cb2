// Chooses the GPU kernel for a product, and how it splits the work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <span>

#include "formats/tiled/shape.h"
#include "plan/device_info.h"
#include "plan/tile_schedule.h"
#include "qmill/matmul.h"

namespace qmill {

struct MatmulShape {
  int64_t tokens;
  int64_t cols;
  std::span<const Weight> weights;  ///< Only their formats and rows count.
};

/// For few tokens. A block holds all columns of its tokens, and takes every `blocks`-th slab.
struct StreamPlan {
  static constexpr int kMaxTokens = 8;  ///< The width of an mma.
  static constexpr int kMaxWarps = 16;
  /// Added to a row of activations, so that the rows of an `ldmatrix` lie in different banks.
  static constexpr int kRowPadding = 8;

  int blocks;
  int token_groups;  ///< Each has `blocks` blocks of its own.
  int group_tokens;
  int warps;
  int slots;  ///< The tiles that each warp has in flight.
  int slot_bytes;

  /// Where the parts of a block's shared memory start. The slots come first.
  struct Offsets {
    int activations;
    int tile_scales;
    int tile_squares;
    int partial_sums;
    int row_scales;
    int barriers;
    int end;
  } shared;
};

/// For many tokens. A block computes `kPanelRows` rows by `tile_tokens` tokens at a time; the
/// blocks of a cluster take neighbouring panels and share their activations.
struct WgmmaPlan {
  static constexpr int kPanelSlabs = 8;
  static constexpr int kPanelRows = kPanelSlabs * tiled::kSlabRows;
  static constexpr int kMinTileTokens = 16;
  static constexpr int kMaxTileTokens = 256;
  static constexpr int kMaxStages = 16;
  /// The barriers, and room to align the stages to the swizzle's 1024 bytes.
  static constexpr int kExtraSharedBytes = 4 * kMaxStages * 8 + 1024;

  /// Whether a block keeps to half a multiprocessor, so that the next kernel can start beside it.
  static constexpr bool shares_multiprocessor(tiled::Shape shape, int tile_tokens) {
    return tile_tokens <= 64 && stage_steps(shape) == tiled::kTileSteps;
  }

  /// How many steps of each slab a stage of weights holds: a tile, unless that is very large.
  static constexpr int stage_steps(tiled::Shape shape) {
    int steps = tiled::kTileSteps;
    while (shape.tile_bytes(steps) > 4608) steps /= 2;
    return steps;
  }

  int tile_tokens;
  int cluster;
  TileSchedule schedule;  ///< Its workers are clusters, and its units tiles of the weights.
  int weight_stages;
  int weight_stage_bytes;
  int activation_stages;

  constexpr int activation_stage_bytes() const { return tile_tokens * tiled::kStepCols * 2; }
  constexpr int shared_bytes() const {
    return weight_stages * weight_stage_bytes + activation_stages * activation_stage_bytes() +
           kExtraSharedBytes;
  }
};

/// Where a wgmma product keeps its scratch. It also serves any plan for fewer tokens.
struct WgmmaWorkspace {
  WgmmaWorkspace(const MatmulShape& shape, const DeviceInfo& device);

  int64_t activation_stride;  ///< Of the fp16 activations, which come first, in elements.
  size_t token_scales;
  size_t partial_sums;
  size_t bytes;
};

/// The streaming kernel's plan, or none if the product should take the wgmma kernel. `shape` is not
/// empty. Throws `InvalidArgument` if `path` cannot compute it on `device`.
std::optional<StreamPlan> plan_stream(const MatmulShape& shape, MatmulPath path,
                                      const DeviceInfo& device);

/// The weights of `shape` have one format.
WgmmaPlan plan_wgmma(const MatmulShape& shape, const DeviceInfo& device);

std::ostream& operator<<(std::ostream& out, const StreamPlan& plan);
std::ostream& operator<<(std::ostream& out, const WgmmaPlan& plan);

}  // namespace qmill
