#include "cuda/matmul/operands.h"

#include <algorithm>
#include <limits>

#include "args/experts.h"
#include "formats/tiled/layout.h"

namespace qmill::cuda {
namespace {

/// Whether every row of `view` starts on a multiple of `bytes`.
bool rows_aligned(const TensorView& view, size_t bytes) {
  auto bits = reinterpret_cast<uintptr_t>(view.data);
  for (int axis = 0; axis + 1 < view.rank; ++axis) {
    if (view.shape[axis] > 1) bits |= view.strides[axis] * size_of(view.dtype);
  }
  return bits % bytes == 0;
}

int element_bytes(const TensorView& view) { return static_cast<int>(size_of(view.dtype)); }

const float* optional_floats(const TensorView& view) {
  return view.present() ? static_cast<const float*>(view.data) : nullptr;
}

/// The product of each token's first slot with the first expert.
MatmulArgs first_uses(const ExpertMatmulArgs& args) {
  const auto matrix = [](TensorView view) {
    view.rank = 2;
    view.shape[1] = view.shape[2];
    view.strides[1] = 1;
    return view;
  };
  return {.x = matrix(args.x),
          .weights = {&args.experts.first, 1},
          .y = matrix(args.y),
          .norm_weight = args.norm_weight,
          .norm_eps = args.norm_eps,
          .gate = args.gate};
}

}  // namespace

Input::Input(const MatmulArgs& args)
    : x(args.x.data),
      stride(args.x.shape[0] > 1 ? args.x.strides[0] : args.x.shape[1]),
      tokens(args.x.shape[0]),
      cols(static_cast<int>(args.x.shape[1])),
      dtype(args.x.dtype),
      aligned(cols % 8 == 0 && rows_aligned(args.x, 16) && rows_aligned(args.norm_weight, 16)),
      norm_weight(optional_floats(args.norm_weight)),

      norm_eps(args.norm_eps),
      inverse_cols(1.0 / cols) {}

Input::Input(const ExpertMatmulArgs& args) : Input(first_uses(args)) {
  aligned = aligned && rows_aligned(args.x, 16);
}

WeightList::WeightList(std::span<const Weight> weights, int group_rows, int first_row)
    : steps(static_cast<int>(ceil_div(weights[0].cols, tiled::kStepCols))),
      tiles(ceil_div(steps, tiled::kTileSteps)),
      table_bytes(tiled::table_bytes(weights)) {
  static_assert(std::tuple_size_v<decltype(parts)> == MatmulArgs::kMaxWeights);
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
                groups,
                tiled::table_bytes(weights.first(i + 1)) - shape.table_bytes()};
    first_row += rows;
    groups += ceil_div(rows, group_rows);
  }
}

Output::Output(const MatmulArgs& args)
    : y(static_cast<std::byte*>(args.y.data)),
      stride(args.y.strides[0] * element_bytes(args.y)),
      row_bytes(element_bytes(args.y) / (args.gate == Activation::kNone ? 1 : 2)),
      bias(optional_floats(args.bias)),
      bias_stride(args.bias.rank == 2 ? args.bias.strides[0] : 0),
      dtype(args.y.dtype),
      gate(args.gate),
      accumulate(args.accumulate),
      paired(gate == Activation::kNone && rows_aligned(args.y, 2 * size_of(dtype)) &&
             std::ranges::all_of(args.weights, [](const Weight& w) { return w.rows % 2 == 0; })) {}

Output::Output(const ExpertMatmulArgs& args) : Output(first_uses(args)) {
  paired = paired && rows_aligned(args.y, 2 * size_of(dtype));
}

Routing::Routing(const ExpertMatmulArgs& args)
    : ids(static_cast<const int32_t*>(args.ids.data)),
      ids_stride(args.ids.strides[0]),
      experts(static_cast<int>(args.experts.count)),
      used(static_cast<int>(args.ids.shape[1])),
      inputs(static_cast<int>(args.x.shape[1])),
      expert_bytes(static_cast<int64_t>(expert_stride(args.experts))),
      input_stride(args.x.strides[1]),
      use_stride(args.y.strides[1] * element_bytes(args.y)) {}

}  // namespace qmill::cuda
