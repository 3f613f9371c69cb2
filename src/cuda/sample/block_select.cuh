// Reductions and a radix selection over one block of 1024 threads. Every thread calls each of them
// and gets the result, which does not depend on how the threads are scheduled.
#pragma once

#include <cstdint>

#include "cuda/tile/floats.cuh"
#include "cuda/tile/warp.cuh"

namespace qmill::cuda {

/// Lives in shared memory.
class BlockSelect {
 public:
  static constexpr int kDigitBits = 10;
  static constexpr int kThreads = 1 << kDigitBits;  ///< One for each bin of a digit.

  __device__ uint64_t max(uint64_t value) { return warp_max(exchange(warp_max(value))); }

  __device__ float sum(float value) {
    return warp_sum(__uint_as_float(exchange(__float_as_uint(warp_sum(value)))));
  }

  /// The sum of `value` over the threads before this one.
  __device__ uint32_t sum_before(uint32_t value) {
    const unsigned lane = threadIdx.x % 32;
    uint32_t through = value;
    for (unsigned step = 1; step < 32; step *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, through, step);
      if (lane >= step) through += earlier;
    }
    const auto of_warp = static_cast<uint32_t>(exchange(__shfl_sync(kAllLanes, through, 31)));
    return ptx::redux_add(lane < threadIdx.x / 32 ? of_warp : 0) + through - value;
  }

  /// The largest key in [low, high] such that the items from it up weigh at least `target`, or
  /// `low` if there is none. `for_each(visit)` calls `visit(key)` for each of this thread's items,
  /// none of them above `high`. `target` is positive, and the weights sum to less than 2^32.
  template <class ForEach, class WeightOf>
  __device__ uint32_t threshold(uint32_t low, uint32_t high, uint32_t target, ForEach for_each,
                                WeightOf weight_of) {
    // Each round cuts [low, high] into bins from the top down, and keeps the one that holds the
    // answer. Integer weights make the order of the atomic additions irrelevant.
    while (low < high) {
      const int shift = ::max(0, 32 - __clz(high - low) - kDigitBits);
      bins_[threadIdx.x] = 0;
      __syncthreads();  // The bins are clear.
      for_each([&](uint32_t key) {
        if (key >= low && key <= high) atomicAdd(&bins_[(high - key) >> shift], weight_of(key));
      });
      __syncthreads();  // The bins are full.
      const uint32_t weight = bins_[threadIdx.x];
      const uint32_t above = sum_before(weight);
      const bool found = above < target && above + weight >= target;
      if (found) found_ = {threadIdx.x, above};
      if (!__syncthreads_or(found)) break;
      target -= found_.weight_above;
      high -= found_.bin << shift;
      low = high - ::min(high - low, (1U << shift) - 1);
    }
    return low;
  }

 private:
  /// Lane w of every warp gets the value of warp w.
  __device__ uint64_t exchange(uint64_t of_warp) {
    __syncthreads();  // The last exchange has been read.
    if (threadIdx.x % 32 == 0) of_warps_[threadIdx.x / 32] = of_warp;
    __syncthreads();
    return of_warps_[threadIdx.x % 32];
  }

  uint64_t of_warps_[kThreads / 32];
  uint32_t bins_[kThreads];
  struct {
    uint32_t bin;
    uint32_t weight_above;
  } found_;
};

}  // namespace qmill::cuda
