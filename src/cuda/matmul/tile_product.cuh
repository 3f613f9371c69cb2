// What the kernels for few tokens share: a warp's product with one tile of any format, and the
// lookup tables that it may need.
#pragma once

#include "cuda/layouts/unpack.cuh"
#include "cuda/layouts/visit_encoding.cuh"
#include "cuda/matmul/operands.h"
#include "cuda/ptx/mma.cuh"

namespace qmill::cuda {

/// A block's copies of the tables of all its weights.
struct WeightTables {
  __device__ SharedTable of(const WeightList::Part& part) const {
    return {shared + part.table * copies, min(copies, part.shape.table_readers)};
  }

  /// The block's `Threads` threads call this, and then meet at a barrier.
  template <int Threads>
  __device__ void stage(const WeightList& weights) const {
    int staged = 0;
#pragma unroll 1
    for (const WeightList::Part* part = weights.parts.data(); staged < weights.table_bytes;
         ++part) {
      if (part->table < staged) continue;
      visit_encoding(part->format, [&]<class Encoding>(Encoding) {
        stage_codebook<Encoding, Threads>(of(*part));
        stage_level_pairs<Encoding, Threads>(of(*part));
      });
      staged += part->shape.table_bytes();
    }
  }

  /// Calls `loop(Encoding{}, table)` for a weight of this format. An encoding that maps codes to
  /// levels gets two instances of the loop: one looks the levels up in shared memory, and the other
  /// in registers.
  template <class Loop>
  __device__ __forceinline__ void visit(Format format, const WeightList::Part& part,
                                        Loop loop) const {
    visit_encoding(format, [&]<class Encoding>(Encoding encoding) {
      const SharedTable table = of(part);
      if (takes_level_pairs<Encoding>(table))
        return loop(encoding, SharedTable{table.entries, tiled::kLanes});
      loop(encoding, VectorEncoding<Encoding> ? table : SharedTable{});
    });
  }

  std::byte* shared;
  int copies;
};

/// Multiplies a tile of weights by `Octets` groups of eight tokens, and adds the results to
/// `products`. `x` holds this lane's `ldmatrix` address for column 0 of each group, and the tile
/// begins at column `offset`. `steps` is the number of steps from the tile's start to the slab's
/// end.
template <class Encoding, int Octets>
__device__ __forceinline__ void multiply_tile(const std::byte* tile, int steps, SharedTable table,
                                              int lane, const half* const (&x)[Octets], int offset,
                                              float (&products)[Octets][4]) {
  using Reader = TileReader<Encoding>;
  constexpr tiled::Shape kShape = Reader::kShape;
  const Reader reader(tile, lane, table);
#pragma unroll
  for (int step = 0; step < tiled::kTileSteps; ++step) {
    if (kShape.short_tiles && step > 0 && step == steps) break;
    StepFragments a;
    reader.unpack(tile + kShape.tile_bytes(step), step, a);
#pragma unroll
    for (int i = 0; i < tiled::kStepFragments; i += 2) {
#pragma unroll
      for (int octet = 0; octet < Octets; ++octet) {
        uint32_t b[4];
        ptx::ldmatrix_x4(b, x[octet] + offset + step * tiled::kStepCols + 16 * i);
        ptx::mma_m16n8k16<half>(products[octet], a[i], b[0], b[1]);
        ptx::mma_m16n8k16<half>(products[octet], a[i + 1], b[2], b[3]);
      }
    }
  }
}

}  // namespace qmill::cuda
