#include "qmill/grouped.h"

#include <tvm/ffi/container/tuple.h>

#include "bindings/contexts.h"
#include "bindings/tensors.h"
#include "bindings/weights.h"

namespace qmill::bindings {

template <>
void list_fields(Fields& field, GroupedTensors& tensors) {
  field("format", tensors.format);
  field("bits", tensors.bits);
  field("group_size", tensors.group_size);
  field("qweight", tensors.qweight);
  field("qzeros", tensors.qzeros);
  field("scales", tensors.scales);
  field("g_idx", tensors.g_idx);
}

namespace {

/// The buffer, its `FormatKey`, the rows and the columns.
using Packed = ffi::Tuple<ffi::Tensor, FormatKey, int64_t, int64_t>;

Packed pack(const GroupedTensors& tensors, DLDevice device) {
  Context& ctx = current_context(device_of(device));
  Weight weight = describe_weight(tensors, ctx.device());
  ffi::Tensor packed = allocate({static_cast<int64_t>(packed_bytes(weight))}, kByte, device);
  weight.data = packed.data_ptr();
  pack_weight(ctx, tensors, weight);
  return Packed(packed, key_of(weight), weight.rows, weight.cols);
}

void unpack(const Weight& weight, const GroupedTensors& tensors) {
  unpack_weight(current_context(weight.device), weight, tensors);
}

}  // namespace

QMILL_EXPORT_RECORD(GroupedTensors);
QMILL_EXPORT(pack_grouped, pack);
QMILL_EXPORT(unpack_grouped, unpack);

}  // namespace qmill::bindings
