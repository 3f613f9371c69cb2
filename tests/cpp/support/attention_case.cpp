#include "support/attention_case.h"

#include <cmath>
#include <numeric>
#include <ostream>

namespace qmill::test {
namespace {

constexpr double kRopeBase = 10000;
constexpr float kNormEps = 0.01F;  // Large enough to show.
/// Bounds what fp32 arithmetic, sines and exponentials add to a relative error.
constexpr double kFloatError = 2e-6;

AttentionSpec completed(AttentionSpec spec) {
  if (spec.rope_width < 0) spec.rope_width = spec.head_dim / 2 * 2;
  return spec;
}

std::vector<double> starts_of(const AttentionSpec& spec) {
  std::vector<double> starts = {0};
  for (const TestSequence& sequence : spec.sequences)
    starts.push_back(starts.back() + sequence.tokens);
  return starts;
}

std::vector<double> lengths_of(const AttentionSpec& spec) {
  std::vector<double> lengths;
  for (const TestSequence& sequence : spec.sequences) lengths.push_back(sequence.length);
  return lengths;
}

int pages_of(const AttentionSpec& spec, const TestSequence& sequence) {
  return std::max(spec.min_pages, ceil_div(sequence.length, kPageTokens));
}

int table_columns(const AttentionSpec& spec) {
  int columns = 0;
  for (const TestSequence& sequence : spec.sequences)
    columns = std::max(columns, pages_of(spec, sequence));
  return columns + 1;
}

int total_pages(const AttentionSpec& spec) {
  int pages = 1;
  for (const TestSequence& sequence : spec.sequences) pages += pages_of(spec, sequence);
  return pages;
}

std::vector<double> shuffled_table(const AttentionSpec& spec, Random& random) {
  std::vector<int> pages(total_pages(spec));
  std::iota(pages.begin(), pages.end(), 0);
  for (int i = 1; i < std::ssize(pages); ++i) std::swap(pages[i], pages[random.integer(0, i)]);
  std::vector<double> table;
  auto next = pages.begin();
  for (const TestSequence& sequence : spec.sequences) {
    for (int column = 0; column < table_columns(spec); ++column) {
      table.push_back(column < pages_of(spec, sequence) ? *next++ : random.pick({-1, 1 << 30}));
    }
  }
  return table;
}

std::vector<double> frequency_words(int width) {
  std::vector<double> words;
  for (const auto [low, high] : rope_frequencies({.width = width, .base = kRopeBase})) {
    words.push_back(static_cast<int32_t>(low));
    words.push_back(static_cast<int32_t>(high));
  }
  return words;
}

std::vector<double> norm_weight(bool present, int dim, Random& random) {
  return rounded(DType::kF32, random.normals(present ? dim : 0, 0.2, 1));
}

DeviceTensor vector_of(Context& ctx, DType type, const std::vector<double>& values) {
  return DeviceTensor::of(ctx, type, {std::ssize(values)}, values);
}

/// The error of rounding `value` to `type`, subnormal results included.
double rounding_error(DType type, double value) {
  return unit_roundoff(type) * std::max(std::abs(value), type == DType::kF16 ? 0x1p-14 : 0.0);
}

/// `unit` is the relative error of a query's channels and of the weights.
testing::AssertionResult within(const double* out, const AttentionResult& expected, double unit,
                                DType type) {
  double squares = 0;
  double rounding_squares = 0;
  for (size_t i = 0; i < expected.out.size(); ++i) {
    const double error = out[i] - expected.out[i];
    const double rounding = rounding_error(type, expected.out[i]);
    if (!(std::abs(error) <= unit * expected.worst_case[i] + rounding)) {
      return testing::AssertionFailure()
             << "channel " << i << " is " << out[i] << ", not " << expected.out[i];
    }
    squares += error * error;
    rounding_squares += rounding * rounding;
  }
  // A rounding error's deviation is at most 0.58 units, so this allows five deviations.
  const double bound = 3 * unit * expected.typical + std::sqrt(rounding_squares);
  if (std::sqrt(squares) <= bound) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "the error's norm is " << std::sqrt(squares) << ", above " << bound;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const AttentionSpec& spec) {
  out << spec.heads << "/" << spec.kv_heads << " heads of " << spec.head_dim << ", "
      << spec.row_type << " rows, " << spec.cache_type << " cache, RoPE width " << spec.rope_width
      << (spec.ragged ? ", ragged" : "") << ", new tokens/length:";
  for (const auto [length, tokens] : spec.sequences) out << " " << tokens << "/" << length;
  return out;
}

AttentionCase::AttentionCase(Context& ctx, AttentionSpec spec, uint64_t seed)
    : ctx_(ctx),
      spec_(completed(std::move(spec))),
      random_(seed),
      rows_(static_cast<int>(starts_of(spec_).back()) + spec_.spare_rows),
      columns_((spec_.heads + 2 * spec_.kv_heads) * spec_.head_dim),
      pages_(total_pages(spec_)),
      width_(static_cast<int>(cache_row_width(spec_.head_dim))),
      host_table_(shuffled_table(spec_, random_)),
      host_qkv_(int64_t{rows_} * columns_, NAN),
      host_keys_(random_past()),
      host_values_(random_past()),
      host_query_norm_(norm_weight(spec_.query_norm, spec_.head_dim, random_)),
      host_key_norm_(norm_weight(spec_.key_norm, spec_.head_dim, random_)),
      qkv_(ctx, spec_.row_type, {rows_, columns_}, spec_.placement),
      out_(ctx, spec_.row_type, {rows_, spec_.heads * spec_.head_dim}, spec_.placement),
      keys_(DeviceTensor::of(ctx, spec_.cache_type, {pages_, spec_.kv_heads, kPageTokens, width_},
                             host_keys_)),
      values_(DeviceTensor::of(ctx, spec_.cache_type, {pages_, spec_.kv_heads, kPageTokens, width_},
                               host_values_)),
      lengths_(vector_of(ctx, DType::kI32, lengths_of(spec_))),
      page_table_(DeviceTensor::of(ctx, DType::kI32,
                                   {std::ssize(spec_.sequences), table_columns(spec_)}, host_table_,
                                   spec_.placement)),
      row_starts_(vector_of(ctx, DType::kI32, starts_of(spec_))),
      frequencies_(DeviceTensor::of(ctx, DType::kI32, {spec_.rope_width / 2, 2},
                                    frequency_words(spec_.rope_width))),
      query_norm_(vector_of(ctx, DType::kF32, host_query_norm_)),
      key_norm_(vector_of(ctx, DType::kF32, host_key_norm_)),
      workspace_(ctx, self_attention_workspace_bytes(ctx, args = make_args())) {
  for (const Token& token : new_tokens()) {
    std::ranges::copy(rounded(spec_.row_type, random_.normals(columns_)),
                      host_qkv_.begin() + int64_t{token.row} * columns_);
  }
  qkv_.upload(host_qkv_);
}

SelfAttentionArgs AttentionCase::make_args() const {
  const auto optional = [](bool present, const DeviceTensor& tensor) {
    return present ? tensor.view() : TensorView{};
  };
  return {.qkv = qkv_.view(),
          .out = out_.view(),
          .heads = spec_.heads,
          .head_dim = spec_.head_dim,
          .cache = {keys_.view(), values_.view()},
          .batch = {lengths_.view(), page_table_.view(), optional(spec_.ragged, row_starts_)},
          .rope = {optional(spec_.rope_width > 0, frequencies_), spec_.pairing},
          .norm = {optional(spec_.query_norm, query_norm_), optional(spec_.key_norm, key_norm_),
                   kNormEps},
          .scale = spec_.scale,
          .path = spec_.path};
}

void AttentionCase::advance() {
  host_keys_ = keys_.download();
  host_values_ = values_.download();
  for (TestSequence& sequence : spec_.sequences) sequence.length += sequence.tokens;
  lengths_.upload(lengths_of(spec_));
}

int64_t AttentionCase::slot(int sequence, int kv_head, int position) const {
  const size_t columns = host_table_.size() / spec_.sequences.size();
  const auto page = static_cast<int64_t>(host_table_[sequence * columns + position / kPageTokens]);
  return ((page * spec_.kv_heads + kv_head) * kPageTokens + position % kPageTokens) * width_;
}

std::vector<double> AttentionCase::random_past() {
  std::vector<double> cache(int64_t{pages_} * spec_.kv_heads * kPageTokens * width_, NAN);
  for (int s = 0; s < std::ssize(spec_.sequences); ++s) {
    const auto [length, tokens] = spec_.sequences[s];
    for (int position = 0; position < length - tokens; ++position) {
      for (int h = 0; h < spec_.kv_heads; ++h) {
        double* row = &cache[slot(s, h, position)];
        for (int i = 0; i < width_; ++i) {
          row[i] = i < spec_.head_dim ? rounded(spec_.cache_type, random_.normal()) : 0;
        }
      }
    }
  }
  return cache;
}

std::vector<AttentionCase::Token> AttentionCase::new_tokens() const {
  std::vector<Token> found;
  int row = 0;
  for (int s = 0; s < std::ssize(spec_.sequences); ++s) {
    const auto [length, tokens] = spec_.sequences[s];
    for (int i = 0; i < tokens; ++i, ++row) {
      if (length > 0) found.push_back({row, s, length - tokens + i});
    }
  }
  return found;
}

Head AttentionCase::head_of(const Token& token, int head) const {
  const double* first = &host_qkv_[int64_t{token.row} * columns_ + head * spec_.head_dim];
  return {first, first + spec_.head_dim};
}

Head AttentionCase::prepared(const Token& token, int head, const std::vector<double>& norm) const {
  return rotated(normed(head_of(token, head), norm, kNormEps), token.position, spec_.rope_width,
                 kRopeBase, spec_.pairing == RopePairing::kAdjacent);
}

testing::AssertionResult AttentionCase::cache_matches(const std::vector<double>& cache,
                                                      bool keys) const {
  std::vector<double> expected = keys ? host_keys_ : host_values_;
  std::vector<float> bounds(expected.size());
  for (const Token& token : new_tokens()) {
    for (int h = 0; h < spec_.kv_heads; ++h) {
      Head head = keys
                      ? prepared(token, spec_.heads + h, host_key_norm_)
                      : rounded(spec_.cache_type, head_of(token, spec_.heads + spec_.kv_heads + h));
      head.resize(width_);
      const auto [low, high] = std::ranges::minmax(head);
      const int64_t start = slot(token.sequence, h, token.position);
      std::ranges::copy(head, expected.begin() + start);
      for (int i = 0; keys && i < spec_.head_dim; ++i) {
        bounds[start + i] = static_cast<float>(rounding_error(spec_.cache_type, head[i]) +
                                               kFloatError * std::max(-low, high));
      }
    }
  }
  for (size_t i = 0; i < cache.size(); ++i) {
    if (std::isnan(expected[i]) ? std::isnan(cache[i])
                                : std::abs(cache[i] - expected[i]) <= bounds[i])
      continue;
    return testing::AssertionFailure()
           << (keys ? "keys" : "values") << " have " << cache[i] << ", not " << expected[i]
           << ", in row " << i / width_ << ", channel " << i % width_ << " (" << spec_ << ")";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult AttentionCase::matches() const {
  const std::vector<double> keys = keys_.download();
  const std::vector<double> values = values_.download();
  if (auto result = cache_matches(keys, true); !result) return result;
  if (auto result = cache_matches(values, false); !result) return result;

  // Tensor cores take the queries and the weights in the cache's type.
  const double unit = kFloatError + (ctx_.device().is_cuda() ? unit_roundoff(spec_.cache_type) : 0);
  const double scale = spec_.scale.value_or(1 / std::sqrt(spec_.head_dim));
  std::vector<double> out = output();
  for (const Token& token : new_tokens()) {
    for (int h = 0; h < spec_.heads; ++h) {
      const std::span head(&out[(int64_t{token.row} * spec_.heads + h) * spec_.head_dim],
                           spec_.head_dim);
      const int kv_head = h / (spec_.heads / spec_.kv_heads);
      if (token.row % spec_.check_every == 0) {
        const AttentionResult expected = attend(
            prepared(token, h, host_query_norm_), token.position + 1, scale,
            [&](int j) { return &keys[slot(token.sequence, kv_head, j)]; },
            [&](int j) { return &values[slot(token.sequence, kv_head, j)]; });
        if (auto result = within(head.data(), expected, unit, spec_.row_type); !result) {
          return result << ", in row " << token.row << ", head " << h << " (" << spec_ << ")";
        }
      }
      for (double& value : head) value *= 0;  // Only padding, NaN and infinity are left.
    }
  }
  const auto wrong = std::ranges::find_if(out, [](double value) { return value != 0; });
  if (wrong == out.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "row " << (wrong - out.begin()) / (spec_.heads * spec_.head_dim) << " holds " << *wrong
         << " (" << spec_ << ")";
}

}  // namespace qmill::test
