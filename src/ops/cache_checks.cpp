#include "ops/cache_checks.h"

#include <cmath>

#include "base/require.h"
#include "plan/attention/rules.h"

namespace qmill {
namespace {

constexpr int64_t kAny = Checks::kAny;

void check_contiguous(std::string_view op, std::string_view name, const TensorView& view) {
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= view.shape[axis--]) {
    require(view.shape[axis] == 1 || view.strides[axis] == stride, op, ": ", name,
            " must be contiguous, and axis ", axis, " of ", view, " has stride ",
            view.strides[axis]);
  }
}

void check_pages(std::string_view op, const char* name, const KvPages& pages, int64_t count,
                 int64_t kv_heads, int head_dim, const Checks& checks) {
  checks.tensor(name, pages.data, {cache_dtype(pages.type)},
                {count, kv_heads, kPageTokens, cache_row_width(pages.type, head_dim)});
  require(pages.data.elements() > 0, op, ": ", name, " is ", pages.data, ", and must not be empty");
  check_contiguous(op, name, pages.data);
  require(!checks.has_pointers() || reinterpret_cast<uintptr_t>(pages.data.data) % 16 == 0, op,
          ": ", name, " is at ", pages.data.data, ", and must be aligned to 16 bytes");
  require(pages.fixed_scale == 0 || (is_quantized(pages.type) && std::isnormal(pages.fixed_scale) &&
                                     pages.fixed_scale > 0),
          op, ": ", name, " has the fixed scale ", pages.fixed_scale,
          ", which must be positive and needs a quantized type");
}

}  // namespace

void check_count(std::string_view op, const char* what, int64_t count) {
  require(count <= attn::kMaxCount, op, ": there are ", count, " ", what, ", and at most ",
          attn::kMaxCount, " are possible");
}

void check_head_dim(std::string_view op, int64_t head_dim) {
  require(head_dim > 0 && head_dim <= kMaxHeadDim, op, ": head_dim is ", head_dim,
          ", and must be between 1 and ", kMaxHeadDim);
}

void check_cache(std::string_view op, const Checks& checks, const KvCache& cache) {
  const auto& [keys, values, head_dim] = cache;
  check_head_dim(op, head_dim);
  check_pages(op, "cache.keys", keys, kAny, kAny, head_dim, checks);
  check_pages(op, "cache.values", values, keys.data.shape[0], keys.data.shape[1], head_dim, checks);
  require(keys.type == values.type || (is_quantized(keys.type) && is_quantized(values.type)), op,
          ": the keys and the values may differ in type only if both are quantized");
  check_count(op, "pages", keys.data.shape[0]);
  check_count(op, "KV heads", keys.data.shape[1]);
  require(!checks.has_pointers() || keys.data.data != values.data.data, op,
          ": the keys and the values share their pages");
}

void check_page_table(std::string_view op, const Checks& checks, const TensorView& table,
                      int64_t sequences) {
  checks.tensor("page_table", table, {DType::kI32}, {sequences, kAny});
  require(table.shape[1] > 0, op, ": page_table has no columns");
  check_count(op, "columns in the page table", table.shape[1]);
  check_count(op, "positions in a row of the page table", table.shape[1] * kPageTokens);
}

void check_batch(std::string_view op, const Checks& checks, const SequenceBatch& batch,
                 int64_t tokens) {
  const bool ragged = batch.row_starts.present();
  checks.tensor("batch.lengths", batch.lengths, {DType::kI32}, {ragged ? kAny : tokens});
  const int64_t sequences = batch.lengths.shape[0];
  require(sequences > 0 || tokens == 0, op, ": there are ", tokens, " tokens and no sequence");
  if (ragged) checks.tensor("batch.row_starts", batch.row_starts, {DType::kI32}, {sequences + 1});
  check_count(op, "tokens", tokens);
  check_count(op, "sequences", sequences);
  require(batch.max_new_tokens >= 0, op, ": batch.max_new_tokens is ", batch.max_new_tokens,
          ", and must not be negative");
}

void check_head_norm(std::string_view op, const Checks& checks, const HeadNorm& norm,
                     int64_t head_dim) {
  const auto check = [&](const char* name, const TensorView& weight) {
    if (!weight.present()) return;
    checks.tensor(name, weight, {DType::kF32}, {head_dim});
    // With 0, a head of zeros would put NaN into the cache.
    require(std::isnormal(norm.eps) && norm.eps > 0, op, ": norm.eps is ", norm.eps,
            ", and must be positive");
  };
  check("norm.query_weight", norm.query_weight);
  check("norm.key_weight", norm.key_weight);
  check("norm.value_weight", norm.value_weight);
}

void check_rope(std::string_view op, const Checks& checks, const Rope& rope, int64_t head_dim,
                const TensorView& positions, int64_t tokens) {
  if (const TensorView& frequencies = rope.frequencies; frequencies.present()) {
    checks.tensor("rope.frequencies", frequencies, {DType::kI32}, {kAny, 2});
    check_contiguous(op, "rope.frequencies", frequencies);
    require(frequencies.shape[0] <= head_dim / 2, op, ": RoPE has ", frequencies.shape[0],
            " pairs, and a head has ", head_dim, " channels");
  }
  require(std::isfinite(rope.amplitude), op, ": rope.amplitude is ", rope.amplitude,
          ", and must be finite");
  const bool sectioned = positions.present() && positions.shape[1] == 3;
  if (positions.present()) {
    checks.tensor("positions", positions, {DType::kI32}, {tokens, sectioned ? 3 : 1});
    require(rope.pairs() > 0, op, ": positions needs RoPE");
  }
  const auto [first, second] = rope.sections;
  require(first >= 0 && second >= 0 && first <= rope.pairs() - second, op,
          ": RoPE's sections have ", first, " and ", second, " of its ", rope.pairs(), " pairs");
  require(!sectioned || first + second > 0, op, ": three positions a token need RoPE's sections");
  if (const TensorView& factors = rope.query_factors; factors.present()) {
    checks.tensor("rope.query_factors", factors, {DType::kF32}, {kAny});
    require(factors.shape[0] > 0, op, ": rope.query_factors is empty");
    check_count(op, "query factors", factors.shape[0]);
  }
}

}  // namespace qmill
