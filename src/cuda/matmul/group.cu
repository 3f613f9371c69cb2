// Sorts a product's slots by expert, and cuts each expert's into tiles. One block does it: a count,
// a prefix sum, and the list.
//
// The order within an expert depends on timing. The results do not, because the tensor cores
// compute each of their columns in the same way.

#include <cub/block/block_scan.cuh>

#include "args/experts.h"
#include "cuda/launch.cuh"
#include "cuda/matmul/group.h"
#include "cuda/ptx/sync.cuh"

namespace qmill::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kThreadExperts = kMaxExperts / kThreads;

__device__ void rank_slots(const GroupParams& p, int* counts) {
  constexpr int kInFlight = 8;
  for (int first = threadIdx.x; first < p.slots; first += kInFlight * kThreads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slot = first + i * kThreads;
      experts[i] =
          slot < p.slots ? p.routing.expert(slot / p.routing.used, slot % p.routing.used) : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (experts[i] >= 0) p.groups.ranks[first + i * kThreads] = atomicAdd(&counts[experts[i]], 1);
    }
  }
}

__device__ void list_tiles(const GroupParams& p, const int* counts) {
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const int first_expert = threadIdx.x * kThreadExperts;
  uint64_t before[kThreadExperts];  // Tiles in the high half, and rows in the low one.
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    const unsigned count = counts[first_expert + i];
    before[i] = uint64_t{ceil_div(count, p.tile_tokens)} << 32 | round_up(count, 2);
  }
  uint64_t total;
  Scan(storage).ExclusiveSum(before, before, total);
  if (threadIdx.x == 0) *p.groups.tile_count = static_cast<int>(total >> 32);
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    const int expert = first_expert + i;
    if (expert >= p.routing.experts) break;
    const int start = static_cast<int>(before[i]);
    p.groups.starts[expert] = start;
    TokenTile* tile = p.groups.tiles + (before[i] >> 32);
    for (int done = 0; done < counts[expert]; done += p.tile_tokens) {
      *tile++ = {start + done, min(counts[expert] - done, p.tile_tokens), expert};
    }
  }
}

__global__ void __launch_bounds__(kThreads) group_slots(const __grid_constant__ GroupParams p) {
  __shared__ int counts[kMaxExperts];
  ptx::griddep_launch_dependents();
  for (int expert = threadIdx.x; expert < kMaxExperts; expert += kThreads) counts[expert] = 0;
  __syncthreads();
  ptx::griddep_wait();
  rank_slots(p, counts);
  __syncthreads();
  list_tiles(p, counts);
}

}  // namespace

void launch_group_slots(const DeviceContext& ctx, const GroupParams& params) {
  launch(ctx, group_slots, {dim3(1), dim3(kThreads)}, params);
}

}  // namespace qmill::cuda
