#include "qmill/grouped.h"

#include <algorithm>
#include <initializer_list>
#include <utility>
#include <vector>

#include "base/integer.h"
#include "base/require.h"
#include "base/rows.h"
#include "formats/grouped.h"
#include "formats/list.h"
#include "ops/checks.h"
#include "ops/stored_weight.h"
#include "runtime/context_state.h"
#include "runtime/runtime.h"

namespace qmill {
namespace {

using grouped::ColumnOrder;
using grouped::Extents;

constexpr int64_t kMaxCols = 1 << 22;
constexpr int64_t kMaxWidth = 1 << 24;

/// `Checks::tensor` or `Checks::output`.
using Check = decltype(&Checks::tensor);

Extents check_compressed_shapes(std::string_view op, const GroupedTensors& t, Check check) {
  const Checks checks(op, Device::cpu());
  const DType codes = t.bits == 8 && t.qweight.dtype == DType::kU8 ? DType::kU8 : DType::kI32;
  (checks.*check)("qweight", t.qweight, {codes}, {Checks::kAny, Checks::kAny});
  const auto [rows, width] = std::pair{t.qweight.shape[0], t.qweight.shape[1]};
  require(rows > 0 && rows <= kMaxWidth && width > 0 && width <= kMaxCols * t.bits / 32, op,
          ": qweight is ", t.qweight, ", which is an impossible shape");
  const Extents e(t);
  (checks.*check)("scales", t.scales, kFloatTypes, {e.rows, e.groups});
  if (t.qzeros.present()) {
    (checks.*check)("qzeros", t.qzeros, {DType::kI32, DType::kU8},
                    {ceil_div(e.rows, t.qzeros.dtype == DType::kU8 ? 1 : e.per_word), e.groups});
  }
  if (t.g_idx.present()) (checks.*check)("g_idx", t.g_idx, {DType::kI32}, {e.cols});
  return e;
}

/// Checks all but the values of `g_idx`.
Extents check_shapes(std::string_view op, const GroupedTensors& t, Check check) {
  require(is_grouped(t.format), op, ": the tensors' format is ", t.format,
          ", and must be GPTQ, GPTQ_V2, AWQ or COMPRESSED_INT");
  const bool awq = t.format == Format::kAwq;
  require(t.bits == 4 || (t.bits == 8 && !awq), op, ": bits is ", t.bits, ", and with ", t.format,
          awq ? " must be 4" : " must be 4 or 8");
  require(t.group_size > 0 || t.group_size == -1, op, ": group_size is ", t.group_size,
          ", and must be positive, or -1 for one group");
  require(!awq || !t.g_idx.present(), op, ": AWQ has no g_idx");
  if (t.format == Format::kCompressedInt) return check_compressed_shapes(op, t, check);

  const Checks checks(op, Device::cpu());
  (checks.*check)("qweight", t.qweight, {DType::kI32}, {Checks::kAny, Checks::kAny});
  const int64_t most_lines = kMaxCols / (awq ? 1 : 32 / t.bits);
  const auto [lines, width] = std::pair{t.qweight.shape[0], t.qweight.shape[1]};
  require(lines > 0 && lines <= most_lines && width > 0 && width <= kMaxWidth, op, ": qweight is ",
          t.qweight, ", which is an impossible shape");
  const Extents e(t);
  require(e.rows % e.per_word == 0, op, ": qweight is ", t.qweight,
          ", and its outputs must be a multiple of ", e.per_word);
  if (t.scales.rank == 2 && t.scales.shape[1] == e.rows) {
    require(t.scales.shape[0] == e.groups, op, ": scales has ", t.scales.shape[0], " groups, and ",
            e.cols, " inputs with bits ", t.bits, " and group_size ", t.group_size, " make ",
            e.groups);
  }
  (checks.*check)("scales", t.scales, {DType::kF16, DType::kBF16, DType::kF32}, {e.groups, e.rows});
  (checks.*check)("qzeros", t.qzeros, {DType::kI32}, {e.groups, e.rows / e.per_word});
  if (t.g_idx.present()) (checks.*check)("g_idx", t.g_idx, {DType::kI32}, {e.cols});
  return e;
}

/// Within this range, no scale moves by more than bf16's own rounding of the layer's largest.
void check_scales_fit_f16(std::string_view op, const GroupedTensors& t) {
  if (t.scales.dtype == DType::kF16) return;
  const float largest = grouped::largest_wide_scale(t.scales);
  require(largest <= 65504 && (largest >= 0x1p-17F || largest == 0 || t.allow_underflow), op,
          ": the largest scale is ", largest,
          ", and must be from 2^-17 to 65504, because scales are kept in f16");
}

/// A checked layer, and how it is stored.
struct Layer {
  Layer(std::string_view op, const GroupedTensors& tensors, Device device) {
    const Extents e = check_shapes(op, tensors, &Checks::tensor);
    for (int64_t k = 0; tensors.g_idx.present() && k < e.cols; ++k) {
      const int32_t group = *row_of<int32_t>(tensors.g_idx, k);
      require(group >= 0 && group < e.groups, op, ": g_idx[", k, "] is ", group, ", and there are ",
              e.groups, " groups");
    }
    order = grouped::order_of(tensors);
    const bool plain = order == grouped::plain_order(e.cols, e.group_size, order.block_cols);
    weight = {.format = tensors.format,
              .rows = e.rows,
              .cols = e.cols,
              .device = device,
              .grouping = {tensors.bits, e.group_size, order.block_cols,
                           plain ? 0 : std::ssize(order.columns)}};
    check_weight_shape(op, weight);
  }

