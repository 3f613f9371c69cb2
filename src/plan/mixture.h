// When a mixture of experts' whole feed-forward is one persistent kernel, and how that is split.
#pragma once

#include <optional>

#include "base/divisor.h"
#include "formats/tiled/shape.h"
#include "plan/device_info.h"
#include "qmill/weight.h"

namespace qmill {

/// What the plan depends on. None of it is empty.
struct MixtureShape {
  int64_t tokens;
  int64_t used;  ///< The experts of each token.
  int64_t experts;
  Weight gate_up;  ///< Only the format and the sizes of these two count.
  Weight down;

  /// A slot is one use of an expert by one token.
  constexpr int64_t slots() const { return tokens * used; }
};

/// A *group* is up to eight slots of one expert. A block takes one *item* at a time: a group times
/// one panel of rows of `gate_up` or `down`.
struct MixturePlan {
  static constexpr int kGroupSlots = 8;
  static constexpr int kPanelSlabs = 16;
  static constexpr int kPanelRows = kPanelSlabs * tiled::kSlabRows;
  static constexpr int kRouterTokens = 8;  ///< Those that one block routes.
  static constexpr int kMaxUses = 32;
  static constexpr int kMaxSlots = 2048;
  /// Of the ring of weights. Each holds one tile of every slab of a panel. More stages only delay
  /// the activations, and lose up to 2% on an H100.
  static constexpr int kStages = 2;
  static constexpr int kControlBytes = 512;

  struct Product {
    Divisor panels;
    int steps;  ///< In a slab.
    int tiles;
  } products[2];  ///< With `gate_up`, and with `down`.

  int routers;  ///< The first blocks route the tokens, and end.
  int workers;  ///< The others multiply.

  int tile_pitch;  ///< The room for one tile in the ring.
  int row_pitch;   ///< The room for one slot's fp16 activations.
  int table_copies;

  /// Where the parts of a block's shared memory start. The ring comes first.
  struct Offsets {
    int activations;  ///< Of two items.
    int tables;
    int tile_scales;
    int control;
  } shared;

  constexpr int shared_bytes() const { return shared.control + kControlBytes; }
};

/// The most tokens for which `plan_mixture` can give a plan, up to those of `shape`.
int64_t most_mixture_tokens(const MixtureShape& shape, const DeviceInfo& device);

/// None if the kernel cannot run, or if a kernel for each product would be faster.
std::optional<MixturePlan> plan_mixture(const MixtureShape& shape, const DeviceInfo& device);

}  // namespace qmill
