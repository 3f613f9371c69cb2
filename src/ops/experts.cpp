#include "qmill/experts.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "args/experts.h"
#include "base/require.h"
#include "cpu/experts.h"
#include "cuda/experts/experts.h"
#include "cuda/experts/mixture.h"
#include "cuda/matmul/experts.h"
#include "ops/checks.h"
#include "ops/matmul_checks.h"
#include "ops/stored_weight.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

constexpr std::string_view kMatmul = "expert_matmul";
constexpr std::string_view kFeedForward = "expert_feed_forward";
constexpr int64_t kAny = Checks::kAny;
constexpr int64_t kMaxSlots = int64_t{1} << 30;

void check_count(std::string_view op, int64_t experts) {
  require(experts >= 1 && experts <= kMaxExperts, op, ": there are ", experts,
          " experts, and must be 1 to ", kMaxExperts);
}

void check(std::string_view op, const Checks& checks, const ExpertMatmulArgs& args) {
  const Weight& weight = args.experts.first;
  check_count(op, args.experts.count);
  checks.weight(weight);
  require(!StoredWeight(weight).reordered, op,
          ": experts cannot have act-order, or groups that are no multiple of 32 columns");
  require(args.gate <= Activation::kGeluTanh, op, ": gate ", static_cast<int>(args.gate),
          " is not an activation");
  const bool gated = args.gate != Activation::kNone;
  require(!gated || weight.rows % 2 == 0, op, ": a gate needs an even number of rows, not ",
          weight.rows);
  checks.tensor("x", args.x, kFloatTypes, {kAny, kAny, weight.cols});
  const int64_t tokens = args.x.shape[0];
  checks.tensor("ids", args.ids, {DType::kI32}, {tokens, kAny});
  const int64_t used = args.ids.shape[1];
  require(used == 0 || (args.x.shape[1] > 0 && used % args.x.shape[1] == 0), op, ": x has ",
          args.x.shape[1], " inputs for each token, which must divide the ", used, " of ids");
  require(tokens <= kMaxSlots / std::max<int64_t>(used, 1), op, ": ids is ", args.ids,
          ", and may have ", kMaxSlots, " elements");
  checks.output("y", args.y, kFloatTypes, {tokens, used, gated ? weight.rows / 2 : weight.rows});
  check_norm(op, checks, args.norm_weight, args.norm_eps, weight.cols);
}

size_t workspace_bytes(const Context& ctx, ExpertMatmulArgs args) {
  if (args.y.elements() == 0) return 0;
  args.experts.first = StoredWeight(args.experts.first).blocks;
  return dispatch(
      ctx, [&](auto&) { return cpu::expert_matmul_workspace_bytes(args); },
      [&](auto& gpu) { return cuda::expert_matmul_workspace_bytes(gpu, args); });
}

void launch(Context& ctx, ExpertMatmulArgs args, Workspace workspace,
            std::optional<ExpertMatmulArgs> before = {}) {
  if (args.y.elements() == 0) return;
  if (before) before->experts.first = StoredWeight(before->experts.first).blocks;
  args.experts.first = StoredWeight(args.experts.first).blocks;
  dispatch(
      ctx, [&](auto& pool) { cpu::expert_matmul(pool, args, workspace); },
      [&](auto& gpu) { cuda::expert_matmul(gpu, args, workspace, before ? &*before : nullptr); });
}

void check_optional(const Checks& checks, std::string_view name, const TensorView& view,
                    std::initializer_list<int64_t> shape) {
  if (view.present()) checks.tensor(name, view, {DType::kF32}, shape);
}

void check_route(const Context& ctx, const RouteArgs& args) {
  const Checks checks("route", ctx);
  checks.tensor("logits", args.logits, kFloatTypes, {kAny, kAny});
  const int64_t experts = args.logits.shape[1];
  check_count("route", experts);
  checks.output("ids", args.ids, {DType::kI32}, {args.logits.shape[0], kAny});
  const int64_t used = args.ids.shape[1];
  checks.output("weights", args.weights, {DType::kF32}, {args.ids.shape[0], used});
  require(used <= experts, "route: cannot choose ", used, " of ", experts, " experts");
  require(!args.shared || used >= 2, "route: ids is ", args.ids,
          ", and must hold a choice and the shared expert");
  require(args.score <= RouteScore::kSigmoid, "route: score ", static_cast<int>(args.score),
          " does not exist");
  check_optional(checks, "bias", args.bias, {experts});
  check_optional(checks, "scales", args.scales, {experts});
  checks.apart({"weights", args.weights}, {{"ids", args.ids}});
  for (const Checks::Named output : {Checks::Named{"weights", args.weights}, {"ids", args.ids}}) {
    checks.apart(output, {{"logits", args.logits}, {"bias", args.bias}, {"scales", args.scales}});
  }
}

