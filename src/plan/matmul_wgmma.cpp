#include "plan/matmul_wgmma.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "formats/tiled/layout.h"
#include "plan/matmul_wgmma8.h"
#include "plan/table_copies.h"

namespace qmill {
namespace {

// The kernel's costs in clocks, fitted on an H100 to Q4_K in the projections of Llama 3 8B. A unit
// is 128 rows by 256 columns.
constexpr int kUnitClocksPerToken = 20;  // The tensor cores' rate.
// Unpacking partly overlaps the wgmmas, so the two costs add in quadrature.
constexpr int kUnpackClocks = 1400;
constexpr int kStoreClocksPerToken = 20;
constexpr int kHandOverClocks = 4000;  // Until partial sums reach another block.
constexpr int kHandOverClocksPerToken = 16;
/// One multiprocessor's share of the memory bandwidth, and the largest weight that stays in L2
/// until it is read again.
constexpr int kMemoryBytesPerClock = 10;
constexpr int kCachedWeightBytes = 32 << 20;
/// The factor on the work of the second of two side-by-side launches. It starts later, which
/// matters most with few tokens. The second factor is for more than 128.
constexpr int kLateStartPercent = 150;
constexpr int kWideLateStartPercent = 120;

/// With narrower tiles, the activations are too small a share of the traffic to be worth
/// multicasting.
constexpr int kMinClusterTokens = 128;
/// A block gets at least `kWantedWeightStages` stages of weights, if that leaves room for
/// `kWantedActivationStages` stages of activations.
constexpr int kWantedWeightStages = 3;
constexpr int kWantedActivationStages = 4;
/// A narrow block starts early, and more bytes of weights in flight only delay its activations.
constexpr int kMostNarrowWeightBytes = 96 * 1024;

/// Up to this many tokens, reading the weights bounds a product, and 8-bit operands gain nothing.
constexpr int kMost16BitTokens = 64;
/// Requantizing a weight costs about what int8 saves on 500 tokens.
constexpr int kLeastRequantizedTokens = 768;
constexpr int64_t kMostInt8Cols = INT32_MAX / (127 * 127);

TilePlan plan_for_width(const MatmulShape& shape, tiled::Shape layout, int tile_tokens,
                        const DeviceInfo& device) {
  const bool pairs = tile_tokens >= kMinClusterTokens && device.multiprocessors > 1 &&
                     shape.row_groups(TilePlan::kPanelRows) % 2 == 0;
  const bool cached = layout.weight_bytes(shape.row_groups(1), shape.cols) <= kCachedWeightBytes;
  const int lone_read =
      cached ? 0 : TilePlan::kPanelSlabs * layout.tile_bytes() / kMemoryBytesPerClock;
  return plan_tiles(shape, tile_tokens, pairs ? 2 : 1, device.multiprocessors, [=](int width) {
    return TileCosts{
        .unit = static_cast<int64_t>(std::hypot(width * kUnitClocksPerToken, kUnpackClocks)),
        .store = int64_t{width} * kStoreClocksPerToken,
        .hand_over = kHandOverClocks,
        .contributor = int64_t{tile_tokens} * kHandOverClocksPerToken,
        .lone_read = lone_read};
  });
}

WgmmaPlan plan_for_layout(const MatmulShape& shape, tiled::Shape layout, int least_tile_tokens,
                          const DeviceInfo& device) {
  TilePlan best = plan_for_width(shape, layout, least_tile_tokens, device);
  for (int width = 2 * best.tile_tokens; width <= widest_wgmma_tile(shape.tokens); width *= 2) {
    if (const TilePlan wider = plan_for_width(shape, layout, width, device);
        wider.clocks < best.clocks)
      best = wider;
  }
  WgmmaPlan plan{best};
  // An expert's tile may be mostly empty. Fetching it in smaller TMA boxes pays only for the widest
  // tiles.
  const bool in_turns = shape.experts > 0 && plan.tile_tokens == WgmmaPlan::kMaxTileTokens;
  plan.box_tokens = (in_turns ? WgmmaPlan::kWidthStep : plan.used_tokens) / plan.cluster;
  plan.weight_stage_bytes =
      layout.tile_bytes(WgmmaPlan::weight_steps(layout)) * WgmmaPlan::kPanelSlabs;
  const int spare =
      plan.tile_tokens <= WgmmaPlan::kMaxNarrowTokens ? DeviceInfo::kSpareSharedBytes : 0;
  int room = device.shared_bytes - WgmmaPlan::kControlBytes - spare;
  const int wanted = kWantedWeightStages * plan.weight_stage_bytes +
                     kWantedActivationStages * plan.activation_stage_bytes();
  const int64_t block_tiles = int64_t{plan.schedule.tiles()} * WgmmaPlan::kPanelSlabs *
                              ceil_div(shape.cols, tiled::kTileCols) / plan.schedule.workers();
  plan.codebook_copies = codebook_copies(shape.weights[0].format, room - wanted, block_tiles);
  plan.codebook_bytes = plan.codebook_copies * layout.codebook_bytes;
  room -= plan.codebook_bytes;
  // Activations come from L2 and weights from memory, so weights are fetched further ahead.
  int ahead = room / (plan.weight_stage_bytes + 2 * plan.activation_step_bytes());
  if (plan.tile_tokens <= WgmmaPlan::kMaxNarrowTokens)
    ahead = std::min(ahead, kMostNarrowWeightBytes / plan.weight_stage_bytes);
  const int most =
      (room - kWantedActivationStages * plan.activation_stage_bytes()) / plan.weight_stage_bytes;
  plan.weight_stages =
      std::clamp(std::max(ahead, std::min(most, kWantedWeightStages)), 2, WgmmaPlan::kMaxStages);
  plan.activation_stages = std::min(
      (room - plan.weight_stages * plan.weight_stage_bytes) / plan.activation_stage_bytes(),
      WgmmaPlan::kMaxStages);
  return plan;
}

}  // namespace

int widest_wgmma_tile(int64_t tokens) {
  const int64_t clamped =
      std::clamp<int64_t>(tokens, WgmmaPlan::kMinTileTokens, WgmmaPlan::kMaxTileTokens);
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(clamped)));
}

