#include "cuda/matmul/tiled_product.h"

#include <ostream>

#include "cuda/matmul/int8.h"
#include "cuda/matmul/wgmma8.h"
#include "cuda/tensor_map.h"
#include "formats/list.h"

namespace qmill::cuda {
namespace {

template <int TileTokens = WgmmaPlan::kMinTileTokens>
void launch_for_width(const DeviceContext& ctx, const WgmmaParams& params) {
  if constexpr (TileTokens < WgmmaPlan::kMaxTileTokens) {
    if (params.plan.tile_tokens > TileTokens) return launch_for_width<2 * TileTokens>(ctx, params);
  }
  launch_wgmma_matmul<TileTokens>(ctx, params);
}

/// Sets `p` up to store its results by TMA, if that is possible and faster. It needs 16-bit results
/// in aligned rows, and no tile may overhang the next weight's rows.
void stage_results_if_faster(WgmmaParams& p) {
  const Output& out = p.out;
  if (!WgmmaPlan::may_stage_results(p.plan.tile_tokens) || p.groups.tiles != nullptr ||
      out.dtype == DType::kF32 || out.accumulate) {
    return;
  }
  // If no block has a further tile to overlap the store with, TMA pays only for gated results,
  // which are half as wide.
  if (p.plan.schedule.tiles() <= p.plan.schedule.workers() && out.gate == Activation::kNone) return;
  int rows = 0;
  for (const WeightList::Part& part : p.weights.parts) {
    if (part.rows > 0 && rows % TilePlan::kPanelRows != 0) return;
    rows += part.rows;
  }
  std::byte* const y = out.y + out.column_offset(p.weights.parts[0].first_row);
  const int64_t bytes = out.column_offset(rows);
  if ((reinterpret_cast<intptr_t>(y) | bytes | out.stride) % 16 != 0 || out.stride < bytes) return;
  p.results = swizzled_tensor_map(y, p.tokens, bytes / 2, out.stride, p.plan.used_tokens);
  p.result_stages = TilePlan::kPanelRows * out.row_bytes / (2 * tiled::kStepCols);
}

void pair_columns(WeightList& weights) {
  weights.steps = ceil_div(weights.steps, 2);
  weights.tiles = ceil_div(weights.steps, tiled::kTileSteps);
  for (WeightList::Part& part : weights.parts) part.shape = paired_shape(part.shape);
}

}  // namespace

TiledProduct::TiledProduct(const MatmulShape& shape, MatmulPath path, OperandType operands,
                           const DeviceInfo& device)
    : cols_(shape.cols), operands_(operands), form_(Rows::Form::kFp16) {
  if (operands != OperandType::k16Bit) {
    form_ = operands == OperandType::kFp8    ? Rows::Form::kFp8
            : operands == OperandType::kInt8 ? Rows::Form::kPlainInt8
                                             : Rows::Form::kMixedInt8;
    plan_ = plan_wgmma8(shape, device);
  } else if (takes_wgmma(path, device)) {
    plan_ = plan_wgmma(shape, device);
  } else {
    if (has_blocks(shape.weights[0].format)) form_ = Rows::Form::kInt8;
    plan_ = plan_int8(shape, device);
  }
}

const TilePlan& TiledProduct::plan() const {
  return std::visit([](const TilePlan& plan) -> const TilePlan& { return plan; }, plan_);
}

Rows TiledProduct::in_own_form(Rows rows) const {
  rows.form = form_;
  if (form_ == Rows::Form::kInt8) rows.scales = nullptr;
  return rows;
}

void TiledProduct::launch(const DeviceContext& ctx, const Rows& rows, const TileParams& params,
                          bool joins_previous) const {
  if (const auto* plan = std::get_if<Int8Plan>(&plan_)) {
    const int64_t row_bytes = form_ == Rows::Form::kInt8 ? tiled::int8_row_bytes(cols_) : 2 * cols_;
    launch_int8_matmul(ctx, {params, rows.data, rows.stride, row_bytes, *plan});
    return;
  }
  const DeviceGuard guard(ctx.index());
  const auto& plan = std::get<WgmmaPlan>(plan_);
  const bool wide = operands_ == OperandType::k16Bit;
  WgmmaParams own{params,
                  swizzled_tensor_map(rows.data, rows.count, wide ? cols_ : cols_ / 2, rows.stride,
                                      plan.box_tokens),
                  plan, rows.form == Rows::Form::kBf16, joins_previous};
  stage_results_if_faster(own);
  if (wide) return launch_for_width(ctx, own);
  pair_columns(own.weights);
  launch_wgmma8_matmul(ctx, own);
}

std::ostream& operator<<(std::ostream& out, const TiledProduct& product) {
  const bool wgmma = std::holds_alternative<WgmmaPlan>(product.plan_);
  const char* name = wgmma ? "wgmma" : "mma";
  if (product.form_ == Rows::Form::kInt8) name = "int8";
  if (product.form_ == Rows::Form::kFp8) name = "wgmma in FP8";
  if (product.form_ == Rows::Form::kPlainInt8) name = "wgmma in int8";
  if (product.form_ == Rows::Form::kMixedInt8) name = "requantize, then wgmma in int8";
  return out << name << ": " << product.plan();
}

}  // namespace qmill::cuda
