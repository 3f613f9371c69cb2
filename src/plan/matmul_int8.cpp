#include "plan/matmul_int8.h"

#include "formats/tiled/layout.h"

namespace qmill {
namespace {

// A block's costs in clocks while it shares its multiprocessor with another, for Q4_K on an H100.
constexpr int kUnitClocks = 9500;
constexpr int kStoreClocks = 2000;
constexpr int kHandOverClocks = 2500;
constexpr int kContributorClocks = 1000;
constexpr int kStaticSharedBytes = 128;

}  // namespace

Int8Plan plan_int8(const MatmulShape& shape, const DeviceInfo& device) {
  const Format format = shape.weights[0].format;
  const tiled::Shape layout = tiled::shape_of(format);
  const Int8Stages stages(layout, !has_blocks(format), device.turing);
  const int stage_bytes = stages.activation_bytes + TilePlan::kPanelSlabs * stages.slab_bytes;
  const int shared_bytes = stage_bytes + layout.codebook_bytes;
  const int resident = shared_bytes + kStaticSharedBytes <= device.half_shared_bytes()
                           ? Int8Plan::kMaxBlocksPerMultiprocessor
                           : 1;
  return {
      plan_tiles(shape, Int8Plan::kTileTokens, 1, resident * device.multiprocessors,
                 [](int /*width*/) {
                   return TileCosts{kUnitClocks, kStoreClocks, kHandOverClocks, kContributorClocks};
                 }),
      stage_bytes, shared_bytes};
}

}  // namespace qmill
