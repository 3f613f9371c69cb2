// Decides whether the feed-forward of a mixture of experts runs as one persistent kernel, and how
// that kernel divides its work.
#pragma once

#include <optional>

#include "base/divisor.h"
#include "formats/tiled/shape.h"
#include "plan/device_info.h"
#include "qmill/weight.h"

namespace qmill {

/// The sizes that the plan depends on. None of them is zero.
struct MixtureShape {
  int64_t tokens;
  int64_t used;  ///< The number of experts that each token uses.
  int64_t experts;
  Weight gate_up;  ///< Only the formats and sizes of `gate_up` and `down` matter.
  Weight down;

  /// A slot is one use of an expert by one token.
  constexpr int64_t slots() const { return tokens * used; }
};

/// A *group* is up to eight slots of one expert, and a *panel* is `kPanelRows` rows of a weight. A
/// block takes one *item* at a time, which is the product of a group with one panel of `gate_up` or
/// `down`.
struct MixturePlan {
  static constexpr int kGroupSlots = 8;
  static constexpr int kPanelSlabs = 16;
  static constexpr int kPanelRows = kPanelSlabs * tiled::kSlabRows;
  static constexpr int kRouterTokens = 8;  ///< The tokens that one block routes.
  static constexpr int kMaxUses = 32;
  static constexpr int kMaxSlots = 2048;
  /// The stages of the ring buffer for weights. Each holds one tile of every slab of a panel. More
  /// stages only delay the loads of activations, and lose up to 2% on an H100.
  static constexpr int kStages = 2;
  static constexpr int kControlBytes = 512;

  struct Product {
    Divisor panels;
    int steps;  ///< The steps in one slab.
    int tiles;
  } products[2];  ///< The products with `gate_up` and with `down`.

  int routers;  ///< The number of blocks that route tokens. They are the first to start.
  int workers;  ///< The number of blocks that multiply.

  int tile_pitch;  ///< The bytes between tiles in the ring.
  int row_pitch;   ///< The bytes between the fp16 activations of two slots.
  int table_copies;

  /// Where the parts of a block's shared memory start. The ring comes first.
  struct Offsets {
    int activations;  ///< There are two buffers, each for one item.
    int tables;
    int tile_scales;
    int control;
  } shared;

  constexpr int shared_bytes() const { return shared.control + kControlBytes; }
};

/// The most tokens for which `plan_mixture` can give a plan, up to those of `shape`.
int64_t most_mixture_tokens(const MixtureShape& shape, const DeviceInfo& device);

/// Returns no plan if the kernel cannot run, or if a kernel for each product would be faster.
std::optional<MixturePlan> plan_mixture(const MixtureShape& shape, const DeviceInfo& device);

}  // namespace qmill
