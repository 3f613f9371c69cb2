// Lays out the workspace, and chooses the kernels.
#include <algorithm>
#include <initializer_list>

#include "base/require.h"
#include "cuda/recurrence/delta/params.h"
#include "cuda/recurrence/recurrence.h"

namespace qmill::cuda {
namespace {

using delta::ChunkRecord;
using recurrence::GatedDeltaRule;
using recurrence::Rows;

constexpr int kPieceElements = 8;  // The chunked kernels move 16 bytes at a time.

/// The number of `ChunkRecord`s, or 0 if the shapes or the type rule out the chunked kernels.
int64_t record_count(const GatedDeltaRule& op) {
  const bool chunks = op.dtype != DType::kF32 && op.batch.rows > delta::kMostSteppedTokens &&
                      op.key_dim % kPieceElements == 0 && op.value_dim % kPieceElements == 0;
  return chunks ? op.batch.chunk_places(delta::kChunkTokens) * op.value_heads : 0;
}

bool is_aligned(const Rows& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 &&
         rows.sequence_stride % kPieceElements == 0 && rows.token_stride % kPieceElements == 0;
}

/// Whether the convolution's results are q, k and v side by side.
bool feeds(const recurrence::CausalConv& conv, const GatedDeltaRule& op) {
  const int keys = op.key_heads * op.key_dim;
  const auto starts_at = [&](const Rows& rows, int channel) {
    return rows.data == static_cast<std::byte*>(conv.out.data) + channel * size_of(conv.dtype) &&
           rows.sequence_stride == conv.out.sequence_stride &&
           rows.token_stride == conv.out.token_stride;
  };
  return conv.batch == op.batch && conv.dtype == op.dtype &&
         conv.channels == 2 * keys + op.value_heads * op.value_dim && starts_at(op.q, 0) &&
         starts_at(op.k, keys) && starts_at(op.v, 2 * keys);
}

}  // namespace

bool convolve_and_step(const DeviceContext& ctx, const recurrence::CausalConv& conv,
                       const GatedDeltaRule& op) {
  // With more blocks than multiprocessors, moving the states bounds the kernel, and a fused
  // convolution would delay that.
  const int64_t blocks = int64_t{op.batch.size} * op.value_heads;
  if (blocks == 0 || blocks > ctx.info().multiprocessors ||
      op.batch.rows > delta::kMostSteppedTokens || conv.width > delta::kMostFusedTaps ||
      !feeds(conv, op)) {
    return false;
  }
  delta::step_tokens(ctx, {op}, &conv);
  return true;
}

size_t gated_delta_rule_workspace_bytes(const GatedDeltaRule& op) {
  const int64_t records = record_count(op);
  if (records == 0) return 0;
  return records * sizeof(ChunkRecord) + sizeof(delta::Queue) + op.batch.size * sizeof(int);
}

void gated_delta_rule(const DeviceContext& ctx, const GatedDeltaRule& op, void* workspace) {
  const int64_t records = record_count(op);
  require(std::max(records, int64_t{op.batch.size} * op.value_heads) <= INT32_MAX / 2,
          "gated_delta_rule: the batch is too large for one call");
  delta::Params p{op};
  if (records > 0 && std::ranges::all_of(
                         std::initializer_list<Rows>{op.q, op.k, op.v, op.z, op.out}, is_aligned)) {
    p.records = static_cast<ChunkRecord*>(workspace);
    p.queue = reinterpret_cast<delta::Queue*>(p.records + records);
    p.long_sequences = reinterpret_cast<int*>(p.queue + 1);
    delta::prepare_chunks(ctx, p);
    delta::scan_chunks(ctx, p);
    const bool all_long =
        !op.batch.packed && op.batch.lengths == nullptr && op.batch.drafts == nullptr;
    if (all_long) return;
  }
  delta::step_tokens(ctx, p);
}

}  // namespace qmill::cuda
