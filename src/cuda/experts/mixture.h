#pragma once

#include <optional>

#include "args/experts.h"
#include "cuda/device_context.h"
#include "cuda/matmul/operands.h"
#include "plan/mixture.h"

namespace qmill::cuda {

/// Up to eight slots of one expert: those from `first_rank` on in its list.
struct alignas(8) SlotGroup {
  int expert;
  int first_rank;
};

/// The slots, sorted by expert. A slot is one use of an expert by one token. The arrays lie in the
/// workspace, and may hold garbage before the kernel fills them.
struct SlotLists {
  uint16_t* slots;  ///< [experts, `stride`]: the slots of each expert, in any order.
  int stride;
  SlotGroup* groups;
  uint32_t* gated_panels;  ///< For each group: how many panels of `gate_up` are done.
};

/// Where the two products leave their results, as contiguous rows.
struct ExpertResults {
  float* gated;    ///< [slots, down's cols].
  float* outputs;  ///< [slots, down's rows].
};

struct MixtureParams {
  MixturePlan plan;
  Input inputs[2];     ///< The tokens, and `results.gated`.
  WeightList weights;  ///< The first expert's `gate_up` and `down`.
  int64_t expert_bytes[2];
  TensorView biases[2];  ///< Optional f32 [experts, rows].
  Activation gate;
  std::optional<Swiglu> swiglu;
  /// If this has no logits, the experts are already chosen, and the kernel reads their ids.
  RouteArgs route;
  Divisor used;
  ExpertSumArgs sum;
  SlotLists lists;
  ExpertResults results;
  uint32_t* counters;
  uint32_t* ticket_counter;
};

/// The workspace that `launch_mixture` needs for the tokens of `args` or fewer. `args` must have at
/// least one slot.
size_t mixture_workspace_bytes(const DeviceContext& ctx, const ExpertFeedForwardArgs& args);

/// Enqueues all of `expert_feed_forward` as one kernel, if that is fastest, and returns whether it
/// did. If `choice` has logits, the kernel also routes.
bool launch_mixture(const DeviceContext& ctx, const RouteArgs& choice,
                    const ExpertFeedForwardArgs& args, const ExpertResults& results,
                    Workspace workspace);

/// Launches the kernel. Only `launch_mixture` calls this.
void launch_mixture_kernel(const DeviceContext& ctx, const MixtureParams& params);

}  // namespace qmill::cuda
