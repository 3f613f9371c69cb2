#include "ops/stored_weight.h"

#include "base/require.h"
#include "cpu/weights/weights.h"
#include "cuda/weights/weights.h"
#include "formats/list.h"
#include "runtime/context_state.h"

namespace qmill {
namespace {

[[maybe_unused]] cuda::ParallelFor parallel_for(Context& ctx) {
  return [&pool = ctx.state().host_pool()](int64_t tasks, const auto& body) {
    pool.run(tasks, [&](int64_t task, int) { body(task); });
  };
}

}  // namespace

StoredWeight::StoredWeight(const Weight& weight) : blocks(weight) {
  if (!is_grouped(weight.format)) return;
  const Grouping& grouping = weight.grouping;
  reordered = grouping.reordered_cols > 0;
  blocks.format = format::zero_point_format(grouping.bits, grouping.block_cols);
  blocks.cols = reordered ? grouping.reordered_cols : weight.cols;
  row_blocks_ = blocks.cols / grouping.block_cols;
}

int32_t* StoredWeight::columns() const {
  if (!reordered) return nullptr;
  return reinterpret_cast<int32_t*>(static_cast<std::byte*>(blocks.data) + blocks_bytes());
}

size_t StoredWeight::bytes() const {
  return blocks_bytes() + (reordered ? (blocks.cols + row_blocks_) * sizeof(int32_t) : 0);
}

size_t StoredWeight::blocks_bytes() const {
  if (!blocks.device.is_cuda()) return cpu::packed_bytes(blocks);
  if constexpr (kHasCuda) return cuda::packed_bytes(blocks);
  fail<DeviceError>("cannot use ", blocks.device, ": qmill was built for the CPU alone");
}

void StoredWeight::pack(Context& ctx, std::span<const std::byte* const> sources) const {
  if (blocks.rows == 0) return;
  if (!ctx.device().is_cuda()) return cpu::pack_weight(*ctx.state().pool, sources, blocks);
  if constexpr (kHasCuda) cuda::pack_weight(*ctx.state().cuda, sources, blocks, parallel_for(ctx));
}

void StoredWeight::unpack(Context& ctx, std::byte* destination) const {
  if (blocks.rows == 0) return;
  if (!ctx.device().is_cuda()) return cpu::unpack_weight(*ctx.state().pool, blocks, destination);
  if constexpr (kHasCuda)
    cuda::unpack_weight(*ctx.state().cuda, blocks, destination, parallel_for(ctx));
}

}  // namespace qmill
