#include "support/attention_case.h"

#include <ostream>

namespace qmill::test {
namespace {

AttentionSpec completed(AttentionSpec spec) {
  if (spec.value_dim == 0) spec.value_dim = spec.head_dim;
  if (!spec.out_type) spec.out_type = spec.type;
  return spec;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const AttentionSpec& spec) {
  out << spec.heads << "/" << spec.kv_heads << " heads of " << spec.head_dim << "/"
      << spec.value_dim << ", " << spec.type << (spec.causal ? ", causal" : "") << spec.rules
      << ", bounds " << static_cast<int>(spec.query_bounds) << "/"
      << static_cast<int>(spec.key_bounds) << ", queries/keys:";
  for (const auto [queries, keys] : spec.sequences) out << " " << queries << "/" << keys;
  return out;
}

AttentionCase::Side::Side(Context& ctx, const AttentionSpec& spec, Bounds bounds_kind,
                          int Lengths::*member, int spare)
    : kind(bounds_kind),
      padded(std::ranges::max(spec.sequences, {}, member).*member + spare),
      starts{0},
      tensor(ctx, DType::kI32, {std::ssize(spec.sequences) + (kind == Bounds::kStarts ? 1 : 0)}) {
  for (const Lengths& sequence : spec.sequences) {
    lengths.push_back(kind == Bounds::kNone ? padded : sequence.*member);
    starts.push_back(starts.back() + (kind == Bounds::kStarts ? lengths.back() : padded));
  }
  tensor.upload(kind == Bounds::kStarts ? starts
                                        : std::vector<double>(lengths.begin(), lengths.end()));
}

std::vector<int64_t> AttentionCase::Side::shape(std::initializer_list<int64_t> inner) const {
  std::vector<int64_t> extents = {std::ssize(lengths), padded};
  if (kind == Bounds::kStarts) extents = {static_cast<int64_t>(starts.back())};
  extents.insert(extents.end(), inner);
  return extents;
}

SequenceBounds AttentionCase::Side::bounds() const {
  if (kind == Bounds::kNone) return {};
  return kind == Bounds::kLengths ? SequenceBounds{.lengths = tensor.view()}
                                  : SequenceBounds{.starts = tensor.view()};
}

AttentionCase::AttentionCase(Context& ctx, AttentionSpec spec, uint64_t seed)
    : ctx_(ctx),
      spec_(completed(std::move(spec))),
      random_(seed),
      queries_(ctx, spec_, spec_.query_bounds, &Lengths::queries),
      keys_(ctx, spec_, spec_.key_bounds, &Lengths::keys, spec_.spare_keys),
      host_q_(random_heads(queries_, int64_t{spec_.heads} * spec_.head_dim)),
      host_k_(random_heads(keys_, int64_t{spec_.kv_heads} * spec_.head_dim)),
      host_v_(random_heads(keys_, int64_t{spec_.kv_heads} * spec_.value_dim)),
      q_(DeviceTensor::of(ctx, spec_.type, queries_.shape({spec_.heads, spec_.head_dim}), host_q_,
                          spec_.placement)),
      k_(DeviceTensor::of(ctx, spec_.type, keys_.shape({spec_.kv_heads, spec_.head_dim}), host_k_,
                          spec_.placement)),
      v_(DeviceTensor::of(ctx, spec_.type, keys_.shape({spec_.kv_heads, spec_.value_dim}), host_v_,
                          spec_.placement)),
      out_(ctx, spec_.out_type.value_or(spec_.type), queries_.shape({spec_.heads, spec_.value_dim}),
           spec_.placement),
      log_sum_exp_(ctx, DType::kF32, queries_.shape({spec_.heads}), spec_.placement),
      rules_(ctx, spec_.rules, spec_.causal,
             {static_cast<int>(spec_.sequences.size()), spec_.heads, queries_.padded, keys_.padded},
             random_) {
  args = {.q = q_.view(),
          .k = k_.view(),
          .v = v_.view(),
          .out = out_.view(),
          .log_sum_exp = log_sum_exp_.view(),
          .causal = spec_.causal,
          .mask = rules_.mask,
          .scores = rules_.scores,
          .queries = queries_.bounds(),
          .keys = keys_.bounds(),
          .path = spec_.path};
}

std::vector<double> AttentionCase::random_heads(const Side& side, int64_t width) {
  std::vector<double> values(static_cast<int64_t>(side.starts.back()) * width, NAN);
  for (size_t s = 0; s < side.lengths.size(); ++s) {
    std::ranges::copy(rounded(spec_.type, random_.normals(side.lengths[s] * width)),
                      values.begin() + static_cast<int64_t>(side.starts[s]) * width);
  }
  return values;
}

void AttentionCase::run() {
  if (!workspace_) workspace_.emplace(ctx_, attention_workspace_bytes(ctx_, args));
  attention(ctx_, args, workspace_->workspace());
}

testing::AssertionResult AttentionCase::query_matches(const TestQuery& query, const double* out,
                                                      double log_sum_exp) const {
  const auto row = static_cast<int64_t>(queries_.starts[query.sequence]) + query.token;
  const double* q = &host_q_[(row * spec_.heads + query.head) * spec_.head_dim];
  const auto kv_row = [&](int key) {
    return (static_cast<int64_t>(keys_.starts[query.sequence]) + key) * spec_.kv_heads +
           query.head / (spec_.heads / spec_.kv_heads);
  };
  const bool padding = query.token >= queries_.lengths[query.sequence];
  const AttentionResult expected = rules_.attend(
      query, Head(q, q + spec_.head_dim), padding ? 0 : keys_.lengths[query.sequence],
      spec_.value_dim, [&](int key) { return &host_k_[kv_row(key) * spec_.head_dim]; },
      [&](int key) { return &host_v_[kv_row(key) * spec_.value_dim]; });

  // Tensor cores take the weights in the inputs' type, and the GPU's tanh is as good as f16.
  const double unit = kFloatError + (ctx_.device().is_cuda() ? unit_roundoff(spec_.type) : 0);
  const double score_unit = spec_.rules.soft_cap > 0 ? unit : kFloatError;
  const double bound =
      score_unit * expected.worst_log_sum_exp + kFloatError * std::abs(expected.log_sum_exp);
  if (std::isinf(expected.log_sum_exp) ? log_sum_exp != expected.log_sum_exp
                                       : !(std::abs(log_sum_exp - expected.log_sum_exp) <= bound)) {
    return testing::AssertionFailure()
           << "the log-sum-exp is " << log_sum_exp << ", not " << expected.log_sum_exp;
  }
  return within(out, expected, unit, out_.view().dtype);
}

testing::AssertionResult AttentionCase::matches() const {
  const std::vector<double> out = output();
  const std::vector<double> log_sum_exp = log_sum_exp_.download();
  if (!std::ranges::all_of(out, [](double value) { return std::isfinite(value); })) {
    return testing::AssertionFailure() << "the output is not finite (" << spec_ << ")";
  }
  for (int s = 0; s < std::ssize(spec_.sequences); ++s) {
    const auto first = static_cast<int>(queries_.starts[s]);
    for (int token = 0; first + token < queries_.starts[s + 1]; token += spec_.check_every) {
      const int position = token + keys_.lengths[s] - queries_.lengths[s];
      for (int head = 0; head < spec_.heads; ++head) {
        const int64_t index = int64_t{first + token} * spec_.heads + head;
        auto result = query_matches({s, head, token, position}, &out[index * spec_.value_dim],
                                    log_sum_exp[index]);
        if (!result) {
          return result << ", in sequence " << s << ", query " << token << ", head " << head << " ("
                        << spec_ << ")";
        }
      }
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace qmill::test
