#include "qmill/unfused.h"

#include <algorithm>

#include "base/require.h"
#include "cpu/attention/unfused.h"
#include "cuda/attention/unfused.h"
#include "ops/attention_call.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

constexpr int64_t kAny = Checks::kAny;

/// `view` with leading axes of one entry, up to four axes in all.
TensorView with_four_axes(const char* name, const TensorView& view) {
  require(view.rank >= 1 && view.rank <= 4, "convert: ", name, " is ", view,
          ", and must have 1 to 4 axes");
  TensorView wide = view;
  wide.rank = 4;
  wide.shape = {1, 1, 1, 1};
  std::copy_n(view.shape.begin(), view.rank, wide.shape.begin() + (4 - view.rank));
  std::copy_n(view.strides.begin(), view.rank, wide.strides.begin() + (4 - view.rank));
  return wide;
}

attn::Operand operand_of(const TensorView& wide, ByteType bytes = {}) {
  const auto stride = [&](int axis) {
    return wide.shape[axis] == 1 ? 0
                                 : wide.strides[axis] * static_cast<int64_t>(size_of(wide.dtype));
  };
  return {static_cast<std::byte*>(wide.data), stride(0), stride(1), stride(2),
          attn::element_of(wide.dtype, bytes)};
}

attn::Operand broadcast_operand(const Checks& checks, const char* name, const TensorView& view,
                                const TensorView& padded) {
  if (!view.present()) return {};
  const TensorView wide = with_four_axes(name, view);
  const auto extent = [&](int axis) { return wide.shape[axis] == 1 ? 1 : padded.shape[axis]; };
  checks.tensor(name, wide, kFloatTypes, {extent(0), extent(1), extent(2), padded.shape[3]});
  return operand_of(wide);
}

attn::Conversion checked(const ConvertArgs& args, const Checks& checks) {
  const TensorView x = with_four_axes("x", args.x);
  const TensorView y = with_four_axes("y", args.y);
  const bool mapped = args.rows.present();
  require(mapped ? args.x.rank + args.y.rank == 7 : args.x.rank == args.y.rank, "convert: x is ",
          args.x, " and y is ", args.y,
          mapped ? ", and with rows one must have 4 axes and the other 3"
                 : ", and their shapes must agree");
  const bool pads = args.x.rank < args.y.rank;
  const TensorView& padded = pads ? y : x;
  const auto& shape = padded.shape;
  checks.tensor("x", x, kConvertibleTypes, {kAny, kAny, shape[2], shape[3]});
  checks.output("y", y, kConvertibleTypes,
                {mapped ? kAny : shape[0], mapped ? kAny : shape[1], shape[2], shape[3]});
  if (mapped) checks.tensor("rows", args.rows, {DType::kI32}, {shape[0], shape[1]});
  checks.apart_or_same({"y", args.y}, {"x", args.x});
  if (args.scale.present()) checks.tensor("scale", args.scale, {DType::kF32}, {1});
  const attn::Operand bias = broadcast_operand(checks, "bias", args.bias, padded);
  const attn::Operand gain = broadcast_operand(checks, "gain", args.gain, padded);
  checks.apart({"y", args.y}, {{"scale", args.scale}, {"bias", args.bias}, {"gain", args.gain}});
  return {.x = operand_of(x, args.x_bytes),
          .y = operand_of(y, args.y_bytes),
          .bias = bias,
          .gain = gain,
          .scale = attn::data_of<float>(args.scale),
          .sequences = shape[0],
          .tokens = shape[1],
          .heads = shape[2],
          .channels = shape[3],
          .rows = attn::data_of<int>(args.rows),
          .rows_stride = args.rows.strides[0],
          .row_count = (pads ? x : y).shape[1],
          .pads = pads};
}

attn::Problem checked(const SoftmaxArgs& args, const Checks& checks) {
  constexpr const char* kOp = "softmax";
  checks.tensor("x", args.x, kFloatTypes, {kAny, kAny, kAny, kAny});
  const ScoreShape shape{args.x.shape[0], args.x.shape[1], args.x.shape[2], args.x.shape[3]};
  checks.output("y", args.y, kFloatTypes,
                {shape.sequences, shape.heads, shape.queries, shape.keys});
  for (int axis = 0; axis < 4; ++axis)
    check_count(kOp, "entries along an axis", args.x.shape[axis]);
  if (args.query_lengths.present())
    checks.tensor("query_lengths", args.query_lengths, {DType::kI32}, {shape.sequences});
  if (args.key_lengths.present())
    checks.tensor("key_lengths", args.key_lengths, {DType::kI32}, {shape.sequences});
  check_mask(kOp, checks, args.mask, args.causal, shape);
  check_scores(kOp, checks, args.scores, shape);
  checks.apart_or_same({"y", args.y}, {"x", args.x});
  checks.apart({"y", args.y}, {{"bias", args.scores.bias}});
  return attn::Problem::of(args);
}

}  // namespace

void softmax(Context& ctx, const SoftmaxArgs& args) {
  const attn::Problem problem = checked(args, Checks("softmax", ctx));
  if (args.x.elements() == 0) return;
  dispatch(
      ctx,
      [&](auto& pool) {
        check_batch_contents("softmax", problem);
        cpu::softmax(pool, problem);
      },
      [&](auto& gpu) { cuda::softmax(gpu, problem); });
}

void convert(Context& ctx, const ConvertArgs& args) {
  const attn::Conversion conversion = checked(args, Checks("convert", ctx));
  if (conversion.lines() == 0 || conversion.channels == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::convert(pool, conversion); },
      [&](auto& gpu) { cuda::convert(gpu, conversion); });
}

}  // namespace qmill
