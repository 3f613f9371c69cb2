#include "qmill/recurrence.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <type_traits>
#include <vector>

#include "args/recurrence.h"
#include "base/require.h"
#include "cpu/recurrence.h"
#include "cuda/recurrence/recurrence.h"
#include "ops/checks.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

using recurrence::Batch;
using recurrence::Rows;

constexpr int64_t kMaxExtent = int64_t{1} << 29;

/// Checks the arguments that go with x, and brings them into the back ends' form.
class Operands {
 public:
  Operands(std::string_view op, const Context& ctx, Checks::Scope scope,
           const RecurrentBatch& sequences, const TensorView& x)
      : op_(op), checks_(op, ctx, scope), sequences_(sequences), x_(x) {
    if (packed()) {
      checks_.tensor("x, with ends,", x, kFloatTypes, {Checks::kAny, Checks::kAny});
      checks_.tensor("ends", sequences.ends, {DType::kI32}, {Checks::kAny});
    } else {
      checks_.tensor("x", x, kFloatTypes, {Checks::kAny, Checks::kAny, Checks::kAny});
    }
    require(std::ranges::max({size(), x.shape[x.rank - 2], x.shape[x.rank - 1]}) <= kMaxExtent, op,
            ": x is ", x, ", and no axis may exceed ", kMaxExtent);
  }

  const Checks& checks() const { return checks_; }
  int channels() const { return static_cast<int>(x_.shape[x_.rank - 1]); }

  /// `state` has been checked.
  Batch batch(const TensorView& state) const {
    const RecurrentBatch& s = sequences_;
    require(!packed() || !s.lengths.present(), op_, ": give ends or lengths, not both");
    require(!s.resume || !s.resumed.present(), op_, ": give resume or resumed, not both");
    require(s.slots.present() || state.shape[0] >= size(), op_, ": state is ", state,
            ", and must have a slot for each of ", size(), " sequences");
    return {.packed = packed(),
            .size = static_cast<int>(size()),
            .rows = static_cast<int>(x_.shape[x_.rank - 2]),
            .slot_count = static_cast<int>(std::min<int64_t>(state.shape[0], INT32_MAX)),
            .resume = s.resume,
            .ends = per_sequence("ends", s.ends),
            .lengths = per_sequence("lengths", s.lengths),
            .slots = per_sequence("slots", s.slots),
            .resumed = per_sequence("resumed", s.resumed)};
  }

  /// A tensor like x, with `multiple` times its channels.
  Rows input(std::string_view name, const TensorView& view, int multiple = 1) const {
    return rows(&Checks::tensor, name, view, multiple);
  }
  Rows output(const TensorView& view) const { return rows(&Checks::output, "out", view, 1); }

  const void* parameter(std::string_view name, const TensorView& view, int multiple = 1) const {
    checks_.tensor(name, view, {x_.dtype}, {int64_t{multiple} * channels()});
    return view.data;
  }
  const void* bias(std::string_view name, const TensorView& view, int multiple = 1) const {
    return view.present() ? parameter(name, view, multiple) : nullptr;
  }

 private:
  bool packed() const { return sequences_.ends.present(); }
  int64_t size() const { return packed() ? sequences_.ends.shape[0] : x_.shape[0]; }

  const int32_t* per_sequence(std::string_view name, const TensorView& view) const {
    if (!view.present()) return nullptr;
    checks_.tensor(name, view, {DType::kI32}, {size()});
    return static_cast<const int32_t*>(view.data);
  }

  Rows rows(decltype(&Checks::tensor) check, std::string_view name, const TensorView& view,
            int multiple) const {
    const int64_t width = int64_t{multiple} * channels();
    if (packed()) {
      (checks_.*check)(name, view, {x_.dtype}, {x_.shape[0], width});
    } else {
      (checks_.*check)(name, view, {x_.dtype}, {x_.shape[0], x_.shape[1], width});
    }
    const int axis = view.rank - 2;
    const int64_t token_stride = view.shape[axis] > 1 ? view.strides[axis] : 0;
    require(std::abs(token_stride) < kMaxExtent, op_, ": the tokens of ", name, " are ",
            token_stride, " elements apart, and must be less than ", kMaxExtent);
    return {view.data, packed() ? 0 : view.strides[0], static_cast<int>(token_stride)};
  }

  std::string_view op_;
  Checks checks_;
  const RecurrentBatch& sequences_;
  const TensorView& x_;
};

/// For a batch in host memory.
void check_contents(std::string_view op, const Batch& batch) {
  std::vector<int> slots;
  for (int i = 0; i < batch.size; ++i) {
    const recurrence::Sequence sequence = batch[i];
    if (const int32_t* given = batch.packed ? batch.ends : batch.lengths) {
      require(given[i] == sequence.first_row + sequence.length, op, ": ",
              batch.packed ? "ends[" : "lengths[", i, "] is ", given[i], ", and must be from ",
              sequence.first_row, " to ", batch.rows);
    }
    if (sequence.slot >= 0) slots.push_back(sequence.slot);
  }
  std::ranges::sort(slots);
  if (const auto twice = std::ranges::adjacent_find(slots); twice != slots.end()) {
    fail(op, ": two sequences have slot ", *twice);
  }
}

template <class Void>
Void* advanced(Void* data, size_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return data ? static_cast<Byte*>(data) + bytes : nullptr;
}

