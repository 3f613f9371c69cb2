#include "cuda/matmul/matvec.h"

#include <algorithm>
#include <limits>

#include "cuda/overlap.h"

namespace qmill::cuda {
namespace {

MatvecParams::Store store_of(const MatvecParams& p) {
  using enum MatvecParams::Store;
  const Output& out = p.out;
  if (out.bias != nullptr || p.bias.present() || p.swiglu) return kAny;
  if (!out.paired && out.gate == Activation::kNone) return kAny;
  if (out.accumulate) return out.paired && out.dtype == DType::kF32 ? kAddFloats : kAny;
  if (out.row_bytes == 1) return kTwoBytes;
  return out.row_bytes == 2 ? kFourBytes : kEightBytes;
}

}  // namespace

NextWeight::NextWeight(const Weight* weight) {
  if (weight == nullptr || weight->rows == 0) return;
  const WeightList list({weight, 1}, tiled::kSlabRows);
  data = list.parts[0].slabs;
  slab_bytes = list.parts[0].slab_bytes;
  slabs = Divisor(list.groups);
  constexpr int64_t kMost = std::numeric_limits<int>::max() / 2;
  chunks = static_cast<int>(std::min(slab_bytes / kChunkBytes * list.groups, kMost));
}

void launch_matvec(const DeviceContext& ctx, MatvecParams params) {
  params.store = store_of(params);
  // Prefetching in turns helps only a kernel that starts while the previous one still runs.
  if (!ctx.overlap().follows_an_op(ctx.stream())) params.plan.turns = 0;
  launch_matvec_kernel(ctx, params);
}

}  // namespace qmill::cuda
