#include "plan/mixture.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "formats/tiled/layout.h"
#include "plan/rings.h"
#include "plan/table_copies.h"

namespace qmill {
namespace {

// The costs are fitted on an H100 to the experts of Qwen3 30B-A3B, Qwen3.5 35B-A3B, Gemma 4 26B-A4B
// and gpt-oss 20B.

/// The fixed cost of each method, apart from reading the weights. The methods are two matrix-vector
/// kernels, the mixture kernel, and two tiled products with the kernels that route, sort, convert
/// and sum.
constexpr double kMatvecNs = 6000;
constexpr double kMixtureNs = 14000;
constexpr double kSortedNs = 25000;
/// For each `kSortedTileSlots` slots of an expert, the tiled kernel takes `kSortedSlowdown` times
/// as long as reading that expert's weights.
constexpr double kSortedSlowdown = 1.25;
constexpr int kSortedTileSlots = 32;

/// The expected number of groups of up to `size` slots. Trained routers favour some experts, so an
/// expert's number of slots is modelled as geometrically distributed: it exceeds n with a
/// probability of `r^(n + 1)`.
double expected_groups(const MixtureShape& shape, int size) {
  const double r =
      static_cast<double>(shape.slots()) / static_cast<double>(shape.slots() + shape.experts);
  return static_cast<double>(shape.experts) * r / (1 - std::pow(r, size));
}

bool is_fastest(const MixtureShape& shape, const DeviceInfo& device) {
  const double expert_ns = reading_ns({1, shape.gate_up.cols, {&shape.gate_up, 1}}, device) +
                           reading_ns({1, shape.down.cols, {&shape.down, 1}}, device);
  const double others =
      shape.slots() <= shape.experts
          ? kMatvecNs + static_cast<double>(shape.slots()) * expert_ns
          : kSortedNs + expected_groups(shape, kSortedTileSlots) * expert_ns * kSortedSlowdown;
  return kMixtureNs + expected_groups(shape, MixturePlan::kGroupSlots) * expert_ns < others;
}

MixturePlan::Product product_of(const Weight& weight) {
  return {Divisor(static_cast<int>(ceil_div(weight.rows, MixturePlan::kPanelRows))),
          static_cast<int>(ceil_div(weight.cols, tiled::kStepCols)),
          static_cast<int>(ceil_div(weight.cols, tiled::kTileCols))};
}

/// The plan, if a block has room for its ring and two items' activations.
std::optional<MixturePlan> fit(const MixtureShape& shape, const DeviceInfo& device) {
  constexpr int64_t kMostRows = 1 << 20;
  const Weight weights[] = {shape.gate_up, shape.down};
  const int64_t tiles = ceil_div(std::max(shape.gate_up.cols, shape.down.cols), tiled::kTileCols);
  // The rows that one `ldmatrix` reads must start in different banks.
  const int64_t row_pitch = tiles * tiled::kTileCols * 2 + 16;
  const int64_t activations = 2 * row_pitch * MixturePlan::kGroupSlots;
  const int64_t tile_scales = 2 * tiles * MixturePlan::kGroupSlots * int64_t{sizeof(float)};
  const int tile_pitch = largest_tile_bytes(weights);
  const int64_t stage_bytes = int64_t{tile_pitch} * MixturePlan::kPanelSlabs;
  int64_t room = device.shared_bytes - activations - tile_scales - MixturePlan::kControlBytes;
  const int copies = table_copies(weights, room - MixturePlan::kStages * stage_bytes,
                                  tiles * MixturePlan::kPanelSlabs);
  const int tables = stream_table_bytes(weights, copies);
  room -= tables;
  if (!device.hopper || shape.used > MixturePlan::kMaxUses || shape.down.rows > kMostRows ||
      room < MixturePlan::kStages * stage_bytes) {
    return {};
  }
  int64_t end = MixturePlan::kStages * stage_bytes;
  const auto take = [&](int64_t bytes) {
    return static_cast<int>(std::exchange(end, end + bytes));
  };
  return MixturePlan{
      .products = {product_of(shape.gate_up), product_of(shape.down)},
      .routers = static_cast<int>(ceil_div(shape.tokens, MixturePlan::kRouterTokens)),
      .workers = device.multiprocessors,
      .tile_pitch = tile_pitch,
      .row_pitch = static_cast<int>(row_pitch),
      .table_copies = copies,
      .shared = {take(activations), take(tables), take(tile_scales), take(0)}};
}

}  // namespace

int64_t most_mixture_tokens(const MixtureShape& shape, const DeviceInfo& device) {
  return fit(shape, device) ? std::min(shape.tokens, MixturePlan::kMaxSlots / shape.used) : 0;
}

std::optional<MixturePlan> plan_mixture(const MixtureShape& shape, const DeviceInfo& device) {
  if (shape.slots() > MixturePlan::kMaxSlots) return {};
  const auto plan = fit(shape, device);
  return plan && is_fastest(shape, device) ? plan : std::nullopt;
}

}  // namespace qmill
