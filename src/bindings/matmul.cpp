#include "qmill/matmul.h"

#include <tvm/ffi/container/tuple.h>

#include "base/require.h"
#include "bindings/contexts.h"
#include "bindings/tensors.h"
#include "bindings/weights.h"

namespace qmill::bindings {
namespace {

/// A weight as Python passes it where there may be none: its bytes, format, rows and columns.
using WeightTuple = ffi::Tuple<ffi::Tensor, FormatKey, int64_t, int64_t>;

Weight weight_of(const WeightTuple& weight) {
  return bindings::weight_of(weight.get<0>(), weight.get<1>(), weight.get<2>(), weight.get<3>());
}

/// Computes the product, or with `describe` returns its plan.
ffi::Optional<ffi::String> multiply(
    const ffi::Tensor& x, const ffi::Tensor& packed, FormatKey format, int64_t rows, int64_t cols,
    const ffi::Tensor& y, const OptionalTensor& bias, const OptionalTensor& norm_weight,
    double norm_eps, const ffi::Optional<ffi::Tuple<WeightTuple, WeightTuple>>& adapter, int gate,
    bool accumulate, int path, bool describe) {
  const Weight weight = bindings::weight_of(packed, format, rows, cols);
  Lora lora;
  if (adapter.has_value())
    lora = {weight_of(adapter.value().get<0>()), weight_of(adapter.value().get<1>())};
  const MatmulArgs args{.x = matrix_of("matmul: x", x),
                        .weights = {&weight, 1},
                        .y = matrix_of("matmul: the output", y),
                        .norm_weight = view_of("matmul: norm_weight", norm_weight),
                        .norm_eps = static_cast<float>(norm_eps),
                        .bias = view_of("matmul: bias", bias),
                        .lora = adapter.has_value() ? &lora : nullptr,
                        .gate = static_cast<Activation>(gate),
                        .accumulate = accumulate,
                        .path = static_cast<MatmulPath>(path)};
  require(args.x.device == weight.device, "matmul: x is on ", args.x.device, " and w is on ",
          weight.device);
  Context& ctx = current_context(weight.device);
  if (describe) return ffi::String(describe_matmul(ctx, args));
  run_op(ctx, matmul_workspace_bytes(ctx, args),
         [&](Workspace workspace) { matmul(ctx, args, workspace); });
  return std::nullopt;
}

int64_t row_bytes(bool cuda, int64_t cols) {
  return quantized_row_bytes(cuda ? Device::cuda() : Device::cpu(), cols);
}

void quantize(const ffi::Tensor& x, const OptionalTensor& norm_weight, double norm_eps,
              const ffi::Tensor& out) {
  const QuantizeActivationsArgs args{
      matrix_of("quantize_activations: x", x), matrix_of("quantize_activations: the output", out),
      view_of("quantize_activations: norm_weight", norm_weight), static_cast<float>(norm_eps)};
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { quantize_activations(ctx, args); });
}

}  // namespace

QMILL_EXPORT(matmul, multiply);
QMILL_EXPORT(quantized_row_bytes, row_bytes);
QMILL_EXPORT(quantize_activations, quantize);

}  // namespace qmill::bindings
