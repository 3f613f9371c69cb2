#include "ops/stored_weight.h"

#include "base/require.h"
#include "cpu/weights/weights.h"
#include "cuda/weights/weights.h"
#include "formats/list.h"
#include "runtime/dispatch.h"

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
  return dispatch(
      blocks.device, [&] { return cpu::packed_bytes(blocks); },
      [&](auto) { return cuda::packed_bytes(blocks); });
}

void StoredWeight::pack(Context& ctx, std::span<const std::byte* const> sources,
                        std::vector<float> outer_scales) const {
  if (blocks.rows == 0) return;
  outer_scales.resize(blocks.rows * count_outer_scales(blocks.format, blocks.cols), 1);
  const float* scales = outer_scales.data();
  dispatch(
      ctx, [&](auto& pool) { cpu::pack_weight(pool, sources, scales, blocks); },
      [&](auto& gpu) { cuda::pack_weight(gpu, sources, scales, blocks, parallel_for(ctx)); });
}

std::vector<float> StoredWeight::unpack(Context& ctx, std::byte* destination) const {
  if (blocks.rows == 0) return {};
  std::vector<float> scales(blocks.rows * count_outer_scales(blocks.format, blocks.cols));
  dispatch(
      ctx, [&](auto& pool) { cpu::unpack_weight(pool, blocks, destination, scales.data()); },
      [&](auto& gpu) {
        cuda::unpack_weight(gpu, blocks, destination, scales.data(), parallel_for(ctx));
      });
  return scales;
}

}  // namespace qmill