void set_gates(recurrence::RgLru& op, const Operands& operands, const RgLruArgs& a) {
  if (!a.gates.present()) {
    require(!a.gates_bias.present(), "rg_lru: gates_bias needs gates");
    require(a.gate_x.present() && a.gate_a.present(), "rg_lru: give gate_x and gate_a, or gates");
    op.gate_block = op.channels;
    op.gate_x = operands.input("gate_x", a.gate_x);
    op.gate_a = operands.input("gate_a", a.gate_a);
    op.gate_x_bias = operands.bias("gate_x_bias", a.gate_x_bias);
    op.gate_a_bias = operands.bias("gate_a_bias", a.gate_a_bias);
    return;
  }
  for (const TensorView* separate : {&a.gate_x, &a.gate_a, &a.gate_x_bias, &a.gate_a_bias}) {
    require(!separate->present(), "rg_lru: gates excludes gate_x, gate_a and their biases");
  }
  require(a.gate_block >= 1 && op.channels % a.gate_block == 0, "rg_lru: gate_block is ",
          a.gate_block, ", and must divide the ", op.channels, " channels");
  op.gate_block = static_cast<int>(a.gate_block);
  const size_t block_bytes = a.gate_block * size_of(op.dtype);
  op.gate_x = op.gate_a = operands.input("gates", a.gates, 2);
  op.gate_a.data = advanced(op.gate_x.data, block_bytes);
  op.gate_x_bias = operands.bias("gates_bias", a.gates_bias, 2);
  op.gate_a_bias = advanced(op.gate_x_bias, block_bytes);
}

recurrence::RgLru checked(const Context& ctx, const RgLruArgs& a, Checks::Scope scope) {
  const Operands operands("rg_lru", ctx, scope, a.sequences, a.x);
  operands.checks().output("state", a.state, {DType::kF32}, {Checks::kAny, operands.channels()});
  require(a.y.present() || !a.y_bias.present(), "rg_lru: y_bias needs y");
  recurrence::RgLru op{.batch = operands.batch(a.state),
                       .dtype = a.x.dtype,
                       .channels = operands.channels(),
                       .x = operands.input("x", a.x),
                       .y = a.y.present() ? operands.input("y", a.y) : Rows{},
                       .out = operands.output(a.out),
                       .decay_param = operands.parameter("decay_param", a.decay_param),
                       .y_bias = operands.bias("y_bias", a.y_bias),
                       .state = static_cast<float*>(a.state.data),
                       .slot_stride = a.state.strides[0]};
  set_gates(op, operands, a);
  const Checks::Named out{"out", a.out};
  operands.checks().apart(
      out, {{"gate_x", a.gate_x}, {"gate_a", a.gate_a}, {"gates", a.gates}, {"state", a.state}});
  operands.checks().apart_or_same(out, {"x", a.x});
  operands.checks().apart_or_same(out, {"y", a.y});
  return op;
}

size_t workspace_bytes(const Context& ctx, const recurrence::RgLru& op) {
  return dispatch(
      ctx, [&](auto&) { return size_t{0}; },
      [&](auto&) { return cuda::rg_lru_workspace_bytes(op); });
}

}  // namespace

size_t rg_lru_workspace_bytes(const Context& ctx, const RgLruArgs& args) {
  return workspace_bytes(ctx, checked(ctx, args, Checks::Scope::kShapes));
}

void rg_lru(Context& ctx, const RgLruArgs& args, Workspace workspace) {
  const recurrence::RgLru op = checked(ctx, args, Checks::Scope::kShapesAndPointers);
  Checks("rg_lru", ctx).workspace(workspace, workspace_bytes(ctx, op));
  if (op.batch.size == 0 || op.channels == 0) return;
  dispatch(
      ctx,
      [&](auto& pool) {
        check_contents("rg_lru", op.batch);
        cpu::rg_lru(pool, op);
      },
      [&](auto& gpu) { cuda::rg_lru(gpu, op, workspace.data); });
}

void causal_conv(Context& ctx, const CausalConvArgs& a) {
  const Operands operands("causal_conv", ctx, Checks::Scope::kShapesAndPointers, a.sequences, a.x);
  const int channels = operands.channels();
  operands.checks().tensor("weight", a.weight, {a.x.dtype}, {channels, Checks::kAny});
  const int64_t width = a.weight.shape[1];
  require(width >= 1 && width <= CausalConvArgs::kMaxWidth, "causal_conv: weight is ", a.weight,
          ", and its width must be from 1 to ", CausalConvArgs::kMaxWidth);
  operands.checks().output("state", a.state, {DType::kF32}, {Checks::kAny, width - 1, channels});
  const recurrence::CausalConv op{.batch = operands.batch(a.state),
                                  .dtype = a.x.dtype,
                                  .channels = channels,
                                  .width = static_cast<int>(width),
                                  .x = operands.input("x", a.x),
                                  .out = operands.output(a.out),
                                  .weight = a.weight.data,
                                  .weight_stride = a.weight.strides[0],
                                  .bias = operands.bias("bias", a.bias),
                                  .state = static_cast<float*>(a.state.data),
                                  .slot_stride = a.state.strides[0],
                                  .state_token_stride = a.state.strides[1]};
  if (op.batch.size == 0 || channels == 0) return;
  operands.checks().apart({"out", a.out}, {{"x", a.x}, {"state", a.state}});
  dispatch(
      ctx,
      [&](auto& pool) {
        check_contents("causal_conv", op.batch);
        cpu::causal_conv(pool, op);
      },
      [&](auto& gpu) { cuda::causal_conv(gpu, op); });
}

}  // namespace qmill