  bool is_like(const Weight& other, int64_t copies = 1) const {
    return other.format == weight.format && other.rows == copies * weight.rows &&
           other.cols == weight.cols && other.grouping == weight.grouping;
  }
  bool is_like(const Layer& other) const { return is_like(other.weight) && order == other.order; }

  ColumnOrder order;
  Weight weight;
};

int64_t count_tasks(int64_t rows) { return ceil_div(rows, grouped::kTaskRows); }

/// Interleaves the rows of `parts`, each of which is like `layer`.
void pack(std::string_view op, Context& ctx, std::initializer_list<const GroupedTensors*> parts,
          const Layer& layer, const Weight& weight) {
  Checks(op, ctx).weight(weight);
  require(layer.is_like(weight, std::ssize(parts)), op,
          ": the weight is not what describe_weight gives for these tensors",
          parts.size() > 1 ? ", with twice the rows" : "");
  const StoredWeight stored(weight);
  const size_t part_bytes = layer.weight.rows * row_bytes(stored.blocks.format, stored.blocks.cols);
  const Buffer blocks(Device::cpu(), parts.size() * part_bytes);
  std::vector<const std::byte*> sources;
  for (const GroupedTensors* part : parts) {
    check_scales_fit_f16(op, *part);
    std::byte* const start = blocks.data() + sources.size() * part_bytes;
    ctx.state().host_pool().run(count_tasks(layer.weight.rows), [&](int64_t task, int) {
      grouped::to_blocks(*part, layer.order, task, start);
    });
    sources.push_back(start);
  }
  stored.pack(ctx, sources);
  if (!stored.reordered) return;
  const ColumnOrder& order = layer.order;
  copy_bytes(ctx, stored.columns(), order.columns.data(), order.columns.size() * sizeof(int32_t));
  copy_bytes(ctx, stored.groups(), order.groups.data(), order.groups.size() * sizeof(int32_t));
  synchronize(ctx);
}

ColumnOrder read_order(Context& ctx, const Weight& weight) {
  const StoredWeight stored(weight);
  ColumnOrder order = grouped::plain_order(stored.blocks.cols, weight.grouping.group_size,
                                           weight.grouping.block_cols);
  if (!stored.reordered) return order;
  copy_bytes(ctx, order.columns.data(), stored.columns(), order.columns.size() * sizeof(int32_t));
  copy_bytes(ctx, order.groups.data(), stored.groups(), order.groups.size() * sizeof(int32_t));
  synchronize(ctx);
  return order;
}

}  // namespace

Weight describe_weight(const GroupedTensors& tensors, Device device) {
  return Layer("describe_weight", tensors, device).weight;
}

void pack_weight(Context& ctx, const GroupedTensors& tensors, const Weight& weight) {
  constexpr std::string_view kOp = "pack_weight";
  pack(kOp, ctx, {&tensors}, Layer(kOp, tensors, ctx.device()), weight);
}

bool can_pack_gated(const GroupedTensors& gate, const GroupedTensors& up) {
  constexpr std::string_view kOp = "can_pack_gated";
  return Layer(kOp, gate, {}).is_like(Layer(kOp, up, {}));
}

void pack_gated_weight(Context& ctx, const GroupedTensors& gate, const GroupedTensors& up,
                       const Weight& weight) {
  constexpr std::string_view kOp = "pack_gated_weight";
  const Layer layer(kOp, gate, ctx.device());
  require(layer.is_like(Layer(kOp, up, ctx.device())), kOp,
          ": gate and up differ in format, shape or grouping");
  pack(kOp, ctx, {&gate, &up}, layer, weight);
}

void unpack_weight(Context& ctx, const Weight& weight, const GroupedTensors& tensors) {
  constexpr std::string_view kOp = "unpack_weight";
  Checks(kOp, ctx).weight(weight);
  const Extents e = check_shapes(kOp, tensors, &Checks::output);
  require(tensors.format == weight.format && e.rows == weight.rows && e.cols == weight.cols, kOp,
          ": the tensors are ", tensors.format, " [", e.rows, ", ", e.cols, "], the weight is ",
          weight.format, " [", weight.rows, ", ", weight.cols, "]");
  require(tensors.bits == weight.grouping.bits && e.group_size == weight.grouping.group_size, kOp,
          ": the tensors have bits ", tensors.bits, " and group_size ", e.group_size,
          ", the weight ", weight.grouping.bits, " and ", weight.grouping.group_size);

  const ColumnOrder order = read_order(ctx, weight);
  const StoredWeight stored(weight);
  const Buffer blocks(Device::cpu(), e.rows * row_bytes(stored.blocks.format, stored.blocks.cols));
  stored.unpack(ctx, blocks.data());
  ctx.state().host_pool().run(count_tasks(e.rows), [&](int64_t task, int) {
    grouped::from_blocks(blocks.data(), order, task, tensors);
  });
  for (size_t i = 0; tensors.g_idx.present() && i < order.columns.size(); ++i) {
    if (order.columns[i] == ColumnOrder::kFiller) continue;
    *row_of<int32_t>(tensors.g_idx, order.columns[i]) = order.groups[i / order.block_cols];
  }
}

}  // namespace qmill
