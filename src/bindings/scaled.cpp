#include "qmill/scaled.h"

#include <tvm/ffi/container/tuple.h>

#include <algorithm>

#include "base/require.h"
#include "bindings/contexts.h"
#include "bindings/tensors.h"
#include "bindings/weights.h"
#include "qmill/experts.h"

namespace qmill::bindings {

template <>
void list_fields(Fields& field, ScaledTensors& tensors) {
  field("format", tensors.format);
  field("codes", tensors.codes);
  field("group_scales", tensors.group_scales);
  field("scales", tensors.scales);
  field("block_rows", tensors.block_rows);
  field("block_cols", tensors.block_cols);
}

namespace {

/// The buffer, its `FormatKey`, the rows and the columns.
using Packed = ffi::Tuple<ffi::Tensor, FormatKey, int64_t, int64_t>;
/// A record of `ScaledTensors` for each expert.
using Stack = ffi::Array<Fields::Values>;

ScaledTensors layer_of(const Stack& stack, int64_t expert) {
  return Fields::read<ScaledTensors>(stack[expert]);
}

Packed allocated(Weight& weight, size_t bytes, DLDevice device) {
  const ffi::Tensor packed = allocate({static_cast<int64_t>(bytes)}, kByte, device);
  weight.data = packed.data_ptr();
  return Packed(packed, key_of(weight), weight.rows, weight.cols);
}

Packed pack(const ScaledTensors& tensors, DLDevice device) {
  Context& ctx = current_context(device_of(device));
  Weight weight = describe_weight(tensors, ctx.device());
  Packed packed = allocated(weight, packed_bytes(weight), device);
  pack_weight(ctx, tensors, weight);
  return packed;
}

Packed pack_experts(const Stack& stack, DLDevice device) {
  require(!stack.empty(), "there must be at least one expert");
  Context& ctx = current_context(device_of(device));
  ExpertWeights experts{describe_weight(layer_of(stack, 0), ctx.device()), std::ssize(stack)};
  Packed packed = allocated(experts.first, packed_bytes(experts), device);
  for (int64_t e = 0; e < experts.count; ++e) pack_weight(ctx, layer_of(stack, e), experts[e]);
  return packed;
}

void unpack(const Weight& weight, const ScaledTensors& tensors) {
  unpack_weight(current_context(weight.device), weight, tensors);
}

void unpack_experts(const ExpertWeights& experts, const Stack& stack) {
  for (int64_t e = 0; e < experts.count; ++e) unpack(experts[e], layer_of(stack, e));
}

}  // namespace

QMILL_EXPORT_RECORD(ScaledTensors);
QMILL_EXPORT(pack_scaled, pack);
QMILL_EXPORT(pack_scaled_experts, pack_experts);
QMILL_EXPORT(unpack_scaled, unpack);
QMILL_EXPORT(unpack_scaled_experts, unpack_experts);

}  // namespace qmill::bindings
