// The main loop of the streaming kernel: a warp's way through its run of tiles, in any format.
#pragma once

#include "cuda/matmul/stream_block.cuh"

namespace qmill::cuda::stream {

/// Adds the products of the ring's next tiles, which are [begin, end) of a slab, to `sums`.
template <class Encoding, bool Holds, int Octets>
__device__ void multiply_tiles(const Block& block, WeightRing& ring, SharedTable table, int lane,
                               int begin, int end, float (&sums)[Octets][4]) {
  const int steps = block.p.weights.steps - block.first_tile() * kTileSteps;
  // Lanes beyond the last token repeat it; their sums are dropped.
  const half* x[Octets];
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet)
    x[octet] = block.activations(min(8 * octet + lane % 8, block.tokens - 1)) + 8 * (lane / 8);
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    float products[Octets][4] = {};
    multiply_tile<Encoding>(ring.front(), steps - tile * kTileSteps, table, lane, x,
                            tile * kTileCols, products);
    float2 scales[Octets];
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet)
      scales[octet] =
          reinterpret_cast<const float2*>(block.tile_scales(tile))[4 * octet + lane % 4];
    ring.pop<Holds>();
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = i % 2 == 0 ? scales[octet].x : scales[octet].y;
        sums[octet][i] = fmaf(products[octet][i], scale, sums[octet][i]);
      }
    }
  }
}

/// Leaves a partial sum for each slab that `run` touches.
template <int Width, bool Holds, bool OnlyF16>
__device__ __forceinline__ void multiply_run(const Block& block, WeightRing& ring, TileRun run,
                                             int warp, int lane) {
  for (const int tiles = block.tiles(); run.count > 0; run.next_piece(tiles)) {
    float sums[Width / 8][4] = {};
    const WeightList::Part& part = block.slab(run.slab).part;
    block.tables().visit(OnlyF16 ? Format::kF16 : part.format, part,
                         [&]<class Encoding>(Encoding, SharedTable table) {
                           multiply_tiles<Encoding, Holds>(block, ring, table, lane, run.begin,
                                                           run.end(tiles), sums);
                         });
    float4* const target =
        run.end(tiles) == tiles ? block.slab_sums(run.slab) : block.warp_sums(warp);
#pragma unroll
    for (int octet = 0; octet < Width / 8; ++octet) block.put(target, sums[octet], lane, octet);
  }
}

}  // namespace qmill::cuda::stream
