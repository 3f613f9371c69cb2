// Sorts a product's slots by expert, and cuts each expert's slots into tiles. One block counts the
// slots, takes a prefix sum and writes the list of tiles. The widest tiles come first, so that
// workers that take them round-robin get equal work.
//
// The order within an expert, and among narrower tiles, depends on timing. The results do not,
// because the tensor cores compute each of their columns in the same way.

#include <cub/block/block_scan.cuh>

#include "args/experts.h"
#include "cuda/launch.cuh"
#include "cuda/matmul/group.h"
#include "cuda/ptx/sync.cuh"
#include "plan/matmul_tiles.h"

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

/// The tiles that an expert's slots fill: some of the full width, and at most one narrower.
struct ExpertTiles {
  __device__ ExpertTiles(const GroupParams& p, int slots) {
    const int steps = (slots + p.step_tokens.value() - 1) / p.step_tokens;
    wide = steps / p.tile_steps;
    narrow_steps = steps % p.tile_steps;
  }

  int wide;
  int narrow_steps;
};

/// How many narrow tiles have each number of steps.
using NarrowCounts = int[TilePlan::kMaxTileTokens / TilePlan::kWidthStep];

__device__ void list_tiles(const GroupParams& p, const int* counts, NarrowCounts& narrow) {
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const int first_expert = threadIdx.x * kThreadExperts;
  uint64_t before[kThreadExperts];  // Wide tiles in the high half, and rows in the low one.
  int ranks[kThreadExperts];        // Each narrow tile's index among those of its width.
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    const int count = counts[first_expert + i];
    const ExpertTiles tiles(p, count);
    before[i] = static_cast<uint64_t>(tiles.wide) << 32 | round_up<unsigned>(count, 2);
    ranks[i] = tiles.narrow_steps > 0 ? atomicAdd(&narrow[tiles.narrow_steps], 1) : 0;
  }
  __syncthreads();
  uint64_t total;
  Scan(storage).ExclusiveSum(before, before, total);
  const auto tiles_wider_than = [&](int steps) {
    int tiles = static_cast<int>(total >> 32);
    while (++steps < p.tile_steps.value()) tiles += narrow[steps];
    return tiles;
  };
  if (threadIdx.x == 0) *p.groups.tile_count = tiles_wider_than(0);
  const int tile_tokens = p.tile_steps.value() * p.step_tokens.value();
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    const int expert = first_expert + i;
    if (expert >= p.routing.experts) break;
    const int start = static_cast<int>(before[i]);
    p.groups.starts[expert] = start;
    const ExpertTiles tiles(p, counts[expert]);
    for (int tile = 0, done = 0; done < counts[expert]; ++tile, done += tile_tokens) {
      const int place = tile < tiles.wide ? static_cast<int>(before[i] >> 32) + tile
                                          : tiles_wider_than(tiles.narrow_steps) + ranks[i];
      p.groups.tiles[place] = {start + done, min(counts[expert] - done, tile_tokens), expert};
    }
  }
}

__global__ void __launch_bounds__(kThreads) group_slots(const __grid_constant__ GroupParams p) {
  __shared__ int counts[kMaxExperts];
  __shared__ NarrowCounts narrow;
  ptx::griddep_launch_dependents();
  if (threadIdx.x < std::size(narrow)) narrow[threadIdx.x] = 0;
  for (int expert = threadIdx.x; expert < kMaxExperts; expert += kThreads) counts[expert] = 0;
  __syncthreads();
  ptx::griddep_wait();
  rank_slots(p, counts);
  __syncthreads();
  list_tiles(p, counts, narrow);
}

}  // namespace

void launch_group_slots(const DeviceContext& ctx, const GroupParams& params) {
  launch(ctx, group_slots, {dim3(1), dim3(kThreads)}, params);
}

}  // namespace qmill::cuda
