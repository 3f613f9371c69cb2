// How a block of the wgmma kernel passes a half-done tile to the next block (see `RelayPlan`). The
// state that it passes is called a baton. The next block continues from exactly that state, so
// nothing has to be merged. Blocks are numbered by their tickets.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/ptx/sync.cuh"

namespace qmill::attn {

struct Relay : RelayPlan {
  float4* states;
  uint32_t* flags;  ///< One for each warp of each block.
  uint32_t* ticket_counter;
};

/// One thread's part of what a block passes on: its two rows' softmax, and `N` sums.
template <int Threads, int N>
class Baton {
 public:
  __device__ Baton(const Relay& relay, unsigned block)
      : state_(relay.states + block * (N / 4 + 1) * Threads + threadIdx.x),
        flag_(relay.flags + (block * Threads + threadIdx.x) / 32) {}

  __device__ void write(const OnlineSoftmax (&rows)[2]) const {
    __stcg(state_, float4{rows[0].max, rows[0].lane_sum, rows[1].max, rows[1].lane_sum});
  }

  /// Stores the sums and publishes the baton. `write` must come first.
  __device__ void pass(const float (&sums)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i += 4)
      __stcg(state_ + (i / 4 + 1) * Threads,
             float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::st_release(flag_, 1);
  }

  __device__ void take(OnlineSoftmax (&rows)[2], float (&sums)[N]) const {
    while (__any_sync(kAllLanes, ptx::ld_acquire(flag_) == 0)) {
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) *flag_ = 0;
    const float4 softmax = __ldcg(state_);
    rows[0] = {softmax.x, softmax.y};
    rows[1] = {softmax.z, softmax.w};
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 four = __ldcg(state_ + (i / 4 + 1) * Threads);
      sums[i] = four.x;
      sums[i + 1] = four.y;
      sums[i + 2] = four.z;
      sums[i + 3] = four.w;
    }
  }

 private:
  static_assert(4 * (N / 4 + 1) * sizeof(float4) == 2 * relay_row_bytes(2 * N));

  float4* state_;
  uint32_t* flag_;
};

}  // namespace qmill::attn
