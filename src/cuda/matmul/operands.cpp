#include "cuda/matmul/operands.h"

#include <algorithm>
#include <limits>

#include "formats/tiled/layout.h"

namespace qmill::cuda {
namespace {

/// Whether every row of a matrix starts on a multiple of `bytes`.
bool rows_aligned(const TensorView& view, size_t bytes) {
  const size_t stride = view.shape[0] > 1 ? view.strides[0] * size_of(view.dtype) : 0;
  return (reinterpret_cast<uintptr_t>(view.data) | stride) % bytes == 0;
}

const float* optional_floats(const TensorView& view) {
  return view.present() ? static_cast<const float*>(view.data) : nullptr;
}

}  // namespace

Input::Input(const MatmulArgs& args)
    : x(args.x.data),
      stride(args.x.shape[0] > 1 ? args.x.strides[0] : args.x.shape[1]),
      tokens(args.x.shape[0]),
      cols(static_cast<int>(args.x.shape[1])),
      dtype(args.x.dtype),
      aligned(cols % 8 == 0 && rows_aligned(args.x, 16)),
      norm_weight(optional_floats(args.norm_weight)),
      norm_aligned(cols % 8 == 0 && reinterpret_cast<uintptr_t>(norm_weight) % 16 == 0),
      norm_eps(args.norm_eps),
      inverse_cols(1.0 / cols) {}

WeightList::WeightList(std::span<const Weight> weights, int group_rows, int first_row)
    : steps(static_cast<int>(ceil_div(weights[0].cols, tiled::kStepCols))),
      tiles(ceil_div(steps, tiled::kTileSteps)) {
  for (Part& part : parts) part.first_group = std::numeric_limits<int>::max();
  for (size_t i = 0; i < weights.size(); ++i) {
    const Weight& weight = weights[i];
    const tiled::Shape shape = tiled::shape_of(weight.format);
    const auto* data = static_cast<const std::byte*>(weight.data);
    const int rows = static_cast<int>(weight.rows);
    parts[i] = {data,
                reinterpret_cast<const float*>(data + shape.row_scales_offset(rows, weight.cols)),
                shape.slab_bytes(weight.cols),
                shape,
                weight.format,
                rows,
                first_row,
                groups};
    first_row += rows;
    groups += ceil_div(rows, group_rows);
  }
}

Output::Output(const MatmulArgs& args)
    : y(args.y.data),
      stride(args.y.strides[0]),
      bias(optional_floats(args.bias)),
      dtype(args.y.dtype),
      gate(args.gate),
      accumulate(args.accumulate),
      paired(gate == Activation::kNone && rows_aligned(args.y, 2 * size_of(dtype)) &&
             std::ranges::all_of(args.weights, [](const Weight& w) { return w.rows % 2 == 0; })) {}

}  // namespace qmill::cuda
