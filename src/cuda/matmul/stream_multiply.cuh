// The main loop of the streaming kernels: a warp's way through its run of tiles, in any format.
#pragma once

#include "cuda/layouts/unpack.cuh"
#include "cuda/layouts/visit_encoding.cuh"
#include "cuda/matmul/stream_block.cuh"
#include "cuda/ptx/mma.cuh"

namespace qmill::cuda::stream {

__device__ inline void stage_tables(const Block& block) {
  int staged = 0;
#pragma unroll 1
  for (const WeightList::Part* part = block.p.weights.parts.data();
       staged < block.p.weights.table_bytes; ++part) {
    if (part->table < staged) continue;
    visit_encoding(part->format, [&]<class Encoding>(Encoding) {
      stage_codebook<Encoding, kThreads>(block.table(*part));
      stage_level_pairs<Encoding, kThreads>(block.table(*part));
    });
    staged += part->shape.table_bytes();
  }
}

/// Adds the products of the ring's next tiles, which are [begin, end) of `slab`, to `sums`.
template <class Encoding, bool Holds, int Octets>
__device__ void multiply_tiles(const Block& block, WeightRing& ring, SharedTable table, int lane,
                               int slab, int begin, int end, float (&sums)[Octets][4]) {
  using Reader = TileReader<Encoding>;
  constexpr tiled::Shape kShape = Reader::kShape;
  const int steps = block.p.weights.steps - block.first_tile() * kTileSteps;
  // Lanes beyond the last token repeat it; their sums are dropped. In a sum, all take one row.
  const int first_input = block.use_of(slab);
  const half* x[Octets];
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet)
    x[octet] = block.activations(first_input + min(8 * octet + lane % 8, block.tokens - 1)) +
               8 * (lane / 8);
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    const std::byte* const data = ring.front();
    const Reader reader(data, lane, table);
    float products[Octets][4] = {};
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      if (kShape.short_tiles && tile * kTileSteps + step == steps) break;
      StepFragments a;
      reader.unpack(data + kShape.tile_bytes(step), step, a);
#pragma unroll
      for (int i = 0; i < tiled::kStepFragments; i += 2) {
#pragma unroll
        for (int octet = 0; octet < Octets; ++octet) {
          uint32_t b[4];
          ptx::ldmatrix_x4(b, x[octet] + tile * kTileCols + step * tiled::kStepCols + 16 * i);
          ptx::mma_m16n8k16<half>(products[octet], a[i], b[0], b[1]);
          ptx::mma_m16n8k16<half>(products[octet], a[i + 1], b[2], b[3]);
        }
      }
    }
    float2 scales[Octets];
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      const float* const all = block.tile_scales(tile);
      scales[octet] = block.routed ? float2{all[first_input], 0}
                                   : reinterpret_cast<const float2*>(all)[4 * octet + lane % 4];
    }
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
    visit_encoding(OnlyF16 ? Format::kF16 : part.format, [&]<class Encoding>(Encoding) {
      const auto multiply = [&](SharedTable table) {
        multiply_tiles<Encoding, Holds>(block, ring, table, lane, run.slab, run.begin,
                                        run.end(tiles), sums);
      };
      // A mapped encoding gets a loop for each way to its levels.
      const SharedTable table = block.table(part);
      if (takes_level_pairs<Encoding>(table)) return multiply({table.entries, kLanes});
      multiply(VectorEncoding<Encoding> ? table : SharedTable{});
    });
    float4* const target =
        run.end(tiles) == tiles ? block.slab_sums(run.slab) : block.warp_sums(warp);
#pragma unroll
    for (int octet = 0; octet < Width / 8; ++octet) block.put(target, sums[octet], lane, octet);
  }
}

}  // namespace qmill::cuda::stream
