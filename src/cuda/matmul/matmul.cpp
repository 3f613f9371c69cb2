#include "cuda/matmul/matmul.h"

#include <algorithm>
#include <functional>
#include <variant>

#include "base/require.h"
#include "cuda/matmul/dots.h"
#include "cuda/matmul/matvec.h"
#include "cuda/matmul/reduce.h"
#include "cuda/matmul/requantize.h"
#include "cuda/matmul/stream.h"
#include "cuda/matmul/tiled_product.h"
#include "formats/tiled/layout.h"
#include "plan/matmul_wgmma8.h"

namespace qmill::cuda {
namespace {

MatmulShape shape_of(const MatmulArgs& args) {
  return {args.x.shape[0], args.weights[0].cols, args.weights, 0, args.prefetch != nullptr};
}

bool is_quantized(const MatmulArgs& args) { return args.x.dtype == DType::kU8; }
MatmulPath path_of(const MatmulArgs& args) {
  return is_quantized(args) ? MatmulPath::kInt8 : args.path;
}

std::optional<DotsPlan> dots_plan(const DeviceContext& ctx, const MatmulArgs& args) {
  return plan_dots(shape_of(args), path_of(args), ctx.info());
}

/// A plan for one of the two kernels that convert their own activations.
using FewTokensPlan = std::variant<MatvecPlan, StreamPlan>;

std::optional<FewTokensPlan> few_tokens_plan(const DeviceContext& ctx, const MatmulShape& shape,
                                             MatmulPath path) {
  if (const auto plan = plan_matvec(shape, {}, path, ctx.info())) return *plan;
  if (const auto plan = plan_stream(shape, path, ctx.info())) return *plan;
  return {};
}

std::optional<FewTokensPlan> stream_plan(const DeviceContext& ctx, const MatmulArgs& args) {
  return few_tokens_plan(ctx, shape_of(args), path_of(args));
}

std::string describe(const FewTokensPlan& plan) {
  return std::visit([](const auto& own) { return concat(own); }, plan);
}

std::optional<AdaptedStreamPlan> adapted_plan(const DeviceContext& ctx, const MatmulArgs& args) {
  if (args.lora == nullptr) return {};
  return plan_adapted_stream(shape_of(args), *args.lora, args.path, ctx.info());
}

/// A product whose last weights are a few rows of floats, such as a delta rule's gates after its
/// quantized projections. Tiles of floats are large and would leave a streaming block few ring
/// slots, so those weights go to the dot-product kernel.
struct SplitPlan {
  size_t streamed;  ///< The number of weights before the float ones.
  FewTokensPlan stream;
  DotsPlan dots;
};

std::optional<SplitPlan> split_plan(const DeviceContext& ctx, const MatmulArgs& args) {
  const auto floats = std::ranges::find_if(args.weights, is_dense, &Weight::format);
  if (floats == args.weights.begin() || floats == args.weights.end()) return {};
  MatmulShape first = shape_of(args), rest = first;
  first.weights = {args.weights.begin(), floats};
  rest.weights = {floats, args.weights.end()};
  const auto dots = plan_dots(rest, path_of(args), ctx.info());
  const auto stream = dots ? few_tokens_plan(ctx, first, path_of(args)) : std::nullopt;
  if (!stream) return {};
  return SplitPlan{first.weights.size(), *stream, *dots};
}

Prefetch prefetch_of(const Weight* weight) {
  if (weight == nullptr) return {};
  const WeightList list({weight, 1}, tiled::kSlabRows);
  const int bytes = prefetched_slab_bytes(*weight);
  return {list.parts[0].slabs, list.parts[0].slab_bytes, bytes > 0 ? list.groups : 0, bytes};
}

StreamProduct stream_product(const MatmulArgs& args, const StreamPlan& plan) {
  return {Input(args), WeightList(args.weights, tiled::kSlabRows), Output(args), plan,
          prefetch_of(args.prefetch)};
}

void launch_few_tokens(const DeviceContext& ctx, const MatmulArgs& args,
                       const FewTokensPlan& plan) {
  if (const auto* matvec = std::get_if<MatvecPlan>(&plan)) {
    launch_matvec(ctx, {Input(args), WeightList(args.weights, tiled::kSlabRows), Output(args),
                        *matvec, NextWeight(args.prefetch)});
  } else {
    launch_stream_matmul(ctx, stream_product(args, std::get<StreamPlan>(plan)));
  }
}

void split_matmul(const DeviceContext& ctx, const MatmulArgs& args, const SplitPlan& plan) {
  MatmulArgs first = args;
  first.weights = args.weights.first(plan.streamed);
  const auto first_row = static_cast<int>(shape_of(first).row_groups(1));
  launch_dots(ctx, {Input(args), WeightList(args.weights.subspan(plan.streamed), 2, first_row),
                    Output(args), plan.dots});
  launch_few_tokens(ctx, first, plan.stream);
}

void adapted_matmul(const DeviceContext& ctx, const MatmulArgs& args, const AdaptedStreamPlan& plan,
                    Workspace workspace) {
  const auto& [a, b] = *args.lora;
  const StreamProduct reduction =
      stream_product({.x = args.x,
                      .weights = {&a, 1},
                      .y = TensorView::contiguous(workspace.data, DType::kF32, a.device,
                                                  {args.x.shape[0], a.rows}),
                      .norm_weight = args.norm_weight,
                      .norm_eps = args.norm_eps,
                      .prefetch = args.prefetch},
                     plan.reduction);
  StreamProduct product = stream_product(args, plan.product);
  product.adapter = {.reduced = static_cast<const float*>(workspace.data),
                     .rank = static_cast<int>(a.rows),
                     .slabs = static_cast<const std::byte*>(b.data),
                     .slab_bytes = tiled::shape_of(b.format).slab_bytes(b.cols),
                     .counter = ctx.counters(),
                     .ticket_counter = ctx.ticket_counter(),
                     .producers = plan.reduction.grid};
  launch_stream_matmul(ctx, product, &reduction);
}

/// The weights that a tiled kernel reads, and the layout of its workspace. The workspace's size
/// also suffices for fewer tokens.
struct TiledOperands : Scratch {
  TiledOperands(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace = {})
      : Scratch(workspace),
        type(choose_operands(shape_of(args), args.precision, path_of(args), ctx.info())),
        given_(args.weights) {
    const bool wgmma = TiledProduct::takes_wgmma(path_of(args), ctx.info());
    const int blocks =
        ctx.info().multiprocessors * (wgmma ? 1 : Int8Plan::kMaxBlocksPerMultiprocessor);
    block_sums = int64_t{TilePlan::kPanelRows} *
                 (wgmma ? widest_wgmma_tile(args.x.shape[0]) : Int8Plan::kTileTokens);
    // The partial sums come first, so that they do not overlap the prepared activations of the next
    // product in a chain.
    partial_sums = take<float>(blocks * block_sums);
    prepared = take_rows(is_quantized(args) ? 0 : args.x.shape[0], args.weights[0].cols);
    for (size_t i = 0; requantizes() && i < given_.size(); ++i) {
      Weight& weight = requantized_[i];
      weight = {Format::kI8, given_[i].rows, round_up(given_[i].cols, kWgmma8StepCols),
                given_[i].device};
      weight.data =
          take<std::byte>(tiled::shape_of(weight.format).weight_bytes(weight.rows, weight.cols));
    }
  }

