#include "cuda/experts/mixture.h"

#include <array>

#include "cuda/matmul/tiled_product.h"

namespace qmill::cuda {
namespace {

MixtureShape shape_of(const ExpertFeedForwardArgs& args) {
  return {args.ids.shape[0], args.ids.shape[1], args.down.count, args.gate_up.first,
          args.down.first};
}

SlotLists take_lists(Scratch& scratch, const MixtureShape& shape) {
  const auto stride = static_cast<int>(round_up(shape.slots(), MixturePlan::kGroupSlots));
  return {.slots = scratch.take<uint16_t>(shape.experts * stride),
          .stride = stride,
          .groups = scratch.take<SlotGroup>(shape.slots()),
          .gated_panels = scratch.take<uint32_t>(shape.slots())};
}

}  // namespace

size_t mixture_workspace_bytes(const DeviceContext& ctx, const ExpertFeedForwardArgs& args) {
  MixtureShape shape = shape_of(args);
  shape.tokens = most_mixture_tokens(shape, ctx.info());
  Scratch scratch;
  take_lists(scratch, shape);
  return scratch.bytes();
}

bool launch_mixture(const DeviceContext& ctx, const RouteArgs& choice,
                    const ExpertFeedForwardArgs& args, const ExpertResults& results,
                    Workspace workspace) {
  const MixtureShape shape = shape_of(args);
  const std::optional<MixturePlan> plan = plan_mixture(shape, ctx.info());
  if (!plan) return false;
  Scratch scratch(workspace);
  const TensorView gated = TensorView::contiguous(results.gated, DType::kF32, args.x.device,
                                                  {shape.slots(), shape.down.cols});
  launch_mixture_kernel(
      ctx,
      {.plan = *plan,
       .inputs = {Input(MatmulArgs{
                      .x = args.x, .norm_weight = args.norm_weight, .norm_eps = args.norm_eps}),
                  Input(MatmulArgs{.x = gated})},
       .weights = WeightList(std::array{shape.gate_up, shape.down}, tiled::kSlabRows),
       .expert_bytes = {static_cast<int64_t>(expert_stride(args.gate_up)),
                        static_cast<int64_t>(expert_stride(args.down))},
       .biases = {args.gate_up_bias, args.down_bias},
       .gate = args.gate,
       .swiglu = args.swiglu != Swiglu{} ? std::optional(args.swiglu) : std::nullopt,
       .route = choice,
       .used = Divisor(static_cast<int>(shape.used)),
       .sum = {results.outputs, args.weights, args.ids, static_cast<int>(shape.experts), args.y,
               args.accumulate, /*bias=*/{}},
       .lists = take_lists(scratch, shape),
       .results = results,
       .counters = ctx.counters(),
       .ticket_counter = ctx.ticket_counter()});
  return true;
}

}  // namespace qmill::cuda
