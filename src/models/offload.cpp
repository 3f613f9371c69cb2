#include "models/offload.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "runtime/context_state.h"

namespace qmill::models {
namespace {

/// The multiplications that a thread does while a byte crosses the bus: about 50 billion a second,
/// against 25 GB/s for PCIe 4.
constexpr double kThreadProductsPerByte = 2;

using Stacks = std::span<const ExpertWeights>;

/// Describes `stack` as lying in `arena`.
void move_to(Arena& arena, ExpertWeights& stack) {
  stack.first.device = arena.device();
  stack.first.data = arena.take(packed_bytes(stack));
}

struct GatherArgs {
  Weight table;
  TensorView x, y;  ///< The ids, and the rows.
  bool accumulate = false;
};

// For each op: the tensors that it reads beside y, its weights, and a call with other weights.

auto inputs_of(MatmulArgs& args) { return std::array{&args.x, &args.norm_weight, &args.bias}; }

std::vector<ExpertWeights> stacks_of(const MatmulArgs& args) {
  std::vector<ExpertWeights> stacks;
  for (const Weight& weight : args.weights) stacks.push_back({weight, 1});
  if (args.lora != nullptr) stacks.insert(stacks.end(), {{args.lora->a, 1}, {args.lora->b, 1}});
  return stacks;
}

/// This reads nothing that `args` points to, which may be gone.
template <class Call>
void with_stacks(MatmulArgs args, Stacks stacks, const Call& call) {
  std::array<Weight, MatmulArgs::kMaxWeights + 2> weights{};
  std::ranges::transform(stacks, weights.begin(), &ExpertWeights::first);
  const size_t count = args.weights.size();
  const Lora lora{weights[count], weights[count + 1]};
  args.weights = std::span(weights).first(count);
  args.lora = stacks.size() > count ? &lora : nullptr;
  args.prefetch = nullptr;
  call(args);
}

auto inputs_of(ExpertFeedForwardArgs& args) {
  return std::array{&args.x,           &args.weights,      &args.ids,
                    &args.norm_weight, &args.gate_up_bias, &args.down_bias};
}

std::vector<ExpertWeights> stacks_of(const ExpertFeedForwardArgs& args) {
  return {args.gate_up, args.down};
}

template <class Call>
void with_stacks(ExpertFeedForwardArgs args, Stacks stacks, const Call& call) {
  args.gate_up = stacks[0];
  args.down = stacks[1];
  call(args);
}

auto inputs_of(GatherArgs& args) { return std::array{&args.x}; }

std::vector<ExpertWeights> stacks_of(const GatherArgs& args) { return {{args.table, 1}}; }

template <class Call>
void with_stacks(GatherArgs args, Stacks stacks, const Call& call) {
  args.table = stacks[0].first;
  call(args);
}

}  // namespace

Offload::Offload(Stages& stages, size_t stage, HostWeights& weights,
                 const std::optional<Sizes>& sizes)
    : stages_(stages),
      stage_(stage),
      ctx_(stages[stage]),
      weights_(weights),
      measuring_(!sizes),
      exchange_memory_(Buffer::pinned(ctx_.device(), sizes ? sizes->exchange_bytes : 0)),
      exchange_(exchange_memory_) {
  if (!sizes) return;
  stages.allow_host_calls();
  const Device device = ctx_.device();
  copy_stream_ = std::make_unique<Stream>(device);
  copier_ = std::make_unique<Context>(device, 1);
  copier_->set_stream(copy_stream_->handle());
  while (slots_.size() < kSlots)
    slots_.push_back({Buffer(device, sizes->slot_bytes), Event(device), Event(device)});
}

void Offload::matmul(const MatmulArgs& args, Arena& scratch) {
  const auto tokens = static_cast<double>(args.x.shape[0]);
  multiply<MatmulArgs>({qmill::matmul, matmul_workspace_bytes}, args, tokens, scratch);
}

void Offload::expert_feed_forward(const ExpertFeedForwardArgs& args, Arena& scratch) {
  const auto uses =
      static_cast<double>(args.ids.elements()) / static_cast<double>(args.gate_up.count);
  multiply<ExpertFeedForwardArgs>({qmill::expert_feed_forward, expert_feed_forward_workspace_bytes},
                                  args, uses, scratch);
}

void Offload::gather_rows(const Weight& table, const TensorView& ids, const TensorView& out) {
  const auto run = [](Context& ctx, const GatherArgs& args, Workspace /*workspace*/) {
    qmill::gather_rows(ctx, args.table, args.x, args.y);
  };
  const auto no_workspace = [](const Context& /*ctx*/, const GatherArgs& /*args*/) {
    return size_t{0};
  };
  compute<GatherArgs>({run, no_workspace}, {table, ids, out});
}

template <class Args>
void Offload::multiply(const Op<Args>& op, const Args& args, double uses, Arena& scratch) {
  // A graph cannot wait for the other stream's earlier work. Measuring covers both ways.
  const bool streams =
      weights_.placement().streams && streaming_pays(stacks_of(args), uses) && !is_recording(ctx_);
  if (streams) stream(op, args, scratch);
  if (!streams || measuring_) compute(op, args);
}

bool Offload::streaming_pays(const std::vector<ExpertWeights>& stacks, double uses) const {
  double values = 0, bytes = 0;
  for (const ExpertWeights& stack : stacks) {
    values += static_cast<double>(stack.count * stack.first.rows * stack.first.cols);
    bytes += static_cast<double>(packed_bytes(stack));
  }
  return uses * values > bytes * kThreadProductsPerByte * weights_.cpu().state().pool->size();
}

template <class Args>
void Offload::stream(const Op<Args>& op, const Args& args, Arena& scratch) {
  std::vector<ExpertWeights> stacks = stacks_of(args);
  const auto run = [&](const Args& staged) { op(ctx_, scratch, staged); };
  if (measuring_) {
    Arena arena(ctx_.device());
    for (ExpertWeights& stack : stacks) move_to(arena, stack);
    slot_bytes_ = std::max(slot_bytes_, arena.peak());
    return with_stacks(args, stacks, run);
  }
  Slot& slot = copy_to_slot(stacks);
  with_stacks(args, stacks, run);
  slot.used.record(ctx_);
}

Offload::Slot& Offload::copy_to_slot(std::vector<ExpertWeights>& stacks) {
  Slot& slot = slots_[next_slot_++ % kSlots];
  Arena arena(slot.memory);
  slot.used.hold_up(*copier_);
  for (ExpertWeights& stack : stacks) {
    const std::byte* const copy = weights_.copy_of(stack);
    move_to(arena, stack);
    copy_bytes(*copier_, stack.first.data, copy, packed_bytes(stack));
  }
  slot.filled.record(*copier_);
  slot.filled.hold_up(ctx_);
  return slot;
}

template <class Args>
void Offload::compute(const Op<Args>& op, Args args) {
  const Arena::Scope scope(exchange_);  // The stream keeps the next op from starting too soon.
  const TensorView y = args.y;
  const bool in_place = !measuring_ && y.data == args.x.data;
  for (TensorView* input : inputs_of(args)) {
    if (input->present()) *input = fetch(*input);
  }
  args.y = in_place ? args.x : args.accumulate ? fetch(y) : exchange_.like(y);

  Context& cpu = weights_.cpu();
  const std::vector<ExpertWeights> stacks = stacks_of(args);
  if (measuring_)
    return with_stacks(args, stacks, [&](const Args& own) { op(cpu, exchange_, own); });
  stages_.call_on_host(stage_, [op, args, stacks, &cpu, workspace = exchange_.rest()]() noexcept {
    try {
      with_stacks(args, stacks, [&](const Args& own) { op.run(cpu, own, workspace); });
    } catch (...) {  // Nobody could catch it. These bytes are NaNs, which fail the step's requests.
      std::memset(args.y.data, 0xFF, args.y.elements() * size_of(args.y.dtype));
    }
  });
  copy_rows(ctx_, y, args.y);
}

TensorView Offload::fetch(const TensorView& view) {
  if (const TensorView own = weights_.constant(view); own.present()) return own;
  const TensorView copy = exchange_.like(view);
  if (!measuring_) copy_rows(ctx_, copy, view);
  return copy;
}

}  // namespace qmill::models
