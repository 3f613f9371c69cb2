#include "qmill/batched_matmul.h"

#include <algorithm>

#include "base/require.h"
#include "ops/matmul_checks.h"

namespace qmill {
namespace {

constexpr std::string_view kOp = "batched_matmul";

void check(const Checks& checks, const BatchedMatmulArgs& args) {
  constexpr int64_t kAny = Checks::kAny;
  const Weight& weight = args.weights.first;
  const auto& shape = args.x.shape;
  checks.weight(weight);
  checks.tensor("x", args.x, kFloatTypes, {kAny, kAny, kAny, weight.cols});
  checks.output("y", args.y, kFloatTypes, {shape[0], shape[1], shape[2], weight.rows});
  const int64_t count = args.weights.count;
  const int64_t inner = args.inner_weights;
  require(count > 0 && inner > 0 && count % inner == 0, kOp, ": inner_weights is ", inner,
          ", and must divide the ", count, " weights");
  require(shape[0] % (count / inner) == 0 && shape[1] % inner == 0, kOp, ": the weights are [",
          count / inner, ", ", inner, "], which must divide x's batch of [", shape[0], ", ",
          shape[1], "]");
}

/// The entries of the inner axis that one product takes. y is not empty.
int64_t merged_entries(const BatchedMatmulArgs& args) {
  const auto evenly_spaced = [](const TensorView& view) {
    return view.shape[2] == 1 || view.strides[1] == view.shape[2] * view.strides[2];
  };
  return evenly_spaced(args.x) && evenly_spaced(args.y) ? args.x.shape[1] / args.inner_weights : 1;
}

/// The rows of the entries [p, q] to [p, q + entries), as a matrix.
TensorView rows_of(const TensorView& view, int64_t p, int64_t q, int64_t entries) {
  TensorView rows = view.data != nullptr ? view.slice(0, p, 1).slice(1, q, entries) : view;
  rows.rank = 2;
  rows.shape = {entries * view.shape[2], view.shape[3]};
  rows.strides = {view.strides[view.shape[2] == 1 ? 1 : 2], 1};
  return rows;
}

MatmulArgs product(const BatchedMatmulArgs& args, const Weight& weight, int64_t p, int64_t q) {
  const int64_t entries = merged_entries(args);
  return {.x = rows_of(args.x, p, q, entries),
          .weights = {&weight, 1},
          .y = rows_of(args.y, p, q, entries)};
}

}  // namespace

size_t batched_matmul_workspace_bytes(const Context& ctx, const BatchedMatmulArgs& args) {
  check(Checks(kOp, ctx, Checks::Scope::kShapes), args);
  if (args.y.elements() == 0) return 0;
  return matmul_workspace_bytes(ctx, product(args, args.weights.first, 0, 0));
}

void batched_matmul(Context& ctx, const BatchedMatmulArgs& args, Workspace workspace) {
  const Checks checks(kOp, ctx);
  check(checks, args);
  if (args.y.elements() == 0) return;
  checks.apart({"y", args.y}, {{"x", args.x}});
  checks.workspace(workspace, batched_matmul_workspace_bytes(ctx, args));
  const int64_t outer_share = args.x.shape[0] / (args.weights.count / args.inner_weights);
  const int64_t inner_share = args.x.shape[1] / args.inner_weights;
  for (int64_t p = 0; p < args.x.shape[0]; ++p) {
    for (int64_t q = 0; q < args.x.shape[1]; q += merged_entries(args)) {
      const Weight weight = args.weights[p / outer_share * args.inner_weights + q / inner_share];
      matmul(ctx, product(args, weight, p, q), workspace);
    }
  }
}

}  // namespace qmill
