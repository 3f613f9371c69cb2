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
/// The least head size for which kernels support score tables. The tile kernels for smaller heads
/// run more warps, and have no registers left for them.
inline constexpr int kMinTableDim = 128;
inline constexpr int kScalarRows = 4;

/// With heads of 64 the softmax takes longer than the products, so a third warpgroup of 64 rows
/// keeps the tensor cores busy.
constexpr int wgmma_rows(int padded_dim) { return padded_dim == 64 ? 192 : 128; }
constexpr int wgmma_step_keys(int padded_dim) { return std::min(128 * 128 / padded_dim, 128); }
constexpr int mma_rows(int padded_dim) { return padded_dim <= 128 ? 128 : 64; }
/// On Turing, a tile of keys or values has 8 KB.
constexpr int mma_step_keys(int padded_dim, bool turing) {
  return turing ? kPageTokens * 64 / padded_dim : kPageTokens;
}

/// The kernel for tiles of queries.
enum class TileKernel : uint8_t { kNone, kScalar, kMma, kWgmma };

/// A relay is stream-k for attention: it cuts some equally long tiles along their keys, so that the
/// last wave leaves no block idle. A block starts with the newest keys of a cut tile, and passes
/// its softmax state and sums to the next block. That block takes the remaining keys as its last
/// work.
struct RelayPlan {
  /// One thread compares the sequences' lengths, so a relay is only for batches up to this size.
  static constexpr int kMaxSequences = 32;

  TileSchedule schedule;  ///< Counts in steps of keys, as if each sequence filled its tensor.
  int steps = 0;          ///< 0 without a relay.

  /// Whether the key lengths, which only the device knows, suit the relay: they must be equal, and
  /// fill more than half of the tensor.
  constexpr bool applies(const Batch& batch) const {
    if (steps == 0 || batch.keys.lengths == nullptr) return steps > 0;
    const int length = batch.keys.lengths[0];
    bool equal = length > batch.keys.limit / 2;
    for (int i = 1; i < batch.sequences; ++i) equal &= batch.keys.lengths[i] == length;
    return equal;
  }
};

/// What a relay passes on for one row: its sums, and the softmax state of its four lanes.
constexpr size_t relay_row_bytes(int channels) { return (channels + 8) * sizeof(float); }

struct Plan {
  /// The head size that the kernels are built for. The mma kernel takes larger heads in slices.
  int padded_dim = 0;
  /// The type of the queries and of the tiles of keys and values.
  DType operand_type = DType::kF16;

  bool turing = false;        ///< As in `DeviceInfo`.
  bool small_blocks = false;  ///< As `DecodeShape::small`.

  DecodeSplit decode;    ///< It has no units if the tile kernel takes every sequence.
  DecodeSplit prefixes;  ///< The split of the prefix pass. It has no units without one.

  TileKernel tile_kernel = TileKernel::kNone;
  QueryTiling tiling{};
  int tile_blocks = 0;
  int tile_cluster = 1;  ///< The blocks that share a tile and the loads of its keys.
  RelayPlan relay;

  constexpr int tile_clusters() const { return tile_blocks / tile_cluster; }
  constexpr DecodeShape decode_shape() const {
    return {
        .dim = padded_dim, .wide = decode.max_tokens > 1, .turing = turing, .small = small_blocks};
  }
};

/// Throws if `path` cannot serve this problem or device.
Plan plan_attention(const Problem& problem, AttentionPath path, const DeviceInfo& device);

std::string describe(const Plan& plan);

/// The workspace holds the decode blocks' partial results, and then the prepared queries of
/// `self_attention`. With shared prefixes, the prefix pass's partial results and its output take
/// the queries' place. A relay needs none of these, and uses the whole workspace.
struct WorkspaceLayout {
  size_t queries_offset = 0;
  size_t prefix_partials_offset = 0;
  size_t prefix_results_offset = 0;
  size_t bytes = 0;

  /// Depends on shapes, types and the mask's options, and on no pointer or length.
  static WorkspaceLayout of(const Problem& problem, const DeviceInfo& device);
};

}  // namespace qmill::attn