void check_swiglu(const Swiglu& swiglu, Activation gate) {
  require(gate == Activation::kSilu || swiglu == Swiglu{}, kFeedForward,
          ": swiglu's alpha, beta and limit need the SiLU activation");
  require(std::isnormal(swiglu.alpha) && swiglu.alpha > 0, kFeedForward, ": swiglu's alpha is ",
          swiglu.alpha, ", and must be finite and positive");
  require(std::isfinite(swiglu.beta), kFeedForward, ": swiglu's beta is ", swiglu.beta,
          ", and must be finite");
  require(swiglu.limit > 0, kFeedForward, ": swiglu's limit is ", swiglu.limit,
          ", and must be positive");
}

/// `args` with the weights as the kernels see them.
ExpertFeedForwardArgs as_stored(ExpertFeedForwardArgs args) {
  args.gate_up.first = StoredWeight(args.gate_up.first).blocks;
  args.down.first = StoredWeight(args.down.first).blocks;
  return args;
}

size_t fused_workspace_bytes(const Context& ctx, const ExpertFeedForwardArgs& args) {
  if (args.ids.elements() == 0) return 0;
  return dispatch(
      ctx, [&](auto&) { return size_t{0}; },
      [&](auto& gpu) { return cuda::mixture_workspace_bytes(gpu, as_stored(args)); });
}

/// A feed-forward's two products. Its workspace holds the input of the second, then the output of
/// the second, both with room for fp32, and then what the products need themselves. If the
/// activation is a step of its own, the first product borrows the place of that output.
struct Products {
  /// Checks `args`.
  Products(const Context& ctx, const ExpertFeedForwardArgs& args) {
    const Checks checks(kFeedForward, ctx, Checks::Scope::kShapes);
    check_tensors(checks, args);
    const auto result = [&](int64_t width) {
      return TensorView::contiguous(nullptr, DType::kF32, ctx.device(),
                                    {args.ids.shape[0], args.ids.shape[1], width});
    };
    TensorView x = args.x;  // As [tokens, 1, cols].
    x.rank = 3;
    x.shape = {args.x.shape[0], 1, args.x.shape[1]};
    x.strides = {args.x.strides[0], 0, 1};
    up = {x,
          args.gate_up,
          args.ids,
          result(args.down.first.cols),
          args.norm_weight,
          args.norm_eps,
          args.gate};
    down = {up.y, args.down, args.ids, result(args.down.first.rows)};
    check_path(kFeedForward, ctx, MatmulPath::kAuto, args.precision);
    up.precision = down.precision = args.precision;
    check(kFeedForward, checks, up);
    check(kFeedForward, checks, down);
    if (args.gate_up_bias.present() || args.swiglu != Swiglu{}) {
      up.gate = Activation::kNone;
      up.y = result(args.gate_up.first.rows);
    }
    bytes = results_bytes() + std::max({workspace_bytes(ctx, up), workspace_bytes(ctx, down),
                                        fused_workspace_bytes(ctx, args)});
  }

  static void check_tensors(const Checks& checks, const ExpertFeedForwardArgs& args) {
    checks.weight(args.gate_up.first);
    checks.weight(args.down.first);
    require(args.gate != Activation::kNone, kFeedForward, ": gate must be an activation");
    require(args.down.count == args.gate_up.count, kFeedForward, ": gate_up has ",
            args.gate_up.count, " experts and down has ", args.down.count);
    require(args.gate_up.first.rows == 2 * args.down.first.cols, kFeedForward, ": gate_up has ",
            args.gate_up.first.rows, " rows, and must have two for each of down's ",
            args.down.first.cols, " columns");
    checks.tensor("x", args.x, kFloatTypes, {kAny, args.gate_up.first.cols});
    const int64_t tokens = args.x.shape[0];
    checks.tensor("ids", args.ids, {DType::kI32}, {tokens, kAny});
    checks.tensor("weights", args.weights, {DType::kF32}, {tokens, args.ids.shape[1]});
    checks.output("y", args.y, kFloatTypes, {tokens, args.down.first.rows});
    check_optional(checks, "norm_weight", args.norm_weight, {args.x.shape[1]});
    const int64_t count = args.down.count;
    check_optional(checks, "gate_up_bias", args.gate_up_bias, {count, args.gate_up.first.rows});
    check_optional(checks, "down_bias", args.down_bias, {count, args.down.first.rows});
    check_swiglu(args.swiglu, args.gate);
  }

