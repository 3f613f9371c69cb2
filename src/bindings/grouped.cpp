#include "qmill/grouped.h"

#include <tvm/ffi/container/tuple.h>

#include "bindings/contexts.h"
#include "bindings/tensors.h"
#include "bindings/weights.h"

namespace qmill::bindings {
namespace {

/// The buffer, its `FormatKey`, the rows and the columns.
using Packed = ffi::Tuple<ffi::Tensor, FormatKey, int64_t, int64_t>;

GroupedTensors tensors_of(Format format, int bits, int64_t group_size, const ffi::Tensor& qweight,
                          const ffi::Tensor& qzeros, const ffi::Tensor& scales,
                          const OptionalTensor& g_idx) {
  return {format,
          bits,
          group_size,
          view_of("qweight", qweight),
          view_of("qzeros", qzeros),
          view_of("scales", scales),
          view_of("g_idx", g_idx)};
}

Packed pack(int format, int bits, int64_t group_size, const ffi::Tensor& qweight,
            const ffi::Tensor& qzeros, const ffi::Tensor& scales, const OptionalTensor& g_idx,
            DLDevice device) {
  const GroupedTensors tensors =
      tensors_of(static_cast<Format>(format), bits, group_size, qweight, qzeros, scales, g_idx);
  Context& ctx = current_context(device_of(device));
  const Weight shape = describe_weight(tensors, ctx.device());
  const FormatKey key = key_of(shape);
  ffi::Tensor packed = allocate({static_cast<int64_t>(packed_bytes(shape))}, kByte, device);
  pack_weight(ctx, tensors, weight_of(packed, key, shape.rows, shape.cols));
  return Packed(packed, key, shape.rows, shape.cols);
}

void unpack(const ffi::Tensor& packed, FormatKey format, int64_t rows, int64_t cols,
            const ffi::Tensor& qweight, const ffi::Tensor& qzeros, const ffi::Tensor& scales,
            const OptionalTensor& g_idx) {
  const Weight weight = weight_of(packed, format, rows, cols);
  unpack_weight(current_context(weight.device), weight,
                tensors_of(weight.format, weight.grouping.bits, weight.grouping.group_size, qweight,
                           qzeros, scales, g_idx));
}

}  // namespace

QMILL_EXPORT(pack_grouped, pack);
QMILL_EXPORT(unpack_grouped, unpack);

}  // namespace qmill::bindings
