#include "qmill/matmul.h"

#include "base/require.h"
#include "bindings/contexts.h"
#include "bindings/tensors.h"
#include "bindings/weights.h"

namespace qmill::bindings {
namespace {

/// [..., width] as [tokens, width].
TensorView matrix_of(std::string_view name, const ffi::Tensor& tensor) {
  const TensorView view = view_of(name, tensor);
  const int last = view.rank - 1;
  TensorView matrix = TensorView::contiguous(view.data, view.dtype, view.device, {1, 1});
  matrix.shape[1] = view.shape[last];
  matrix.strides = {view.shape[last], view.strides[last]};
  for (int axis = last - 1; axis >= 0; --axis) {
    if (matrix.shape[0] == 1) matrix.strides[0] = view.strides[axis];
    require(view.strides[axis] == matrix.shape[0] * matrix.strides[0], name,
            "'s rows are unevenly spaced: pass a contiguous copy");
    matrix.shape[0] *= view.shape[axis];
  }
  return matrix;
}

void multiply(const ffi::Tensor& x, const ffi::Tensor& packed, FormatKey format, int64_t rows,
              int64_t cols, const OptionalTensor& bias, const ffi::Tensor& y) {
  const Weight weight = weight_of(packed, format, rows, cols);
  const MatmulArgs args{.x = matrix_of("matmul: x", x),
                        .weights = {&weight, 1},
                        .y = matrix_of("matmul: the output", y),
                        .bias = view_of("matmul: bias", bias)};
  require(args.x.device == weight.device, "matmul: x is on ", args.x.device, " and w is on ",
          weight.device);
  Context& ctx = current_context(weight.device);
  run_op(ctx, matmul_workspace_bytes(ctx, args),
         [&](Workspace workspace) { matmul(ctx, args, workspace); });
}

}  // namespace

QMILL_EXPORT(matmul, multiply);

}  // namespace qmill::bindings