  static size_t bytes_of(const TensorView& result) {
    return round_up(result.elements() * sizeof(float), 256);
  }

  bool gates_apart() const { return up.gate == Activation::kNone; }

  size_t results_bytes() const {
    return bytes_of(down.x) + std::max(bytes_of(down.y), gates_apart() ? bytes_of(up.y) : 0);
  }

  /// Gives the results their memory, and returns what is left for the products.
  Workspace place(Workspace workspace) {
    auto* memory = static_cast<std::byte*>(workspace.data);
    down.x.data = memory;
    down.y.data = memory + bytes_of(down.x);
    up.y.data = gates_apart() ? down.y.data : down.x.data;
    return {memory + results_bytes(), workspace.bytes - results_bytes()};
  }

  /// Keeps the results in bf16, as far as the kernels that read them take that type.
  void narrow() {
    if (!gates_apart()) up.y.dtype = down.x.dtype = DType::kBF16;
    if (down.y.shape[2] % 8 == 0) down.y.dtype = DType::kBF16;
  }

  ExpertMatmulArgs up;
  ExpertMatmulArgs down;
  size_t bytes;  ///< Of the whole workspace.
};

/// Returns whether the back end took the whole op at once.
bool launch_fused(Context& ctx, const RouteArgs* route, const ExpertFeedForwardArgs& given,
                  const Products& products, Workspace workspace) {
  if (given.ids.elements() == 0) return false;
  const ExpertFeedForwardArgs args = as_stored(given);
  const RouteArgs choice = route ? *route : RouteArgs{.weights = args.weights, .ids = args.ids};
  const cuda::ExpertResults results{static_cast<float*>(products.down.x.data),
                                    static_cast<float*>(products.down.y.data)};
  ExpertMatmulArgs gate_up = products.up;
  gate_up.experts = args.gate_up;
  gate_up.y = products.down.x;
  gate_up.gate = args.gate;
  return dispatch(
      ctx, [&](auto&) { return false; },
      [&](auto& gpu) {
        return cuda::launch_mixture(gpu, choice, args, results, workspace) ||
               cuda::stream_feed_forward(gpu, choice, args, gate_up);
      });
}

void launch_steps(Context& ctx, const ExpertFeedForwardArgs& args, Products products,
                  Workspace workspace) {
  if (args.bf16_intermediates && ctx.device().is_cuda()) products.narrow();
  launch(ctx, products.up, workspace);
  if (products.gates_apart() && args.ids.elements() > 0) {
    const ExpertGateArgs gate{static_cast<const float*>(products.up.y.data),
                              static_cast<float*>(products.down.x.data),
                              args.down.first.cols,
                              args.ids,
                              args.gate_up_bias,
                              args.gate,
                              args.swiglu};
    dispatch(
        ctx, [&](auto& pool) { cpu::gate_experts(pool, gate); },
        [&](auto& gpu) { cuda::gate_experts(gpu, gate); });
  }
  launch(ctx, products.down, workspace, products.up);
  const ExpertSumArgs sum{products.down.y.data,
                          args.weights,
                          args.ids,
                          static_cast<int>(args.down.count),
                          args.y,
                          args.accumulate,
                          args.down_bias,
                          products.down.y.dtype};
  dispatch(
      ctx, [&](auto& pool) { cpu::sum_experts(pool, sum); },
      [&](auto& gpu) { cuda::sum_experts(gpu, sum); });
}

