// The epilogue of a matrix-vector block, which adds up the pieces' sums and stores the results. It
// is on the critical path, so all that does not depend on the sums is computed beforehand.
#pragma once

#include "args/experts.h"
#include "cuda/matmul/matvec_block.cuh"
#include "cuda/matmul/output.cuh"
#include "cuda/ptx/copy.cuh"

namespace qmill::cuda::matvec {

__device__ inline void describe_outputs(const Block& block) {
  const MatvecParams& p = block.p;
  if (const int index = threadIdx.x; index < block.outputs) {
    const int first = index * p.plan.summed.value(), end = first + p.plan.summed.value();
    const Strip strip = block.strip(first);
    const WeightList::Part& part = p.weights.parts[strip.part];
    const int row = part.first_row + strip.slab * kSlabRows;
    const int rows = block.is_spare ? 0 : min(part.rows - strip.slab * kSlabRows, int{kSlabRows});
    block.output(index) = {
        p.out.y + block.token * p.out.stride +
            (block.first_use + strip.use) * p.routing.use_stride + p.out.column_offset(row),
        row,
        static_cast<uint8_t>(rows),
        static_cast<uint8_t>(strip.use),
        static_cast<uint8_t>(first + first * block.slab_tiles() / p.plan.run_tiles),
        static_cast<uint8_t>(end + (end * block.slab_tiles() - 1) / p.plan.run_tiles)};
    if (p.out.bias != nullptr) ptx::prefetch_l2(p.out.bias + row);
  }
}

__device__ inline void clear_pieces(const Block& block) {
  if (const int number = kThreads - 1 - threadIdx.x; number < block.piece_numbers()) {
#pragma unroll
    for (int i = 0; i < tiled::kRowPairs / 2; ++i)
      reinterpret_cast<float4*>(block.partial_sums(number))[i] = {};
  }
}

/// Starts the reads of each strip's row scales and bias, once the block's experts are known.
__device__ inline void fetch_row_data(const Block& block) {
  const MatvecParams& p = block.p;
  const int index = kThreads - 1 - threadIdx.x;
  if (index >= block.strips()) return;
  const Strip strip = block.strip(index);
  const int expert = block.has_experts() ? max(block.choices().ids[strip.use], 0) : 0;
  const int row = strip.slab * kSlabRows;
  const float* const scales =
      p.weights.parts[strip.part].row_scales + expert * (p.routing.expert_bytes >> 2) + row;
#pragma unroll
  for (int i = 0; i < kSlabRows; i += 4) ptx::cp_async(block.row_scales(index) + i / 2, scales + i);
  if (block.has_experts() && p.bias.rank > 0) ptx::prefetch_l2(row_of<float>(p.bias, expert) + row);
}

/// An expert's biases for the pair of rows from `row` on, of which `rows` exist.
__device__ inline float2 pair_bias(const Block& block, int use, int row, int rows) {
  const int id = block.choices().ids[use];
  return {rows > 0 ? expert_bias(block.p.bias, id, row) : 0,
          rows > 1 ? expert_bias(block.p.bias, id, row + 1) : 0};
}

/// A warp finishes 16 rows at a time. Four lanes share the pieces of each pair of rows.
class Finisher {
 public:
  __device__ Finisher(const Block& block, int warp, int lane)
      : block_(block),
        p_(block.p),
        index_(warp),
        pair_(lane / kShares),
        share_(lane % kShares),
        output_(block.output(min(warp, block.outputs - 1))) {}

  /// Stores the results. The pieces' sums must be complete.
  __device__ void run() {
#pragma unroll 1
    for (; index_ < block_.outputs; output_ = block_.output(index_)) {
      float2 scales{1, 1};
      float factor = 1;
      if (!block_.is_sum()) {
        scales = block_.row_scales(index_)[pair_];
        factor = block_.choices().factors[output_.use];
      }
      float2 sums = add_pieces();
      sums = {sums.x * factor * scales.x, sums.y * factor * scales.y};
      std::byte* const y = output_.y + 2 * pair_ * p_.out.row_bytes;
      p_.store != Store::kAny ? store_at_once(y, sums) : store_any(y, sums);
      if ((index_ += kWarps) >= block_.outputs) return;
    }
  }

 private:
  static constexpr int kShares = kLanes / tiled::kRowPairs;
  using Store = MatvecParams::Store;

  __device__ int rows() const { return output_.rows - 2 * pair_; }
  __device__ int row() const { return output_.row + 2 * pair_; }

  __device__ static float2 over_shares(float2 own) {
    return {warp_sum<kShares>(own.x), warp_sum<kShares>(own.y)};
  }

  __device__ float2 add_pieces() const {
    constexpr int kAtOnce = 3;
    float2 sums{};
    int first = output_.first_piece;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int number = first + i * kShares + share_;
        const float2 own =
            number < output_.end_piece ? block_.partial_sums(number)[pair_] : float2{};
        sums = {sums.x + own.x, sums.y + own.y};
      }
    } while ((first += kAtOnce * kShares) < output_.end_piece);
    return over_shares(sums);
  }

  /// The common epilogues, with predicated stores. A branch would cost as much as several
  /// instructions.
  __device__ void store_at_once(std::byte* y, float2 sums) const {
    const Output& out = p_.out;
    const float gated = Gate(out.gate)(sums.x, sums.y);
    if (out.gate != Activation::kNone) sums.x = gated;
    const uint32_t narrow =
        out.dtype == DType::kF16 ? narrow_pair<half>(sums) : narrow_pair<nv_bfloat16>(sums);
    const bool own = share_ == 0 && rows() > 0;
    ptx::red_add_if(own && p_.store == Store::kAddFloats, reinterpret_cast<float*>(y), sums);
    ptx::st_if(own && p_.store == Store::kEightBytes, y, sums);
    ptx::st_if(own && p_.store == Store::kFourBytes, y,
               out.dtype == DType::kF32 ? __float_as_uint(sums.x) : narrow);
    ptx::st_if(own && p_.store == Store::kTwoBytes, y, static_cast<uint16_t>(narrow));
  }

  __device__ void store_any(std::byte* y, float2 sums) const {
    if (block_.is_sum() && p_.bias.rank > 0) {
      float2 biases{};
#pragma unroll 1
      for (int use = share_; use < p_.plan.uses; use += kShares) {
        const float2 bias = pair_bias(block_, use, row(), rows());
        const float weight = block_.choices().factors[use];
        biases = {fmaf(weight, bias.x, biases.x), fmaf(weight, bias.y, biases.y)};
      }
      biases = over_shares(biases);
      sums = {sums.x + biases.x, sums.y + biases.y};
    } else if (p_.swiglu) {
      const float2 bias = pair_bias(block_, output_.use, row(), rows());
      const auto [gate, up] = plain_operands(*p_.swiglu, sums.x + bias.x, sums.y + bias.y);
      sums = {gate, up};
    }
    PairResult results[] = {{sums, y}};
    const int tokens = share_ == 0 ? 1 : 0;
    apply_bias_and_gate(p_.out, row(), rows(), 0, tokens, results);
    store_row_pair(p_.out, rows(), tokens, results);
  }

  const Block& block_;
  const MatvecParams& p_;
  int index_;
  int pair_;
  int share_;
  SlabOutput output_;
};

}  // namespace qmill::cuda::matvec
