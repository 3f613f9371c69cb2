// The epilogue of a streaming block, which adds up its partial sums and stores the results. It is
// on the critical path, so all that does not depend on the sums is computed beforehand.
#pragma once

#include "cuda/matmul/output.cuh"
#include "cuda/matmul/stream_block.cuh"

namespace qmill::cuda::stream {

__device__ inline void describe_slabs(const Block& block) {
  const StreamProduct& p = block.p;
  for (int slab = threadIdx.x; slab < block.slabs; slab += kThreads) {
    const auto [part, index] = block.slab(slab);
    const int row = index * kSlabRows;
    block.output(slab) = {slab * block.tiles() / p.plan.warp_tiles,
                          ((slab + 1) * block.tiles() - 1) / p.plan.warp_tiles,
                          part.first_row + row, block.is_spare ? 0 : part.rows - row};
    const float* const scales = part.row_scales + row;
#pragma unroll
    for (int i = 0; i < kSlabRows; i += 4) ptx::cp_async(block.row_scales(slab) + i, scales + i);
  }
}

__device__ inline void open_inbox(const Block& block) {
  if (Inbox& inbox = block.inbox(); threadIdx.x == 0) {
    const int slabs = (block.slabs + 1 - block.rank) / 2;
    ptx::mbarrier_init(&inbox.squares_here, 1);
    ptx::mbarrier_init(&inbox.sums_here, 1);
    ptx::mbarrier_arrive_expect_tx(&inbox.squares_here, block.width * sizeof(double));
    ptx::mbarrier_arrive_expect_tx(&inbox.sums_here,
                                   slabs * round_up(block.tokens, 2) * kSlabRows * sizeof(float));
    ptx::fence_mbarrier_init();
  }
  ptx::cluster_arrive_relaxed();
}

__device__ inline float4 plus(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

/// A thread finishes two rows of a slab, for two neighbouring tokens of each eight. In a pair,
/// every other warp takes the slabs that the other block finishes, and only sends their sums there.
template <int Octets>
class Finisher {
 public:
  __device__ Finisher(const Block& block, int warp, int lane)
      : block_(block),
        p_(block.p),
        owner_(warp & block.pair_bits()),
        pair_(lane % tiled::kRowPairs),
        next_((warp >> block.pair_bits()) * kWarpDuos + lane / tiled::kRowPairs) {
    take_next();
  }

  /// Stores the results. The partial sums must be complete.
  __device__ void run() {
#pragma unroll 1
    for (; slab_ < block_.slabs; take_next()) {
      if (!has(0)) continue;
      float4 sums[Octets] = {};
      add(sums, block_.slab_sums(slab_));
#pragma unroll 2
      for (int warp = output_.first_warp; warp < output_.end_warp; ++warp)
        add(sums, block_.warp_sums(warp));
      if (block_.paired()) {
        if (owner_ != block_.rank) {
          send(sums);
          continue;
        }
        ptx::mbarrier_wait(&block_.inbox().sums_here, 0);
        add(sums, block_.received_sums(slab_));
      }
      store(sums);
    }
  }

 private:
  static constexpr int kWarpDuos = kLanes / tiled::kRowPairs;

  __device__ void take_next() {
    const StreamPlan& plan = p_.plan;
    slab_ = (next_ >> plan.duo_bits << block_.pair_bits()) + owner_;
    duo_ = next_ & ((1 << plan.duo_bits) - 1);
    next_ += kWarps * kWarpDuos >> block_.pair_bits();
    if (slab_ >= block_.slabs) return;
    output_ = block_.output(slab_);
    row_scales_ = reinterpret_cast<const float2*>(block_.row_scales(slab_))[pair_];
    y_ = p_.out.y + token() * p_.out.stride + p_.out.column_offset(row());
  }

  __device__ int token() const { return block_.first_token + 2 * duo_; }
  __device__ int row() const { return output_.row + 2 * pair_; }
  __device__ bool has(int octet) const { return 8 * octet + 2 * duo_ < block_.tokens; }
  __device__ int place(int octet) const { return (4 * octet + duo_) * tiled::kRowPairs + pair_; }

  __device__ void add(float4 (&sums)[Octets], const float4* partial) const {
#pragma unroll
    for (int i = 0; i < Octets; ++i) {
      if (i == 0 || has(i)) sums[i] = plus(sums[i], partial[place(i)]);
    }
  }

  __device__ void send(const float4 (&sums)[Octets]) const {
    float4* const received = block_.received_sums(slab_);
#pragma unroll
    for (int i = 0; i < Octets; ++i) {
      if (i == 0 || has(i))
        ptx::st_async(received + place(i), sums[i], &block_.inbox().sums_here, owner_);
    }
  }

  __device__ void store(const float4 (&sums)[Octets]) const {
    PairResult results[2 * Octets];
#pragma unroll
    for (int i = 0; i < Octets; ++i) {
      float2 norms{1, 1};
      if (p_.in.norm_weight != nullptr)
        norms = reinterpret_cast<const float2*>(block_.norm_factors())[4 * i + duo_];
      float4 sum{sums[i].x * norms.x * row_scales_.x, sums[i].y * norms.y * row_scales_.x,
                 sums[i].z * norms.x * row_scales_.y, sums[i].w * norms.y * row_scales_.y};
      if (Octets == 1 && p_.adapter.rank > 0) sum = plus(sum, block_.adapter_sums(slab_)[place(i)]);
      std::byte* const y = y_ + 8 * i * p_.out.stride;
      results[2 * i] = {{sum.x, sum.z}, y};
      results[2 * i + 1] = {{sum.y, sum.w}, y + p_.out.stride};
    }
    const int rows = output_.rows - 2 * pair_;
    const int tokens = block_.tokens - 2 * duo_;
    apply_bias_and_gate(p_.out, row(), rows, token(), tokens, results);
    store_row_pair(p_.out, rows, tokens, results);
  }

  const Block& block_;
  const StreamProduct& p_;
  int owner_;
  int pair_;
  int next_;
  int slab_;
  int duo_;
  SlabOutput output_{};
  float2 row_scales_{};
  std::byte* y_ = nullptr;
};

}  // namespace qmill::cuda::stream
