// The transposes of context-parallel (Ulysses) attention. Each rank holds a piece of every
// sequence, and attends over the whole sequences with a share of the heads:
//
//   scatter_heads, all-to-all, join_sequences, attention, cut_sequences, all-to-all, gather_heads
//
// The caller runs each all-to-all, on the leading axis. To decode, split the batch over the ranks,
// and leave out `join_sequences` and `cut_sequences`.
//
// All four copy bit for bit. x and y have one type, which may be any, a contiguous last axis and
// any other strides. They do not overlap.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "qmill/context.h"
#include "qmill/tensor.h"

namespace qmill {

/// Between [tokens, heads, dim] and a slab for each rank, [ranks, tokens, share, dim].
///
/// If `ranks` divides `heads`, slab r has the `share = heads / ranks` heads from `r * share`.
/// `scatter_heads` also takes KV heads whose count divides `ranks`: then `share` is 1, and slab r
/// has head `r / (ranks / heads)`. For fused rows, pass their slices of Q, K and V in turn.
struct HeadExchangeArgs {
  TensorView x{};
  TensorView y{};
  /// Optional [tokens, share, dim]. It takes the place of slab `rank`, which is not touched. If it
  /// is that slab of the all-to-all's other buffer, a rank need send nothing to itself.
  TensorView own{};
  int rank = 0;
};

/// y has the slabs.
void scatter_heads(Context& ctx, const HeadExchangeArgs& args);
/// x has the slabs.
void gather_heads(Context& ctx, const HeadExchangeArgs& args);

/// Between all ranks' pieces, [ranks, tokens, heads, dim], and whole sequences that lie end to end,
/// [rows, heads, dim].
struct SequenceExchangeArgs {
  TensorView x{};
  TensorView y{};
  /// i32 [ranks, tokens]: the row of each of the pieces' tokens, all different, as from
  /// `piece_rows`. One that is out of range, such as -1, marks padding.
  TensorView rows{};
};

/// x has the pieces, whose padding may hold anything.
void join_sequences(Context& ctx, const SequenceExchangeArgs& args);
/// y has the pieces, whose padding becomes zeros.
void cut_sequences(Context& ctx, const SequenceExchangeArgs& args);

/// `SequenceExchangeArgs::rows`, for the caller to copy to the device, where each sequence is
/// padded to a multiple of `ranks` and cut evenly, and rank r holds piece r of each in turn.
std::vector<int32_t> piece_rows(std::span<const int32_t> lengths, int ranks);

}  // namespace qmill
