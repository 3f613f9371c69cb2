#include "cpu/attention/prepare.h"

#include <array>
#include <cmath>
#include <cstring>

#include "cpu/attention/elements.h"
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

class RowTask {
 public:
  RowTask(const attn::RowPass& pass, const attn::TokenPlace& place, int row)
      : p_(pass), place_(place), row_(row), rotation_(pass, place, row) {}

  void prepare(int kv_head, int member) const {
    const attn::Preparation& steps = p_.preparation;
    const int source = qkv_head(p_, kv_head, member);
    const bool key = member == attn::kKeyMember;
    const bool query = member >= attn::kFirstQueryMember;
    std::array<float, kMaxHeadDim> padded{};  // The zeros after a head fill the cache's rows.
    const std::span head = std::span(padded).first(p_.queries.dim);
    load_head(p_.queries, row_, 0, source, head);
    for (size_t i = 0; p_.bias != nullptr && i < head.size(); ++i)
      head[i] += (p_.bias + source * p_.bias_stride)[i];
    normalize(head, steps.norm_weights(member), steps.norm_eps);
    if (!query && p_.caches_unrotated) append(padded, kv_head, member);
    if (key || query) rotation_.apply(head);
    if (!query && !p_.caches_unrotated) append(padded, kv_head, member);
    if (source < p_.prepared.heads)
      give(head, source, query ? steps.query_factor(place_.position) : 1);
  }

 private:
  void append(std::span<const float> head, int kv_head, int member) const {
    const attn::HeadRows& cache = member == attn::kKeyMember ? p_.keys : p_.values;
    const int page = p_.batch.key_outer(place_.sequence, place_.position);
    if (!cache.has(page)) return;
    store_head(head, cache, page, p_.batch.key_token(place_.position), kv_head,
               p_.preparation.fixed_scales[member]);
  }

  void give(std::span<float> head, int index, float factor) const {
    if (p_.scale != nullptr) factor *= *p_.scale;
    for (float& value : head) value *= factor;
    if (p_.prepared.type != DType::kU8) return store_head(head, p_.prepared, row_, 0, index);
    for (int i = 0; i < p_.prepared.dim; ++i)
      store(p_.prepared.row(row_, 0, index), p_.prepared_type, i, head[i]);
  }

  const attn::RowPass& p_;
  const attn::TokenPlace& place_;
  int row_;
  Rotation rotation_;
};

void prepare_row(const attn::RowPass& pass, int row) {
  const attn::TokenPlace place = place_of_row(pass.batch, row);
  if (place.position < 0) {
    for (int head = 0; head < pass.out.heads; ++head)
      std::memset(pass.out.row(row, 0, head), 0, pass.out.dim * size_of(pass.out.type));
    return;
  }
  const RowTask task(pass, place, row);
  const int first_member = pass.appends ? attn::kKeyMember : attn::kFirstQueryMember;
  for (int kv_head = 0; kv_head < pass.keys.heads; ++kv_head) {
    for (int member = first_member; member < attn::kFirstQueryMember + pass.group; ++member)
      task.prepare(kv_head, member);
  }
}

}  // namespace

void prepare_rows(ThreadPool& pool, const attn::RowPass& pass) {
  pool.run(pass.queries.tokens,
           [&](int64_t row, int) { prepare_row(pass, static_cast<int>(row)); });
}

}  // namespace qmill::cpu
