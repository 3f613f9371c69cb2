#include "cuda/matmul/matvec.h"

#include <algorithm>
#include <limits>

#include "args/experts.h"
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

NextWeight in_chunks(const void* data, int64_t parts, int64_t part_bytes) {
  constexpr int64_t kMost = std::numeric_limits<int>::max() / 2;
  if (parts == 0 || parts > kMost) return {};
  return {static_cast<const std::byte*>(data), part_bytes, Divisor(static_cast<int>(parts)),
          static_cast<int>(std::min(part_bytes / NextWeight::kChunkBytes * parts, kMost))};
}

}  // namespace

NextWeight next_weight(const Weight* weight) {
  if (weight == nullptr) return {};
  const WeightList list({weight, 1}, tiled::kSlabRows);
  return in_chunks(weight->data, list.groups, list.parts[0].slab_bytes);
}

NextWeight next_experts(const ExpertWeights& experts, int used) {
  return in_chunks(experts.first.data, used, static_cast<int64_t>(expert_stride(experts)));
}

void launch_matvec(const DeviceContext& ctx, MatvecParams params) {
  params.store = store_of(params);
  // A kernel that starts only when the previous one has ended has no reads of that one to spare.
  if (!ctx.overlap().follows_an_op(ctx.stream())) params.plan.turns = 0;
  launch_matvec_kernel(ctx, params);
}

}  // namespace qmill::cuda