int first_launch_share(const MatmulShape& first, const MatmulShape& rest,
                       const DeviceInfo& device) {
  const bool few_tokens = first.tokens <= WgmmaPlan::kMaxTileTokens / 2;
  const auto work = [&](const MatmulShape& shape) {
    int64_t sum = 0;
    for (const Weight& weight : shape.weights) {
      sum += ceil_div(weight.rows, WgmmaPlan::kPanelRows) *
             (few_tokens ? tiled::shape_of(weight.format).tile_bytes() : 1);
    }
    return sum;
  };
  const int64_t later = work(rest) * (few_tokens ? kLateStartPercent : kWideLateStartPercent);
  const int64_t earlier = work(first) * 100;
  const int64_t fair = device.multiprocessors * earlier / (earlier + later);
  return static_cast<int>(
      std::clamp<int64_t>(fair, 1, device.multiprocessors - std::ssize(rest.weights)));
}

WgmmaPlan plan_wgmma(const MatmulShape& shape, const DeviceInfo& device) {
  return plan_for_layout(shape, tiled::shape_of(shape.weights[0].format), WgmmaPlan::kMinTileTokens,
                         device);
}

WgmmaPlan plan_wgmma8(const MatmulShape& shape, const DeviceInfo& device) {
  MatmulShape paired = shape;
  paired.cols /= 2;
  return plan_for_layout(paired, paired_shape(tiled::shape_of(shape.weights[0].format)),
                         kWgmma8MinTileTokens, device);
}

OperandType choose_operands(const MatmulShape& shape, Precision allowed, MatmulPath path,
                            const DeviceInfo& device) {
  if (allowed == Precision::k16Bit || !device.hopper || path == MatmulPath::kInt8 ||
      shape.tokens <= int64_t{kMost16BitTokens} * std::max(shape.experts, 1)) {
    return OperandType::k16Bit;
  }
  // The producer of weights copies whole paired steps, and with scales in blocks whole tiles.
  const bool whole_steps = shape.cols % kWgmma8StepCols == 0;
  const auto is_fp8 = [&](const Weight& weight) {
    return weight.format == Format::kF8_E4M3 ||
           (weight.format == Format::kF8_E4M3_128 && shape.cols % tiled::kTileCols == 0);
  };
  const auto is_int8 = [](const Weight& weight) { return weight.format == Format::kI8; };
  if (whole_steps && std::ranges::all_of(shape.weights, is_fp8)) return OperandType::kFp8;
  if (shape.cols > kMostInt8Cols) return OperandType::k16Bit;
  if (whole_steps && std::ranges::all_of(shape.weights, is_int8)) return OperandType::kInt8;
  const bool gains = shape.tokens >= kLeastRequantizedTokens || path == MatmulPath::kWgmma;
  return allowed == Precision::kInt8 && shape.experts == 0 && gains ? OperandType::kRequantized
                                                                    : OperandType::k16Bit;
}

}  // namespace qmill
