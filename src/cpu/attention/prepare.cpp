#include "cpu/attention/prepare.h"

#include <array>
#include <cmath>

#include "cpu/attention/heads.h"
#include "cpu/attention/rotation.h"

namespace qmill::cpu {
namespace {

void normalize(std::span<float> head, const float* weights, float eps) {
  if (weights == nullptr) return;
  double squares = 0;
  for (const double value : head) squares += value * value;
  const double factor = 1 / std::sqrt(squares / static_cast<double>(head.size()) + eps);
  for (size_t i = 0; i < head.size(); ++i)
    head[i] = static_cast<float>(head[i] * factor * weights[i]);
}

}  // namespace

void prepare_row(const attn::Problem& problem, const attn::Preparation& preparation,
                 const attn::HeadRows& prepared, int row) {
  const auto [sequence, position] = place_of_row(problem.batch, row);
  std::array<float, kMaxHeadDim> padded{};  // The zeros after a head fill the cache's rows.
  const std::span head = std::span(padded).first(problem.queries.dim);
  if (position < 0) {
    for (int h = 0; h < problem.out.heads; ++h) store_head(head, problem.out, row, 0, h);
    return;
  }

  const Rotation rotation(preparation, row, position);
  const float query_factor = preparation.query_factor(position);
  const int page = problem.batch.key_outer(sequence, position);
  const int slot = problem.batch.key_token(position);
  for (int kv_head = 0; kv_head < problem.keys.heads; ++kv_head) {
    for (int member = 0; member < attn::kFirstQueryMember + problem.group; ++member) {
      const int source = qkv_head(problem, kv_head, member);
      const bool key = member == attn::kKeyMember;
      load_head(problem.queries, row, 0, source, head);
      if (member != attn::kValueMember) {
        normalize(head, key ? preparation.key_norm : preparation.query_norm, preparation.norm_eps);
        rotation.apply(head);
      }
      if (member >= attn::kFirstQueryMember) {
        for (float& value : head) value *= query_factor;
        store_head(head, prepared, row, 0, source);
      } else {
        store_head(padded, key ? problem.keys : problem.values, page, slot, kv_head,
                   preparation.fixed_scales[member]);
      }
    }
  }
}

}  // namespace qmill::cpu
