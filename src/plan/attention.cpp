#include "plan/attention.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/require.h"
#include "plan/attention_work.h"

namespace qmill {
namespace {

constexpr int kMaxWgmmaDim = 128;

int grid_size(int64_t blocks) {
  require(blocks <= std::numeric_limits<int>::max() / 2, "self_attention: the batch needs ", blocks,
          " blocks, which is more than one launch holds");
  return static_cast<int>(blocks);
}

PrefillPath choose_path(PrefillPath path, int head_dim, const DeviceInfo& device) {
  if (path == PrefillPath::kAuto) {
    return device.hopper && head_dim <= kMaxWgmmaDim ? PrefillPath::kWgmma : PrefillPath::kMma;
  }
  if (path == PrefillPath::kWgmma) {
    require(device.hopper, "self_attention: the wgmma path needs a Hopper GPU and an sm_90a build");
    require(head_dim <= kMaxWgmmaDim, "self_attention: head_dim is ", head_dim,
            ", and the wgmma path takes at most ", kMaxWgmmaDim);
  }
  return path;
}

}  // namespace

AttentionPlan plan_attention(const AttentionShape& shape, PrefillPath path,
                             const DeviceInfo& device) {
  const int group = shape.heads / shape.kv_heads;
  AttentionPlan plan;
  plan.padded_dim = std::max<int>(64, std::bit_ceil<unsigned>(shape.head_dim));
  plan.prefill = choose_path(path, shape.head_dim, device);

  // Only the device knows whether a ragged batch has sequences of one token, unless it has just
  // one.
  if (!shape.ragged || shape.sequences > 1 || shape.tokens == 1) {
    plan.decode_units =
        grid_size(int64_t{shape.sequences} * shape.kv_heads * ceil_div(group, kDecodeHeads));
    // One block keeps enough reads in flight for its multiprocessor's share of the bandwidth.
    plan.max_splits = std::max(1, device.multiprocessors / std::max(1, plan.decode_units));
  }
  plan.queries_offset = round_up<size_t>(
      device.multiprocessors * kDecodeHeads * decode_partial_bytes(plan.padded_dim), 256);
  plan.workspace_bytes = plan.queries_offset;

  if (shape.ragged) {
    const QueryTiling tiling{shape.kv_heads, group, prefill_tile_rows(plan.padded_dim)};
    plan.tile_slots = grid_size(tiling.slots(shape.sequences, shape.tokens));
    plan.prefill_blocks = plan.prefill == PrefillPath::kWgmma
                              ? std::min(plan.tile_slots, device.multiprocessors)
                              : plan.tile_slots;
    plan.workspace_bytes +=
        sizeof(uint16_t) * shape.tokens * shape.heads * cache_row_width(shape.head_dim);
  }
  return plan;
}

std::string describe(const AttentionPlan& plan) {
  std::string text = concat("head size ", plan.padded_dim);
  if (plan.tile_slots > 0) {
    text += concat(", prefill by ", plan.prefill == PrefillPath::kWgmma ? "wgmma" : "mma", " in ",
                   plan.prefill_blocks, " blocks");
  }
  if (plan.decode_units > 0) {
    text += concat(", decode in ", plan.decode_units, " x ", plan.max_splits, " blocks");
  }
  return text;
}

}  // namespace qmill