void check_choice(const Checks& checks, const RouteArgs& choice,
                  const ExpertFeedForwardArgs& args) {
  const auto same = [](const TensorView& a, const TensorView& b) {
    return a.data == b.data && a.shape == b.shape && a.strides == b.strides;
  };
  require(same(choice.weights, args.weights) && same(choice.ids, args.ids), kFeedForward,
          ": weights and ids must be the tensors that the route gives");
  require(choice.logits.shape[1] == args.gate_up.count, kFeedForward, ": logits is ", choice.logits,
          ", and must have a column for each of the ", args.gate_up.count, " experts");
  checks.apart({"y", args.y},
               {{"logits", choice.logits}, {"bias", choice.bias}, {"scales", choice.scales}});
  checks.apart({"weights", args.weights}, {{"x", args.x}});
  checks.apart({"ids", args.ids}, {{"x", args.x}});
}

void feed_forward(Context& ctx, const RouteArgs* choice, const ExpertFeedForwardArgs& args,
                  Workspace workspace) {
  const Checks checks(kFeedForward, ctx);
  Products::check_tensors(checks, args);
  Products products(ctx, args);
  if (choice != nullptr) {
    check_route(ctx, *choice);
    check_choice(checks, *choice, args);
  }
  const bool empty = args.y.elements() == 0;
  if (!empty) {
    checks.apart({"y", args.y},
                 {{"weights", args.weights}, {"ids", args.ids}, {"down_bias", args.down_bias}});
    checks.workspace(workspace, products.bytes);
    workspace = products.place(workspace);
    if (launch_fused(ctx, choice, args, products, workspace)) return;
  }
  if (choice != nullptr) route(ctx, *choice);
  if (!empty) launch_steps(ctx, args, products, workspace);
}

}  // namespace

Weight ExpertWeights::operator[](int64_t expert) const {
  require(expert >= 0 && expert < count, "there is no expert ", expert, " among ", count);
  Weight weight = first;
  weight.data = static_cast<std::byte*>(first.data) + expert * expert_stride(*this);
  return weight;
}

size_t packed_bytes(const ExpertWeights& experts) {
  check_count("packed_bytes", experts.count);
  return experts.count * expert_stride(experts);
}

void route(Context& ctx, const RouteArgs& args) {
  check_route(ctx, args);
  if (args.ids.elements() == 0) return;
  dispatch(
      ctx, [&](auto& pool) { cpu::route(pool, args); }, [&](auto& gpu) { cuda::route(gpu, args); });
}

size_t expert_matmul_workspace_bytes(const Context& ctx, const ExpertMatmulArgs& args) {
  check(kMatmul, Checks(kMatmul, ctx, Checks::Scope::kShapes), args);
  check_path(kMatmul, ctx, args.path, args.precision);
  return workspace_bytes(ctx, args);
}

std::string describe_expert_matmul(const Context& ctx, const ExpertMatmulArgs& args) {
  expert_matmul_workspace_bytes(ctx, args);
  if (args.y.elements() == 0) return "nothing to compute";
  ExpertMatmulArgs stored = args;
  stored.experts.first = StoredWeight(args.experts.first).blocks;
  return dispatch(
      ctx, [&](auto&) { return std::string("sorted, then a product for each expert"); },
      [&](auto& gpu) { return cuda::describe_expert_matmul(gpu, stored); });
}

void expert_matmul(Context& ctx, const ExpertMatmulArgs& args, Workspace workspace) {
  const Checks checks(kMatmul, ctx);
  check(kMatmul, checks, args);
  check_path(kMatmul, ctx, args.path, args.precision);
  checks.apart({"y", args.y},
               {{"x", args.x}, {"ids", args.ids}, {"norm_weight", args.norm_weight}});
  checks.workspace(workspace, workspace_bytes(ctx, args));
  launch(ctx, args, workspace);
}

size_t expert_feed_forward_workspace_bytes(const Context& ctx, const ExpertFeedForwardArgs& args) {
  return Products(ctx, args).bytes;
}

void expert_feed_forward(Context& ctx, const ExpertFeedForwardArgs& args, Workspace workspace) {
  feed_forward(ctx, nullptr, args, workspace);
}

void expert_feed_forward(Context& ctx, const RouteArgs& choice, const ExpertFeedForwardArgs& args,
                         Workspace workspace) {
  feed_forward(ctx, &choice, args, workspace);
}

}  // namespace qmill
