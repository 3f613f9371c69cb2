#include "qmill/matmul.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/require.h"
#include "cpu/matmul/matmul.h"
#include "cpu/weights/weights.h"
#include "cuda/matmul/matmul.h"
#include "cuda/weights/weights.h"
#include "ops/checks.h"
#include "ops/lora.h"
#include "ops/matmul_checks.h"
#include "ops/stored_product.h"
#include "qmill/matmul_chain.h"
#include "runtime/dispatch.h"

namespace qmill {
namespace {

void check_options(const Context& ctx, const MatmulArgs& args, int64_t rows) {
  require(args.gate <= Activation::kGeluTanh, "matmul: gate ", static_cast<int>(args.gate),
          " is not an activation");
  if (args.gate != Activation::kNone) {
    require(args.weights.size() == 1, "matmul: a gate takes one weight, not ", args.weights.size());
    require(rows % 2 == 0, "matmul: a gate needs an even number of rows, not ", rows);
  }
  check_path("matmul", ctx, args.path, args.precision);
}

void check(const Context& ctx, const MatmulArgs& args, const Checks& checks) {
  require(!args.weights.empty() && args.weights.size() <= MatmulArgs::kMaxWeights, "matmul: got ",
          args.weights.size(), " weights, and takes 1 to ", MatmulArgs::kMaxWeights);
  const int64_t cols = args.weights[0].cols;
  int64_t rows = 0;
  for (const Weight& weight : args.weights) {
    checks.weight(weight);
    require(weight.cols == cols, "matmul: the weights have ", cols, " and ", weight.cols,
            " columns, which must be equal");
    rows += weight.rows;
  }
  check_options(ctx, args, rows);
  if (args.x.dtype == DType::kU8) {
    check_quantized_input(checks, args);
  } else {
    checks.tensor("x", args.x, kFloatTypes, {Checks::kAny, cols});
  }
  checks.output("y", args.y, kFloatTypes,
                {args.x.shape[0], args.gate == Activation::kNone ? rows : rows / 2});
  check_norm("matmul", checks, args.norm_weight, args.norm_eps, cols);
  if (args.bias.rank == 2) {
    checks.tensor("bias", args.bias, {DType::kF32}, {args.x.shape[0], rows});
  } else if (args.bias.present()) {
    checks.tensor("bias", args.bias, {DType::kF32}, {rows});
  }
  if (args.prefetch != nullptr) checks.weight(*args.prefetch);
  if (args.lora == nullptr) return;
  const auto& [a, b] = *args.lora;
  checks.weight(a);
  checks.weight(b);
  require(a.cols == cols && b.cols == a.rows && b.rows == rows, "matmul: lora has a [", a.rows,
          ", ", a.cols, "] and b [", b.rows, ", ", b.cols, "], which must be [rank, ", cols,
          "] and [", rows, ", rank]");
}

/// Whether the product has an adapter that takes calls of its own to the back end.
bool has_separate_adapter(const Context& ctx, const MatmulArgs& args) {
  if (args.lora == nullptr) return false;
  StoredProducts product(args);
  const bool takes_it = product.next() && product.reorder() == nullptr &&
                        dispatch(
                            ctx, [&](auto&) { return false; },
                            [&](auto& gpu) { return cuda::takes_adapter(gpu, product.args()); });
  const bool is_only_call = !product.next();
  return !(takes_it && is_only_call);
}

size_t workspace_bytes(const Context& ctx, const MatmulArgs& args) {
  if (args.y.elements() == 0) return 0;
  if (args.lora != nullptr) {  // This also holds what a fused adapter needs.
    const LoraProducts lora(args);
    size_t most = 0;
    for (const MatmulArgs& product : lora.products)
      most = std::max(most, workspace_bytes(ctx, product));
    return lora.bytes + most;
  }
  size_t most = 0;
  for (StoredProducts product(args); product.next();) {
    const size_t own = dispatch(
        ctx, [&](auto&) { return cpu::matmul_workspace_bytes(product.args()); },
        [&](auto& gpu) { return cuda::matmul_workspace_bytes(gpu, product.args()); });
    most = std::max(most, product.reorder_bytes() + own);
  }
  return most;
}

void check_call(const Context& ctx, const MatmulArgs& args, Workspace workspace) {
  const Checks checks("matmul", ctx);
  check(ctx, args, checks);
  if (args.y.elements() == 0) return;
  checks.apart({"y", args.y},
               {{"x", args.x}, {"norm_weight", args.norm_weight}, {"bias", args.bias}});
  checks.workspace(workspace, workspace_bytes(ctx, args));
}

void launch(Context& ctx, const MatmulArgs& args, Workspace workspace) {
  if (args.y.elements() == 0) return;
  if (has_separate_adapter(ctx, args)) {
    const LoraProducts lora(args, workspace.data);
    const Workspace rest{static_cast<std::byte*>(workspace.data) + lora.bytes,
                         workspace.bytes - lora.bytes};
    for (const MatmulArgs& product : lora.products) matmul(ctx, product, rest);
    return;
  }
  for (StoredProducts product(args, workspace.data); product.next();) {
    if (product.reorder() != nullptr) {
      dispatch(
          ctx, [&](auto& pool) { cpu::reorder_inputs(pool, *product.reorder()); },
          [&](auto& gpu) { cuda::reorder_inputs(gpu, *product.reorder()); });
    }
    const Workspace rest{static_cast<std::byte*>(workspace.data) + product.reorder_bytes(),
                         workspace.bytes - product.reorder_bytes()};
    dispatch(
        ctx, [&](auto& pool) { cpu::matmul(pool, product.args(), rest); },
        [&](auto& gpu) { cuda::matmul(gpu, product.args(), rest); });
  }
}

/// Whether the product is exactly one call to the back end, on the whole workspace.
bool is_one_call(const MatmulArgs& args) {
  StoredProducts product(args);
  return args.y.elements() > 0 && args.lora == nullptr && product.next() &&
         product.reorder() == nullptr && !product.next();
}

/// The products of a chain, each with the path that is fastest among the others.
std::vector<MatmulArgs> with_paths(const Context& ctx, std::span<const MatmulArgs> given) {
  std::vector<MatmulArgs> products(given.begin(), given.end());
  const auto holds = [&](auto predicate, const MatmulArgs& args) {
    StoredProducts stored(args);
    return is_one_call(args) && stored.next() && predicate(stored.args());
  };
  dispatch(
      ctx, [](auto&) {},
      [&](auto& gpu) {
        const auto tiled = [&](const MatmulArgs& args) { return cuda::takes_wgmma(gpu, args); };
        const auto follows = [&](const MatmulArgs& args) {
          return cuda::prefers_wgmma_beside_it(gpu, args);
        };
        if (std::ranges::none_of(given, [&](const auto& args) { return holds(tiled, args); }))
          return;
        for (MatmulArgs& args : products) {
          if (holds(follows, args)) args.path = MatmulPath::kWgmma;
        }
      });
  return products;
}

}  // namespace

size_t matmul_workspace_bytes(const Context& ctx, const MatmulArgs& args) {
  check(ctx, args, Checks("matmul", ctx, Checks::Scope::kShapes));
  return workspace_bytes(ctx, args);
}

std::string describe_matmul(const Context& ctx, const MatmulArgs& args) {
  check(ctx, args, Checks("matmul", ctx, Checks::Scope::kShapes));
  if (args.y.elements() == 0) return "nothing to compute";
  if (has_separate_adapter(ctx, args))
    return "the adapter; then " + describe_matmul(ctx, LoraProducts(args).products.back());
  std::string text;
  for (StoredProducts product(args); product.next();) {
    if (!text.empty()) text += "; then ";
    if (product.reorder() != nullptr) text += "reorder the inputs; then ";
    text += dispatch(
        ctx, [&](auto& pool) { return cpu::describe_matmul(pool, product.args()); },
        [&](auto& gpu) { return cuda::describe_matmul(gpu, product.args()); });
  }
  return text;
}

void matmul(Context& ctx, const MatmulArgs& args, Workspace workspace) {
  check_call(ctx, args, workspace);
  launch(ctx, args, workspace);
}

size_t matmul_chain_workspace_bytes(const Context& ctx, std::span<const MatmulArgs> products) {
  size_t most = 0;
  for (const MatmulArgs& args : products) most = std::max(most, matmul_workspace_bytes(ctx, args));
  return most;
}

void matmul_chain(Context& ctx, std::span<const MatmulArgs> products, Workspace workspace) {
  for (const MatmulArgs& args : products) check_call(ctx, args, workspace);
  const std::vector<MatmulArgs> chain = with_paths(ctx, products);
  cuda::Planes pending;
  for (size_t i = 0; i < chain.size(); ++i) {
    MatmulArgs args = chain[i];
    const MatmulArgs* const next = i + 1 < chain.size() ? &chain[i + 1] : nullptr;
    // A hint names one weight. Of several, it would start only some of a kernel's blocks early.
    if (next != nullptr && next->weights.size() == 1 && args.prefetch == nullptr)
      args.prefetch = next->weights.data();
    if (!is_one_call(args)) {
      launch(ctx, args, workspace);
      continue;
    }
    StoredProducts own(args), after(next != nullptr ? *next : args);
    own.next();
    const bool joins = next != nullptr && is_one_call(*next) && after.next();
    dispatch(
        ctx, [&](auto& pool) { cpu::matmul(pool, own.args(), workspace); },
        [&](auto& gpu) {
          pending =
              cuda::matmul(gpu, own.args(), workspace, pending, joins ? &after.args() : nullptr);
        });
  }
}

}  // namespace qmill
