#include "qmill/recurrence.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string>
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
           const RecurrentBatch& sequences, const TensorView& x, const std::string& name = "x")
      : op_(op), checks_(op, ctx, scope), sequences_(sequences), x_(x) {
    if (packed()) {
      checks_.tensor(name + ", with ends,", x, kFloatTypes, {Checks::kAny, Checks::kAny});
      checks_.tensor("ends", sequences.ends, {DType::kI32}, {Checks::kAny});
    } else {
      checks_.tensor(name, x, kFloatTypes, {Checks::kAny, Checks::kAny, Checks::kAny});
    }
    require(std::ranges::max({size(), x.shape[x.rank - 2], x.shape[x.rank - 1]}) <= kMaxExtent, op,
            ": ", name, " is ", x, ", and no axis may exceed ", kMaxExtent);
  }

  const Checks& checks() const { return checks_; }
  int channels() const { return static_cast<int>(x_.shape[x_.rank - 1]); }

  /// `state` has been checked.
  Batch batch(const TensorView& state, const TensorView& drafts = {}) const {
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
            .resumed = per_sequence("resumed", s.resumed),
            .drafts = per_sequence("drafts", drafts)};
  }

  /// A tensor like x, or with rows of another `width`.
  Rows input(std::string_view name, const TensorView& view) const {
    return input(name, view, channels());
  }
  Rows input(std::string_view name, const TensorView& view, int64_t width) const {
    return rows(&Checks::tensor, name, view, width);
  }
  Rows output(const TensorView& view) const {
    return rows(&Checks::output, "out", view, channels());
  }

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
            int64_t width) const {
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
    if (batch.drafts != nullptr) {
      require(batch.drafts[i] == sequence.length - batch.kept(sequence), op, ": drafts[", i,
              "] is ", batch.drafts[i], ", and must be from 0 to ", sequence.length);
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
  op.gate_x = op.gate_a = operands.input("gates", a.gates, int64_t{2} * op.channels);
  op.gate_a.data = advanced(op.gate_x.data, block_bytes);
  op.gate_x_bias = operands.bias("gates_bias", a.gates_bias, 2);
  op.gate_a_bias = advanced(op.gate_x_bias, block_bytes);
}

recurrence::RgLru checked(const Context& ctx, const RgLruArgs& a, Checks::Scope scope) {
  const Operands operands("rg_lru", ctx, scope, a.sequences, a.x);
  operands.checks().output("state", a.state, {DType::kF32}, {Checks::kAny, operands.channels()});
  require(a.y.present() || !a.y_bias.present(), "rg_lru: y_bias needs y");
  require(a.y.present() || !a.gelu, "rg_lru: gelu needs y");
  recurrence::RgLru op{.batch = operands.batch(a.state),
                       .dtype = a.x.dtype,
                       .channels = operands.channels(),
                       .x = operands.input("x", a.x),
                       .y = a.y.present() ? operands.input("y", a.y) : Rows{},
                       .out = operands.output(a.out),
                       .decay_param = operands.parameter("decay_param", a.decay_param),
                       .y_bias = operands.bias("y_bias", a.y_bias),
                       .gelu = a.gelu || a.y_bias.present(),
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

recurrence::GatedDeltaRule checked(const Context& ctx, const GatedDeltaRuleArgs& a,
                                   Checks::Scope scope) {
  constexpr std::string_view kOp = "gated_delta_rule";
  constexpr int64_t kAny = Checks::kAny, kMaxDim = GatedDeltaRuleArgs::kMaxHeadDim;
  const Operands operands(kOp, ctx, scope, a.sequences, a.v, "v");
  const Checks& checks = operands.checks();
  checks.output("state", a.state, {DType::kF32}, {kAny, kAny, kAny, kAny});
  const int64_t heads = a.state.shape[1], key_dim = a.state.shape[2], value_dim = a.state.shape[3];
  require(std::min({heads, key_dim, value_dim}) >= 1 && std::max(key_dim, value_dim) <= kMaxDim,
          kOp, ": state is ", a.state, ", and must have heads whose sizes are from 1 to ", kMaxDim);
  require(heads <= kMaxExtent / kMaxDim && operands.channels() == heads * value_dim, kOp, ": v is ",
          a.v, ", but state has ", heads, " heads of ", value_dim, " values");
  const int64_t key_width = a.q.present() ? a.q.shape[a.q.rank - 1] : 0;
  require(key_width > 0 && key_width % key_dim == 0 && heads % (key_width / key_dim) == 0, kOp,
          ": q is ", a.q, ", and must hold heads of ", key_dim, " whose number divides the ", heads,
          " value heads");
  require(a.z.present() == a.norm_weight.present(), kOp, ": give z and norm_weight, or neither");
  require(std::isfinite(a.norm_eps) && a.norm_eps >= 0, kOp, ": norm_eps is ", a.norm_eps,
          ", and must be finite and not negative");
  const auto parameter = [&](std::string_view name, const TensorView& view, int64_t size) {
    checks.tensor(name, view, kFloatTypes, {size});
    return recurrence::Parameter{view.data, view.dtype};
  };
  recurrence::GatedDeltaRule op{.batch = operands.batch(a.state, a.drafts),
                                .dtype = a.v.dtype,
                                .key_heads = static_cast<int>(key_width / key_dim),
                                .value_heads = static_cast<int>(heads),
                                .key_dim = static_cast<int>(key_dim),
                                .value_dim = static_cast<int>(value_dim),
                                .tiled = a.head_order == HeadOrder::kTiled,
                                .q = operands.input("q", a.q, key_width),
                                .k = operands.input("k", a.k, key_width),
                                .v = operands.input("v", a.v),
                                .a = operands.input("a", a.a, heads),
                                .b = operands.input("b", a.b, heads),
                                .out = operands.output(a.out),
                                .a_log = parameter("a_log", a.a_log, heads),
                                .dt_bias = parameter("dt_bias", a.dt_bias, heads),
                                .norm_eps = a.norm_eps,
                                .state = static_cast<float*>(a.state.data),
                                .slot_stride = a.state.strides[0],
                                .head_stride = a.state.strides[1],
                                .state_row_stride = a.state.strides[2]};
  if (a.z.present()) {
    op.z = operands.input("z", a.z);
    op.norm_weight = parameter("norm_weight", a.norm_weight, value_dim);
  }
  checks.apart(
      {"out", a.out},
      {{"q", a.q}, {"k", a.k}, {"v", a.v}, {"a", a.a}, {"b", a.b}, {"z", a.z}, {"state", a.state}});
  return op;
}

size_t workspace_bytes(const Context& ctx, const recurrence::GatedDeltaRule& op) {
  return dispatch(
      ctx, [&](auto&) { return size_t{0}; },
      [&](auto&) { return cuda::gated_delta_rule_workspace_bytes(op); });
}

recurrence::GatedDeltaRule checked(const Context& ctx, const GatedDeltaRuleArgs& args,
                                   Workspace workspace) {
  const recurrence::GatedDeltaRule op = checked(ctx, args, Checks::Scope::kShapesAndPointers);
  Checks("gated_delta_rule", ctx).workspace(workspace, workspace_bytes(ctx, op));
  return op;
}

void launch(Context& ctx, const recurrence::GatedDeltaRule& op, Workspace workspace) {
  if (op.batch.size == 0) return;
  dispatch(
      ctx,
      [&](auto& pool) {
        check_contents("gated_delta_rule", op.batch);
        cpu::gated_delta_rule(pool, op);
      },
      [&](auto& gpu) { cuda::gated_delta_rule(gpu, op, workspace.data); });
}

recurrence::CausalConv checked(const Context& ctx, const CausalConvArgs& a) {
  const Operands operands("causal_conv", ctx, Checks::Scope::kShapesAndPointers, a.sequences, a.x);
  const int channels = operands.channels();
  operands.checks().tensor("weight", a.weight, {a.x.dtype}, {channels, Checks::kAny});
  const int64_t width = a.weight.shape[1];
  require(width >= 1 && width <= CausalConvArgs::kMaxWidth, "causal_conv: weight is ", a.weight,
          ", and its width must be from 1 to ", CausalConvArgs::kMaxWidth);
  operands.checks().output("state", a.state, {DType::kF32}, {Checks::kAny, width - 1, channels});
  const recurrence::CausalConv op{.batch = operands.batch(a.state, a.drafts),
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
                                  .state_token_stride = a.state.strides[1],
                                  .silu = a.silu};
  operands.checks().apart({"out", a.out}, {{"x", a.x}, {"state", a.state}});
  return op;
}

void launch(Context& ctx, const recurrence::CausalConv& op) {
  if (op.batch.size == 0 || op.channels == 0) return;
  dispatch(
      ctx,
      [&](auto& pool) {
        check_contents("causal_conv", op.batch);
        cpu::causal_conv(pool, op);
      },
      [&](auto& gpu) { cuda::causal_conv(gpu, op); });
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

size_t gated_delta_rule_workspace_bytes(const Context& ctx, const GatedDeltaRuleArgs& args) {
  return workspace_bytes(ctx, checked(ctx, args, Checks::Scope::kShapes));
}

void gated_delta_rule(Context& ctx, const GatedDeltaRuleArgs& args, Workspace workspace) {
  launch(ctx, checked(ctx, args, workspace), workspace);
}

void causal_conv(Context& ctx, const CausalConvArgs& args) { launch(ctx, checked(ctx, args)); }

void gated_delta_rule(Context& ctx, const CausalConvArgs& conv, const GatedDeltaRuleArgs& args,
                      Workspace workspace) {
  const recurrence::CausalConv first = checked(ctx, conv);
  const recurrence::GatedDeltaRule second = checked(ctx, args, workspace);
  const Checks checks("gated_delta_rule", ctx);
  for (const Checks::Named output :
       {Checks::Named{"conv.out", conv.out}, {"conv.state", conv.state}}) {
    checks.apart(
        output,
        {{"a", args.a}, {"b", args.b}, {"z", args.z}, {"state", args.state}, {"out", args.out}});
  }
  checks.apart({"out", args.out}, {{"conv.x", conv.x}});
  const bool fused = dispatch(
      ctx, [&](auto&) { return false; },
      [&](auto& gpu) { return cuda::convolve_and_step(gpu, first, second); });
  if (fused) return;
  launch(ctx, first);
  launch(ctx, second, workspace);
}

}  // namespace qmill
