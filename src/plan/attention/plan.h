// Which kernels compute attention on a GPU, and how they share the work.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "base/integer.h"
#include "plan/attention/decode.h"
#include "plan/attention/tiles.h"
#include "plan/device_info.h"
#include "plan/tile_schedule.h"

namespace qmill::attn {

/// The most channels of the values that one tile computes. Wider heads take several.
inline constexpr int kMaxSliceChannels = 256;
/// The tile kernels for smaller heads run more warps, and have no registers left for score tables.
inline constexpr int kMinTableDim = 128;
inline constexpr int kScalarRows = 4;

/// With small heads the softmax takes longer than the products, and a third warpgroup fills the
/// gap.
constexpr int wgmma_rows(int padded_dim) { return padded_dim == 64 ? 192 : 128; }
constexpr int wgmma_step_keys(int padded_dim) { return std::min(128 * 128 / padded_dim, 128); }
constexpr int mma_rows(int padded_dim) { return padded_dim <= 128 ? 128 : 64; }
/// On Turing, a tile of keys or values has 8 KB.
constexpr int mma_step_keys(int padded_dim, bool turing) {
  return turing ? kPageTokens * 64 / padded_dim : kPageTokens;
}

/// The kernel for tiles of queries.
enum class TileKernel : uint8_t { kNone, kScalar, kMma, kWgmma };

/// Evens out the last wave of equally long tiles. A block takes some tile's newest keys first, and
/// passes its state on to the next block, which ends with the rest of them.
struct RelayPlan {
  /// Whether the sequences are equally long is checked one by one.
  static constexpr int kMaxSequences = 32;

  TileSchedule schedule;  ///< Its units are the steps of a sequence of the greatest length.
  int steps = 0;          ///< 0 without a relay.

  /// Whether the lengths, which only the device knows, are as planned.
  constexpr bool applies(const Batch& batch) const {
    if (steps == 0 || batch.keys.lengths == nullptr) return steps > 0;
    const int length = batch.keys.lengths[0];
    bool equal = length > batch.keys.limit / 2;
    for (int i = 1; i < batch.sequences; ++i) equal &= batch.keys.lengths[i] == length;
    return equal;
  }
};

/// The state of one row: its output, and the softmax of each of its four lanes.
constexpr size_t relay_row_bytes(int channels) { return (channels + 8) * sizeof(float); }

struct Plan {
  /// The head size that the kernels are built for. The mma kernel takes larger heads in slices.
  int padded_dim = 0;
  DType operand_type = DType::kF16;  ///< Of the queries, and of tiles of keys and values.

  bool turing = false;  ///< As in `DeviceInfo`.

  DecodeSplit decode;  ///< Without units if the tile kernel takes every sequence.

  TileKernel tile_kernel = TileKernel::kNone;
  QueryTiling tiling{};
  int tile_blocks = 0;
  RelayPlan relay;

  constexpr DecodeShape decode_shape() const {
    return {.dim = padded_dim, .wide = decode.max_tokens > 1, .turing = turing};
  }
};

/// Throws if `path` cannot serve this problem or device.
Plan plan_attention(const Problem& problem, AttentionPath path, const DeviceInfo& device);

std::string describe(const Plan& plan);

/// The workspace holds the decode blocks' partial results, then a cache's prepared queries. A
/// relay, which comes with neither, has all of it.
struct WorkspaceLayout {
  size_t queries_offset = 0;
  size_t bytes = 0;

  /// Depends on shapes, types and the mask's options, and on no pointer or length.
  static WorkspaceLayout of(const Problem& problem, const DeviceInfo& device);
};

}  // namespace qmill::attn
