#include "qmill/matmul.h"

#include <optional>
#include <vector>

#include "base/require.h"
#include "bindings/contexts.h"
#include "bindings/tensors.h"
#include "bindings/weights.h"
#include "qmill/matmul_chain.h"

namespace qmill::bindings {

/// `MatmulArgs`, with the weights that it would point to.
struct MatmulCall {
  MatmulArgs args{};
  Weight weight{};
  std::optional<Lora> lora{};

  MatmulArgs linked() const {
    require(args.x.device == weight.device, "matmul: x is on ", args.x.device, " and w is on ",
            weight.device);
    MatmulArgs linked = args;
    linked.weights = {&weight, 1};
    linked.lora = lora.has_value() ? &*lora : nullptr;
    return linked;
  }
};

template <>
void list_fields(Fields& field, Lora& lora) {
  field("a", lora.a);
  field("b", lora.b);
}

template <>
void list_fields(Fields& field, MatmulCall& call) {
  field.belong_to("matmul");
  field("x", call.args.x, matrix_of);
  field("w", call.weight);
  field("out", call.args.y, matrix_of);
  field("bias", call.args.bias);
  field("norm_weight", call.args.norm_weight);
  field("norm_eps", call.args.norm_eps);
  field("lora", call.lora);
  field("activation", call.args.gate);
  field("accumulate", call.args.accumulate);
  field("path", call.args.path);
  field("precision", call.args.precision);
}

namespace {

void multiply(const MatmulCall& call) {
  const MatmulArgs args = call.linked();
  Context& ctx = current_context(args.x.device);
  run_op(ctx, matmul_workspace_bytes(ctx, args),
         [&](Workspace workspace) { matmul(ctx, args, workspace); });
}

void multiply_chain(const ffi::Array<Fields::Values>& records) {
  std::vector<MatmulCall> calls;
  std::vector<MatmulArgs> products;
  calls.reserve(records.size());  // The products point into them.
  for (const Fields::Values& record : records)
    products.push_back(calls.emplace_back(Fields::read<MatmulCall>(record)).linked());
  if (products.empty()) return;
  Context& ctx = current_context(products[0].x.device);
  run_op(ctx, matmul_chain_workspace_bytes(ctx, products),
         [&](Workspace workspace) { matmul_chain(ctx, products, workspace); });
}

ffi::String describe(const MatmulCall& call) {
  return describe_matmul(current_context(call.weight.device), call.linked());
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

QMILL_EXPORT_RECORD(Lora);
QMILL_EXPORT_RECORD(MatmulCall);
QMILL_EXPORT(matmul, multiply);
QMILL_EXPORT(matmul_chain, multiply_chain);
QMILL_EXPORT(describe_matmul, describe);
QMILL_EXPORT(quantized_row_bytes, row_bytes);
QMILL_EXPORT(quantize_activations, quantize);

}  // namespace qmill::bindings
