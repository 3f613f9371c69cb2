// What the three kernels of the gated delta rule share.
//
// A long sequence goes through tensor cores in chunks of 64 tokens. Let S be the state before a
// chunk, G[i] the decay from there to token i, and the rows of Q and K be normalized. The rows of
// U, which are the updates beta (v - S^T k), solve a triangular system:
//
//     A[i, j] = beta[i] (k[i] . k[j]) G[i] / G[j]  for j < i
//     P[i, j] =         (q[i] . k[j]) G[i] / G[j]  for j <= i
//     U       = (I + A)^-1 diag(beta) (V - diag(G) K S)
//     out     = diag(G) Q S + P U
//     next S  = G[63] S + K^T diag(G[63] / G) U
//
// `prepare_chunks` computes all that does not depend on S, for every chunk at once, and
// `scan_chunks` then carries S through them. `step_tokens` takes short sequences and drafts.
#pragma once

#include <cstdint>

#include "args/recurrence.h"
#include "cuda/device_context.h"
#include "qmill/recurrence.h"

namespace qmill::cuda::delta {

using recurrence::GatedDeltaRule;
using recurrence::Sequence;

inline constexpr int kHeadDim = GatedDeltaRuleArgs::kMaxHeadDim;
inline constexpr int kChunkTokens = 64;
/// Up to this length, a sequence goes token by token.
inline constexpr int kMostSteppedTokens = 16;
/// The widest convolution that `step_tokens` can take on.
inline constexpr int kMostFusedTaps = 4;

/// A chunk's lower triangular matrices are made of 16 x 16 blocks, numbered row after row.
constexpr int block_number(int row, int col) { return row * (row + 1) / 2 + col; }
inline constexpr int kBlockRows = kChunkTokens / 16;
inline constexpr int kTriangleBlocks = block_number(kBlockRows, 0);

/// The factors of a chunk's tokens. They include the l2 norms, so q and k need no rounding.
struct alignas(16) ChunkScales {
  /// For fp16, the power of two that gives k a norm near 1. In the formulas of the next members, k
  /// includes this factor.
  float key_gain[kChunkTokens];
  float key_read[kChunkTokens];    ///< G / |k|.
  float query_read[kChunkTokens];  ///< G / (|q| sqrt(key_dim)).
  float key_write[kChunkTokens];   ///< G[63] / (G |k|).
  float decay;                     ///< G[63].
};

/// What `prepare_chunks` computes for one chunk of one value head. Each 16 x 16 block has the
/// inputs' type, and is stored as an mma's A operand: [register][lane].
struct alignas(128) ChunkRecord {
  using Triangle = uint32_t[kTriangleBlocks][4][32];

  Triangle inverse;  ///< (I + A)^-1 diag(beta).
  Triangle scores;   ///< P.
  ChunkScales scales;
};

/// The work of `scan_chunks`, whose items are the value heads of the long sequences.
struct Queue {
  int items;
  int taken;
};

struct Params {
  GatedDeltaRule op;
  ChunkRecord* records = nullptr;  ///< [chunk places, value heads]. Null if nothing is chunked.
  Queue* queue = nullptr;
  int* long_sequences = nullptr;

  /// How many of a sequence's first tokens go in chunks.
  constexpr int chunked_tokens(const Sequence& sequence) const {
    if (records == nullptr || sequence.slot < 0) return 0;
    const int kept = op.batch.kept(sequence);
    return kept > kMostSteppedTokens ? kept : 0;
  }

  constexpr ChunkRecord& record(int place, int head) const {
    return records[int64_t{place} * op.value_heads + head];
  }
};

void prepare_chunks(const DeviceContext& ctx, const Params& p);
void scan_chunks(const DeviceContext& ctx, const Params& p);
/// With `conv`, the kernel first computes q, k and v by that convolution.
void step_tokens(const DeviceContext& ctx, const Params& p,
                 const recurrence::CausalConv* conv = nullptr);

}  // namespace qmill::cuda::delta