  bool requantizes() const { return type == OperandType::kRequantized; }
  std::span<const Weight> weights() const {
    return requantizes() ? std::span(requantized_).first(given_.size()) : given_;
  }

  /// The operand type that all of the weights can use. If it is 16-bit, a single weight may still
  /// use an 8-bit type.
  OperandType type;
  Rows prepared{};
  int64_t block_sums;
  float* partial_sums;

 private:
  std::span<const Weight> given_;
  std::array<Weight, MatmulArgs::kMaxWeights> requantized_{};
};

/// A tiled kernel unpacks one format, so each run of consecutive weights of one format gets its own
/// launch. Launches of the wgmma kernel run side by side on separate multiprocessors, if they read
/// the same prepared activations.
struct Launch {
  TiledProduct product;
  std::span<const Weight> weights;
  int first_row;
  int first_block;
};

template <class Visitor>
void for_each_launch(const DeviceContext& ctx, const MatmulArgs& args,
                     const TiledOperands& operands, Visitor visit) {
  const std::span weights = operands.weights();
  const auto type_of = [&](const Weight& weight) {
    if (operands.requantizes()) return operands.type;
    return choose_operands({args.x.shape[0], weight.cols, {&weight, 1}},
                           std::min(args.precision, Precision::kNative), path_of(args), ctx.info());
  };
  const bool side_by_side =
      TiledProduct::takes_wgmma(path_of(args), ctx.info()) &&
      std::ranges::adjacent_find(weights, std::not_equal_to{}, type_of) == weights.end();
  int first_row = 0;
  int first_block = 0;
  for (MatmulShape rest{args.x.shape[0], weights[0].cols, weights}; !rest.weights.empty();) {
    size_t count = 1;
    while (count < rest.weights.size() && rest.weights[count].format == rest.weights[0].format)
      ++count;
    const MatmulShape run{rest.tokens, rest.cols, rest.weights.first(count)};
    rest.weights = rest.weights.subspan(count);
    DeviceInfo share = ctx.info();
    share.multiprocessors -= first_block;
    if (side_by_side && !rest.weights.empty())
      share.multiprocessors = first_launch_share(run, rest, share);
    const Launch launch{
        {run, path_of(args), type_of(run.weights[0]), share}, run.weights, first_row, first_block};
    visit(launch);
    first_row += static_cast<int>(run.row_groups(1));
    if (side_by_side) first_block += launch.product.plan().blocks();
  }
}

/// Returns x itself if the tensor cores can read it without conversion.
std::optional<Rows> given_rows(const DeviceContext& ctx, const MatmulArgs& args, const Input& in) {
  const auto as = [&](Rows::Form form) {
    const auto stride = static_cast<int64_t>(in.stride * size_of(in.dtype));
    return Rows{static_cast<std::byte*>(args.x.data), stride, in.tokens, nullptr, form};
  };
  if (is_quantized(args)) return as(Rows::Form::kInt8);
  if (!in.aligned || in.stride < in.cols || in.norm_weight != nullptr) return {};
  if (in.dtype == DType::kF16) return as(Rows::Form::kFp16);
  if (in.dtype == DType::kBF16 && TiledProduct::takes_wgmma(args.path, ctx.info()) &&
      std::ranges::all_of(args.weights,
                          [](const Weight& w) { return w.format == Format::kBF16; })) {
    return as(Rows::Form::kBf16);
  }
  return {};
}

bool is_tiled(const DeviceContext& ctx, const MatmulArgs& args) {
  return !dots_plan(ctx, args) && !split_plan(ctx, args) && !stream_plan(ctx, args);
}

/// Whether the kernel that prepares the activations of `next` can also add up the split-K partial
/// results of `args`. That saves passing them between blocks, which takes some 3 us.
bool can_leave_sums(const DeviceContext& ctx, const MatmulArgs& args, const MatmulArgs& next) {
  const TensorView &y = args.y, &x = next.x;
  if (x.data != y.data || x.dtype != y.dtype || x.shape != y.shape || x.strides != y.strides ||
      args.bias.present() || args.gate != Activation::kNone || !Output(args).paired ||
      !can_reduce(ctx, Input(next))) {
    return false;
  }
  const auto is_16_bit = [&](const Weight& weight) {
    return choose_operands({x.shape[0], weight.cols, {&weight, 1}}, next.precision, next.path,
                           ctx.info()) == OperandType::k16Bit;
  };
  return takes_wgmma(ctx, args) && takes_wgmma(ctx, next) &&
         std::ranges::all_of(next.weights, is_16_bit);
}

/// Makes a launch store each block's own results, as f32 planes of the shape of y.
Planes leave_sums(const MatmulArgs& args, int count, TileParams& params) {
  const TensorView plane = TensorView::contiguous(params.partial_sums, DType::kF32, args.y.device,
                                                  {args.y.shape[0], args.y.shape[1]});
  params.out = Output(MatmulArgs{.weights = args.weights, .y = plane});
  params.plane_bytes = plane.elements() * int64_t{sizeof(float)};
  params.ticket_counter = nullptr;
  return {params.partial_sums, count, args.accumulate};
}

/// `pending` holds the partial results that the previous product left to be added to x. Returns
/// those that this product leaves to be added to y.
Planes tiled_matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace,
                    const Planes& pending, const MatmulArgs* next) {
  const TiledOperands operands(ctx, args, workspace);
  if (operands.requantizes()) {
    launch_requantize(ctx, {WeightList(args.weights, tiled::kSlabRows),
                            WeightList(operands.weights(), tiled::kSlabRows)});
  }
  const Input in(args);
  std::optional<Rows> rows = given_rows(ctx, args, in);
  Planes left;
  for_each_launch(ctx, args, operands, [&](const Launch& launch) {
    if (!rows || !launch.product.reads(rows->form)) {
      rows = launch.product.in_own_form(operands.prepared);
      if (rows->form == Rows::Form::kFp16 && can_reduce(ctx, in)) {
        launch_reduce(ctx, in, pending, *rows);
      } else {
        launch_prepare_activations(ctx, {in, *rows});
      }
    }
    const TileSchedule& schedule = launch.product.plan().schedule;
    TileParams params{
        .token_scales = rows->scales,
        .tokens = static_cast<int>(in.tokens),
        .weights = WeightList(launch.weights, TilePlan::kPanelRows, launch.first_row),
        .out = Output(args),
        .partial_sums = operands.partial_sums + launch.first_block * operands.block_sums,
        .flags = ctx.counters() + int64_t{launch.first_block} * TilePlan::kPanelSlabs,
        .ticket_counter = schedule.split_tiles() > 0 ? ctx.ticket_counter() : nullptr};
    if (next != nullptr && launch.weights.size() == args.weights.size() &&
        launch.product.plan().tile_tokens <= TileParams::kMostPlaneTokens &&
        schedule.even_split() > 1 && can_leave_sums(ctx, args, *next)) {
      left = leave_sums(args, schedule.even_split(), params);
    }
    launch.product.launch(ctx, *rows, params, launch.first_block > 0);
  });
  return left;
}

}  // namespace

