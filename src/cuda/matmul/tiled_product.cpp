#include "cuda/matmul/tiled_product.h"

#include <ostream>

#include "cuda/matmul/int8.h"
#include "cuda/matmul/wgmma.h"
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

/// The copy engine can store 16-bit results in aligned rows, if no tile overhangs the next
/// weight's.
void stage_results_if_faster(WgmmaParams& p) {
  const Output& out = p.out;
  if (!WgmmaPlan::may_stage_results(p.plan.tile_tokens) || p.groups.tiles != nullptr ||
      out.dtype == DType::kF32 || out.accumulate) {
    return;
  }
  // With no next tile to hide behind, it pays only for a gate's results, which are half as wide.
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

}  // namespace

TiledProduct::TiledProduct(const MatmulShape& shape, MatmulPath path, const DeviceInfo& device)
    : cols_(shape.cols),
      int8_rows_(!takes_wgmma(path, device) && has_blocks(shape.weights[0].format)) {
  if (takes_wgmma(path, device)) {
    plan_ = plan_wgmma(shape, device);
  } else {
    plan_ = plan_int8(shape, device);
  }
}

const TilePlan& TiledProduct::plan() const {
  return std::visit([](const TilePlan& plan) -> const TilePlan& { return plan; }, plan_);
}

Rows TiledProduct::in_own_form(Rows rows) const {
  rows.form = int8_rows_ ? Rows::Form::kInt8 : Rows::Form::kFp16;
  if (int8_rows_) rows.scales = nullptr;
  return rows;
}

void TiledProduct::launch(const DeviceContext& ctx, const Rows& rows, const TileParams& params,
                          bool joins_previous) const {
  if (const auto* plan = std::get_if<Int8Plan>(&plan_)) {
    const int64_t row_bytes = int8_rows_ ? tiled::int8_row_bytes(cols_) : 2 * cols_;
    launch_int8_matmul(ctx, {params, rows.data, rows.stride, row_bytes, *plan});
    return;
  }
  const DeviceGuard guard(ctx.index());
  const auto& plan = std::get<WgmmaPlan>(plan_);
  WgmmaParams own{params,
                  swizzled_tensor_map(rows.data, rows.count, cols_, rows.stride, plan.box_tokens),
                  plan, rows.form == Rows::Form::kBf16, joins_previous};
  stage_results_if_faster(own);
  launch_for_width(ctx, own);
}

std::ostream& operator<<(std::ostream& out, const TiledProduct& product) {
  const bool wgmma = std::holds_alternative<WgmmaPlan>(product.plan_);
  return out << (wgmma ? "wgmma: " : product.int8_rows_ ? "int8: " : "mma: ") << product.plan();
}

}  // namespace qmill::cuda
