// The product sorts the slots (token, u) by expert, and multiplies them in batches. All the
// experts of a batch share two parallel steps, so a single token's experts keep every thread busy.
#include "cpu/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <span>
#include <utility>

#include "base/rows.h"
#include "cpu/activation.h"
#include "cpu/float_rows.h"
#include "cpu/matmul/matmul.h"

namespace qmill::cpu {
namespace {

void route_token(const RouteArgs& args, int64_t token) {
  std::array<float, kMaxExperts> storage;
  const auto row = std::span(storage).first(args.logits.shape[1]);
  load_floats(args.logits, token * args.logits.strides[0], row);
  for (int expert = 0; expert < std::ssize(row); ++expert) row[expert] += route_bias(args, expert);
  const int experts = routed_experts(args);
  const auto logits = row.first(experts);
  const std::span ids(row_of<int32_t>(args.ids, token), routed_choices(args));
  uint64_t taken = 0;  // The rank of the last choice.
  for (int32_t& id : ids) {
    uint64_t best = 0;
    for (int expert = 0; expert < experts; ++expert) {
      const uint64_t rank = route_rank(logits[expert], expert);
      if (taken == 0 || rank < taken) best = std::max(best, rank);
    }
    taken = best;
    id = ranked_expert(best);
  }

  // Scores are taken relative to the best one wherever a sum divides them, so none vanishes.
  const bool softmax = args.score == RouteScore::kSoftmax;
  const auto log_score = [&](double z) {
    return softmax ? z : std::min(z, 0.0) - std::log1p(std::exp(-std::abs(z)));
  };
  const double shift = softmax || args.renormalize ? log_score(logits[ids[0]]) : 0;
  const auto score = [&](float logit) { return std::exp(log_score(logit) - shift); };
  double total = 0;
  if (args.renormalize) {
    for (const int32_t id : ids) total += score(logits[id]);
  } else if (softmax) {
    for (const float logit : logits) total += score(logit);
  } else {
    total = 1;
  }
  float* weights = row_of<float>(args.weights, token);
  std::ranges::transform(ids, weights, [&](int32_t id) {
    return static_cast<float>(score(logits[id]) / total * route_scale(args, id));
  });
  if (args.shared) {
    weights[ids.size()] = sigmoid(row.back()) * route_scale(args, experts);
    row_of<int32_t>(args.ids, token)[ids.size()] = experts;
  }
}

/// The first expert's product, with a row for each slot. Those rows are only ever reached by
/// offsets.
MatmulArgs product_of(const ExpertMatmulArgs& args) {
  const auto rows = [&](const TensorView& view) {
    return TensorView::contiguous(view.data, view.dtype, view.device,
                                  {args.ids.elements(), view.shape[2]});
  };
  return {.x = rows(args.x),
          .weights = {&args.experts.first, 1},
          .y = rows(args.y),
          .norm_weight = args.norm_weight,
          .norm_eps = args.norm_eps,
          .gate = args.gate};
}

/// The workspace holds the product's own, and then the sorted slots.
size_t order_offset(const ExpertMatmulArgs& args) {
  return round_up(matmul_workspace_bytes(product_of(args)), 256);
}

}  // namespace

void route(ThreadPool& pool, const RouteArgs& args) {
  pool.run(args.logits.shape[0], [&](int64_t token, int) { route_token(args, token); });
}

size_t expert_matmul_workspace_bytes(const ExpertMatmulArgs& args) {
  return order_offset(args) + args.ids.elements() * sizeof(int32_t);
}

void expert_matmul(ThreadPool& pool, const ExpertMatmulArgs& args, Workspace workspace) {
  const int64_t used = args.ids.shape[1];
  const auto id_of = [&](int32_t slot) {
    return row_of<int32_t>(args.ids, slot / used)[slot % used];
  };
  const auto offset_in = [&](const TensorView& view, int32_t slot) {
    return slot / used * view.strides[0] + slot % used % view.shape[1] * view.strides[1];
  };

  const std::span slots(
      reinterpret_cast<int32_t*>(static_cast<std::byte*>(workspace.data) + order_offset(args)),
      args.ids.elements());
  std::iota(slots.begin(), slots.end(), 0);
  std::ranges::sort(slots, {}, id_of);  // A row's result does not depend on its neighbours.

  const MatmulArgs product = product_of(args);
  const size_t stride = expert_stride(args.experts);
  std::array<TokenPlace, kBatchTokens> batch;
  size_t count = 0;
  for (const int32_t slot : slots) {
    const int64_t y = offset_in(args.y, slot);
    if (const int32_t id = id_of(slot); id >= 0 && id < args.experts.count) {
      batch[count++] = {.x = offset_in(args.x, slot), .y = y, .weight_bytes = id * stride};
    } else {
      const size_t size = size_of(args.y.dtype);
      std::memset(static_cast<std::byte*>(args.y.data) + y * size, 0, args.y.shape[2] * size);
    }
    if (count == batch.size() || (count > 0 && slot == slots.back()))
      matmul_batch(pool, product, std::span(batch).first(std::exchange(count, 0)), workspace);
  }
}

void gate_experts(ThreadPool& pool, const ExpertGateArgs& args) {
  pool.run(args.slots(), [&](int64_t slot, int) {
    const int32_t id = args.id_of(slot);
    const float* products = args.products + slot * 2 * args.cols;
    for (int64_t col = 0; col < args.cols; ++col) {
      const auto [gate, up] = args.operands(id, col, products[2 * col], products[2 * col + 1]);
      args.out[slot * args.cols + col] = activate(args.activation, gate) * up;
    }
  });
}

void sum_experts(ThreadPool& pool, const ExpertSumArgs& args) {
  const int64_t used = args.weights.shape[1];
  const int64_t cols = args.y.shape[1];
  pool.run(args.y.shape[0], [&](int64_t token, int) {
    constexpr int64_t kPiece = 256;
    for (int64_t first = 0; first < cols; first += kPiece) {
      const int64_t count = std::min(kPiece, cols - first);
      const int64_t offset = token * args.y.strides[0] + first;
      std::array<float, kPiece> sums{};
      for (int64_t u = 0; u < used; ++u) {
        const float weight = args.weight(token, u);
        const float* output =
            static_cast<const float*>(args.outputs) + (token * used + u) * cols + first;
        const int32_t id = args.id_of(token, u);
        for (int64_t i = 0; i < count; ++i) {
          sums[i] += weight * (output[i] + expert_bias(args.bias, id, first + i));
        }
      }
      if (args.accumulate) {
        std::array<float, kPiece> old{};
        load_floats(args.y, offset, std::span(old).first(count));
        std::ranges::transform(sums, old, sums.begin(), std::plus<>());
      }
      store_floats(std::span(sums).first(count), args.y, offset);
    }
  });
}

}  // namespace qmill::cpu
