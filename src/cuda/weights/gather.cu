// Decodes chosen rows of a weight exactly. A block takes one tile of one row, a thread one value.

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/layouts/tables.cuh"
#include "cuda/layouts/visit_encoding.cuh"
#include "cuda/matmul/operands.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/tile/floats.cuh"
#include "cuda/weights/weights.h"

namespace qmill::cuda {
namespace {

struct GatherParams {
  WeightList::Part weight;
  int cols;
  const int32_t* columns;
  const int32_t* ids;
  int64_t count;
  void* out;
  int64_t out_stride;
  DType out_dtype;
};

__device__ float weight_at(const WeightList::Part& weight, int row, int tile, int column) {
  const std::byte* const data = weight.slabs + row / tiled::kSlabRows * weight.slab_bytes +
                                int64_t{tile} * weight.shape.tile_bytes();
  const auto* const halves = reinterpret_cast<const uint16_t*>(data);
  const float row_scale = weight.row_scales[row];
  float value = 0;
  visit_encoding(weight.format, [&]<class E>(E) {
    if constexpr (VectorEncoding<E>) {
      value = tiled::Layout<E>::value(halves, row % tiled::kSlabRows, column, row_scale,
                                      kCodebook<typename E::Codebook>);
    } else {
      value = tiled::Layout<E>::value(halves, row % tiled::kSlabRows, column, row_scale);
    }
  });
  return value;
}

__global__ void __launch_bounds__(tiled::kTileCols) gather(const __grid_constant__ GatherParams p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const int tile = blockIdx.x;
  const int stored = tile * tiled::kTileCols + threadIdx.x;
  if (stored >= p.cols) return;
  const int column = p.columns != nullptr ? p.columns[stored] : stored;
  if (column < 0) return;
  for (int64_t i = blockIdx.y; i < p.count; i += gridDim.y) {
    const int row = p.ids[i];
    const float value =
        row >= 0 && row < p.weight.rows ? weight_at(p.weight, row, tile, threadIdx.x) : 0;
    visit_float(p.out_dtype, [&]<class T>(T) {
      static_cast<T*>(p.out)[i * p.out_stride + column] = static_cast<T>(value);
    });
  }
}

}  // namespace

void gather_rows(const DeviceContext& ctx, const Weight& weight, const int32_t* columns,
                 const TensorView& ids, const TensorView& out) {
  const WeightList list({&weight, 1}, tiled::kSlabRows);
  const int64_t count = ids.shape[0];
  launch(ctx, gather,
         {dim3(list.tiles, static_cast<unsigned>(std::min<int64_t>(count, 65535))),
          dim3(tiled::kTileCols)},
         {list.parts[0], static_cast<int>(weight.cols), columns,
          static_cast<const int32_t*>(ids.data), count, out.data, out.strides[0], out.dtype});
}

}  // namespace qmill::cuda