bool takes_adapter(const DeviceContext& ctx, const MatmulArgs& args) {
  return adapted_plan(ctx, args).has_value();
}

bool takes_wgmma(const DeviceContext& ctx, const MatmulArgs& args) {
  return TiledProduct::takes_wgmma(path_of(args), ctx.info()) && is_tiled(ctx, args);
}

bool prefers_wgmma_beside_it(const DeviceContext& ctx, const MatmulArgs& args) {
  const int64_t tokens = args.x.shape[0];
  return path_of(args) == MatmulPath::kAuto && tokens > StreamPlan::kMmaTokens &&
         tokens <= WgmmaPlan::kMaxNarrowTokens && !dots_plan(ctx, args) && !split_plan(ctx, args);
}

size_t matmul_workspace_bytes(const DeviceContext& ctx, const MatmulArgs& args) {
  if (always_streams(shape_of(args), path_of(args), ctx.info())) return 0;
  return TiledOperands(ctx, args).bytes();
}

std::string describe_matmul(const DeviceContext& ctx, const MatmulArgs& args) {
  if (const auto plan = adapted_plan(ctx, args))
    return concat(plan->product, ", and ", plan->reduction.grid, " for the adapter");
  if (const auto plan = dots_plan(ctx, args)) return concat(*plan);
  if (const auto plan = split_plan(ctx, args))
    return concat(plan->dots, "; then ", describe(plan->stream));
  if (const auto plan = stream_plan(ctx, args)) return describe(*plan);
  std::string text;
  for_each_launch(ctx, args, TiledOperands(ctx, args), [&](const Launch& launch) {
    if (!text.empty()) text += launch.first_block > 0 ? "; beside " : "; then ";
    text += concat(launch.product);
  });
  return text;
}

Planes matmul(const DeviceContext& ctx, const MatmulArgs& args, Workspace workspace,
              const Planes& pending, const MatmulArgs* next) {
  if (const auto adapted = adapted_plan(ctx, args)) {
    adapted_matmul(ctx, args, *adapted, workspace);
  } else if (const auto dots = dots_plan(ctx, args)) {
    launch_dots(ctx, {Input(args), WeightList(args.weights, 2), Output(args), *dots});
  } else if (const auto split = split_plan(ctx, args)) {
    split_matmul(ctx, args, *split);
  } else if (const auto plan = stream_plan(ctx, args)) {
    launch_few_tokens(ctx, args, *plan);
  } else {
    return tiled_matmul(ctx, args, workspace, pending, next);
  }
  return {};
}

void quantize_activations(const DeviceContext& ctx, const QuantizeActivationsArgs& args) {
  const Input in(
      MatmulArgs{.x = args.x, .norm_weight = args.norm_weight, .norm_eps = args.norm_eps});
  launch_prepare_activations(ctx, {in,
                                   {static_cast<std::byte*>(args.out.data), args.out.strides[0],
                                    in.tokens, nullptr, Rows::Form::kInt8}});
}

}  // namespace qmill::cuda
