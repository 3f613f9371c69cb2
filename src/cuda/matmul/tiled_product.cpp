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
  rows.int8 = int8_rows_;
  if (int8_rows_) rows.scales = nullptr;
  return rows;
}

void TiledProduct::launch(const DeviceContext& ctx, const Rows& rows, const TileParams& params,
                          bool joins_previous) const {
  if (const auto* plan = std::get_if<Int8Plan>(&plan_)) {
    const int64_t row_bytes = rows.int8 ? tiled::int8_row_bytes(cols_) : 2 * cols_;
    launch_int8_matmul(ctx, {params, rows.data, rows.stride, row_bytes, *plan});
    return;
  }
  const DeviceGuard guard(ctx.index());
  const auto& plan = std::get<WgmmaPlan>(plan_);
  const int box_rows = plan.used_tokens / plan.cluster;
  launch_for_width(
      ctx, {params, swizzled_tensor_map(rows.data, rows.count, cols_, rows.stride, box_rows), plan,
            joins_previous});
}

std::ostream& operator<<(std::ostream& out, const TiledProduct& product) {
  const bool wgmma = std::holds_alternative<WgmmaPlan>(product.plan_);
  return out << (wgmma ? "wgmma: " : product.int8_rows_ ? "int8: " : "mma: ") << product.plan();
}

}  // namespace qmill::cuda
