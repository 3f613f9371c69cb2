#include "bindings/weights.h"

#include <tvm/ffi/container/tuple.h>

#include <numeric>
#include <vector>

#include "base/require.h"
#include "bindings/contexts.h"
#include "bindings/tensors.h"
#include "ops/quantize.h"
#include "runtime/runtime.h"

namespace qmill::bindings {

namespace {

/// A field of a `FormatKey`, which holds a multiple of `unit`.
struct KeyField {
  int first;
  int width;
  int unit;

  FormatKey put(int64_t value) const { return value / unit << first; }
  int32_t get(FormatKey key) const {
    return static_cast<int32_t>(key >> first & ((1 << width) - 1)) * unit;
  }
};

constexpr KeyField kId{0, 10, 1};
constexpr KeyField kBits{10, 2, 4};
constexpr KeyField kBlockCols{12, 3, 32};
constexpr KeyField kGroupSize{15, 23, 1};
constexpr KeyField kReorderedCols{38, 25, 32};

}  // namespace

FormatKey key_of(const Weight& weight) {
  const Grouping& grouping = weight.grouping;
  return kId.put(static_cast<int>(weight.format)) | kBits.put(grouping.bits) |
         kBlockCols.put(grouping.block_cols) | kGroupSize.put(grouping.group_size) |
         kReorderedCols.put(grouping.reordered_cols);
}

void check_buffer(const TensorView& bytes, size_t needed) {
  require(static_cast<size_t>(bytes.elements()) == needed, "the weight's buffer is ", bytes,
          ", and must hold ", needed, " bytes");
}

template <>
void list_fields(Fields& field, Weight& weight) {
  TensorView bytes;
  FormatKey key = 0;
  field("packed", bytes);
  field("format", key);
  field("rows", weight.rows);
  field("cols", weight.cols);
  weight.format = static_cast<Format>(kId.get(key));
  weight.grouping = {kBits.get(key), kGroupSize.get(key), kBlockCols.get(key),
                     kReorderedCols.get(key)};
  weight.device = bytes.device;
  weight.data = bytes.data;
  if (field.are_read()) check_buffer(bytes, packed_bytes(weight));
}

namespace {

/// The id, name, values in a block and bytes in a block.
ffi::Tuple<int, ffi::String, int, int> describe_format(const ffi::String& name) {
  const FormatInfo& info = format_info(std::string_view(name.data(), name.size()));
  return ffi::Tuple<int, ffi::String, int, int>(static_cast<int>(info.format),
                                                ffi::String(info.name.data(), info.name.size()),
                                                info.block_values, info.block_bytes);
}

ffi::Tensor pack(const ffi::Tensor& blocks, int format, int64_t rows, int64_t cols,
                 DLDevice device) {
  Context& ctx = current_context(device_of(device));
  Weight weight{static_cast<Format>(format), rows, cols, ctx.device()};
  ffi::Tensor packed = allocate({static_cast<int64_t>(packed_bytes(weight))}, kByte, device);
  weight.data = packed.data_ptr();
  pack_weight(ctx, host_bytes("blocks", blocks), weight);
  return packed;
}

void unpack(const Weight& weight, const ffi::Tensor& blocks) {
  unpack_weight(current_context(weight.device), weight, host_bytes("blocks", blocks));
}

/// Decodes on the weight's own device, into f32 [rows, cols] on the host.
void decode(const Weight& weight, const ffi::Tensor& values) {
  const int64_t rows = weight.rows;
  const std::span<std::byte> out = host_bytes("values", values);
  Context& ctx = current_context(weight.device);

  std::vector<int32_t> every_row(rows);
  std::iota(every_row.begin(), every_row.end(), 0);
  const Buffer ids(weight.device, every_row.size() * sizeof(int32_t));
  const Buffer decoded(weight.device, out.size());
  copy_bytes(ctx, ids.data(), every_row.data(), ids.bytes());
  gather_rows(ctx, weight, ids.view(DType::kI32, {rows}),
              decoded.view(DType::kF32, {rows, weight.cols}));
  copy_bytes(ctx, out.data(), decoded.data(), out.size());
  synchronize(ctx);
}

void gather(const Weight& weight, const ffi::Tensor& ids, const ffi::Tensor& out) {
  Context& ctx = current_context(weight.device);
  run_op(ctx, 0, [&](Workspace) {
    gather_rows(ctx, weight, view_of("gather_rows: ids", ids),
                view_of("gather_rows: the output", out));
  });
}

void quantize_f32(const ffi::Tensor& values, int format, const ffi::Tensor& blocks) {
  quantize(current_context(Device::cpu()), Format::kF32, host_bytes("values", values),
           static_cast<Format>(format), host_bytes("blocks", blocks));
}

}  // namespace

QMILL_EXPORT_RECORD(Weight);
QMILL_EXPORT(describe_format, describe_format);
QMILL_EXPORT(gather_rows, gather);
QMILL_EXPORT(pack_weight, pack);
QMILL_EXPORT(unpack_weight, unpack);
QMILL_EXPORT(decode_weight, decode);
QMILL_EXPORT(quantize, quantize_f32);

}  // namespace qmill::bindings
