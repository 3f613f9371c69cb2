#include "support/self_attention_case.h"

#include <cmath>
#include <numeric>
#include <ostream>

#include "base/integer.h"
#include "support/device_rope.h"

namespace qmill::test {
namespace {

constexpr float kNormEps = 0.01F;  // Large enough to show.

SelfAttentionSpec completed(SelfAttentionSpec spec) {
  if (spec.rope_width < 0) spec.rope_width = spec.head_dim / 2 * 2;
  return spec;
}

std::vector<double> starts_of(const SelfAttentionSpec& spec) {
  std::vector<double> starts = {0};
  for (const TestSequence& sequence : spec.sequences)
    starts.push_back(starts.back() + sequence.tokens);
  return starts;
}

std::vector<double> lengths_of(const SelfAttentionSpec& spec) {
  std::vector<double> lengths;
  for (const TestSequence& sequence : spec.sequences) lengths.push_back(sequence.length);
  return lengths;
}

int pages_of(const SelfAttentionSpec& spec, const TestSequence& sequence) {
  return std::max(spec.min_pages, ceil_div(sequence.length, kPageTokens));
}

int table_columns(const SelfAttentionSpec& spec) {
  int columns = 0;
  for (const TestSequence& sequence : spec.sequences)
    columns = std::max(columns, pages_of(spec, sequence));
  return columns + 1;
}

int total_pages(const SelfAttentionSpec& spec) {
  int pages = 1;
  for (const TestSequence& sequence : spec.sequences) pages += pages_of(spec, sequence);
  return pages;
}

std::vector<double> shuffled_table(const SelfAttentionSpec& spec, Random& random) {
  std::vector<int> pages(total_pages(spec));
  std::iota(pages.begin(), pages.end(), 0);
  for (int i = 1; i < std::ssize(pages); ++i) std::swap(pages[i], pages[random.integer(0, i)]);
  std::vector<double> table;
  auto next = pages.begin();
  for (const TestSequence& sequence : spec.sequences) {
    for (int column = 0; column < table_columns(spec); ++column) {
      table.push_back(column < pages_of(spec, sequence) ? *next++ : random.pick({-1, 1 << 30}));
    }
    std::copy_n(table.begin() + int64_t{sequence.like} * table_columns(spec), sequence.shared_pages,
                table.end() - table_columns(spec));
  }
  return table;
}

std::vector<double> norm_weight(bool present, int dim, Random& random) {
  return rounded(DType::kF32, random.normals(present ? dim : 0, 0.2, 1));
}

DeviceTensor vector_of(Context& ctx, DType type, const std::vector<double>& values) {
  return DeviceTensor::of(ctx, type, {std::ssize(values)}, values);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const SelfAttentionSpec& spec) {
  out << spec.heads << "/" << spec.kv_heads << " heads of " << spec.head_dim << ", "
      << spec.row_type << " rows, cache type " << static_cast<int>(spec.cache_type)
      << ", RoPE width " << spec.rope_width << (spec.hadamard ? " and Hadamard" : "") << spec.rules
      << (spec.ragged ? ", ragged" : "") << ", max_new_tokens " << spec.max_new_tokens << ", "
      << kv_members(spec.row_heads) << " of K and V in a row"
      << ", new tokens/length:";
  for (const auto [length, tokens, shared_pages, like] : spec.sequences) {
    out << " " << tokens << "/" << length;
    if (shared_pages > 0) out << " (" << shared_pages << " pages of " << like << ")";
  }
  return out;
}

SelfAttentionCase::SelfAttentionCase(Context& ctx, SelfAttentionSpec spec, uint64_t seed)
    : ctx_(ctx),
      spec_(completed(std::move(spec))),
      random_(seed),
      rows_(static_cast<int>(starts_of(spec_).back()) + spec_.spare_rows),
      columns_((spec_.heads + kv_members(spec_.row_heads) * spec_.kv_heads) * spec_.head_dim),
      pages_(total_pages(spec_)),
      host_table_(shuffled_table(spec_, random_)),
      host_qkv_(int64_t{rows_} * columns_, NAN),
      keys_(random_past(spec_.cache_type)),
      values_(random_past(spec_.value_type.value_or(spec_.cache_type))),
      host_keys_(keys_.download()),
      host_values_(values_.download()),
      rules_(ctx, spec_.rules, true,
             {static_cast<int>(spec_.sequences.size()), spec_.heads, rows_,
              table_columns(spec_) * kPageTokens},
             random_),
      host_query_norm_(norm_weight(spec_.query_norm, spec_.head_dim, random_)),
      host_key_norm_(norm_weight(spec_.key_norm, spec_.head_dim, random_)),
      host_value_norm_(norm_weight(spec_.value_norm, spec_.head_dim, random_)),
      qkv_(ctx, spec_.row_type, {rows_, columns_}, spec_.placement),
      out_(ctx, spec_.row_type, {rows_, spec_.heads * spec_.head_dim}, spec_.placement),
      lengths_(vector_of(ctx, DType::kI32, lengths_of(spec_))),
      page_table_(DeviceTensor::of(ctx, DType::kI32,
                                   {std::ssize(spec_.sequences), table_columns(spec_)}, host_table_,
                                   spec_.placement)),
      row_starts_(vector_of(ctx, DType::kI32, starts_of(spec_))),
      shared_prefixes_(ctx, DType::kI32, {kSharedPrefixRows, std::ssize(spec_.sequences)},
                       spec_.placement),
      frequencies_(device_frequencies(ctx, spec_.rope_width)),
      query_norm_(vector_of(ctx, DType::kF32, host_query_norm_)),
      key_norm_(vector_of(ctx, DType::kF32, host_key_norm_)),
      value_norm_(vector_of(ctx, DType::kF32, host_value_norm_)),
      workspace_(ctx, self_attention_workspace_bytes(ctx, args = make_args())) {
  for (const Token& token : new_tokens()) {
    std::ranges::copy(rounded(spec_.row_type, random_.normals(columns_)),
                      host_qkv_.begin() + int64_t{token.row} * columns_);
  }
  qkv_.upload(host_qkv_);
  if (spec_.finds_prefixes) find_prefixes();
}

int64_t SelfAttentionCase::find_prefixes() {
  const int64_t sequences = std::ssize(spec_.sequences);
  std::vector<int32_t> table(host_table_.begin(), host_table_.end()), lengths;
  for (const TestSequence& sequence : spec_.sequences) lengths.push_back(sequence.length);
  std::vector<int32_t> found(kSharedPrefixRows * sequences);
  const auto view = [](std::vector<int32_t>& words, std::initializer_list<int64_t> shape) {
    return TensorView::contiguous(words.data(), DType::kI32, Device::cpu(), shape);
  };
  const int64_t spared =
      find_shared_prefixes(view(table, {sequences, std::ssize(table) / sequences}),
                           view(lengths, {sequences}), view(found, {kSharedPrefixRows, sequences}));
  shared_prefixes_.upload({found.begin(), found.end()});
  return spared;
}

SelfAttentionArgs SelfAttentionCase::make_args() const {
  const auto optional = [](bool present, const DeviceTensor& tensor) {
    return present ? tensor.view() : TensorView{};
  };
  return {.qkv = qkv_.view(),
          .out = out_.view(),
          .heads = spec_.heads,
          .cache = {keys_.pages(), values_.pages(), spec_.head_dim},
          .batch = {lengths_.view(),
                    page_table_.view(),
                    optional(spec_.ragged, row_starts_),
                    {},
                    spec_.settled,
                    spec_.max_new_tokens,
                    optional(spec_.finds_prefixes, shared_prefixes_)},
          .rope = {optional(spec_.rope_width > 0, frequencies_),
                   spec_.pairing,
                   spec_.rope_amplitude,
                   {},
                   spec_.hadamard},
          .norm = {optional(spec_.query_norm, query_norm_), optional(spec_.key_norm, key_norm_),
                   kNormEps, optional(spec_.value_norm, value_norm_)},
          .mask = rules_.mask,
          .scores = rules_.scores,
          .path = spec_.path,
          .row_heads = spec_.row_heads};
}

void SelfAttentionCase::advance() {
  host_keys_ = keys_.download();
  host_values_ = values_.download();
  for (TestSequence& sequence : spec_.sequences) sequence.length += sequence.tokens;
  lengths_.upload(lengths_of(spec_));
}

int64_t SelfAttentionCase::slot(int sequence, int kv_head, int position) const {
  const size_t columns = host_table_.size() / spec_.sequences.size();
  const auto page = static_cast<int64_t>(host_table_[sequence * columns + position / kPageTokens]);
  return (page * spec_.kv_heads + kv_head) * kPageTokens + position % kPageTokens;
}

TestPages SelfAttentionCase::random_past(KvType type) {
  std::vector<int64_t> used;
  for (int s = 0; s < std::ssize(spec_.sequences); ++s) {
    const int length = spec_.sequences[s].length, tokens = spec_.sequences[s].tokens;
    const int past = spec_.row_heads == RowHeads::kQ ? length : length - tokens;
    for (int position = spec_.sequences[s].shared_pages * kPageTokens; position < past;
         ++position) {
      for (int h = 0; h < spec_.kv_heads; ++h) used.push_back(slot(s, h, position));
    }
  }
  return {ctx_, {type, spec_.fixed_scale, pages_, spec_.kv_heads, spec_.head_dim}, used, random_};
}

std::vector<SelfAttentionCase::Token> SelfAttentionCase::new_tokens() const {
  std::vector<Token> found;
  int row = 0;
  for (int s = 0; s < std::ssize(spec_.sequences); ++s) {
    const int length = spec_.sequences[s].length, tokens = spec_.sequences[s].tokens;
    for (int i = 0; i < tokens; ++i, ++row) {
      if (length > 0) found.push_back({row, s, i, length - tokens + i});
    }
  }
  return found;
}

Head SelfAttentionCase::head_of(const Token& token, int head) const {
  const double* first = &host_qkv_[int64_t{token.row} * columns_ + head * spec_.head_dim];
  return {first, first + spec_.head_dim};
}

Head SelfAttentionCase::prepared(const Token& token, int head,
                                 const std::vector<double>& norm) const {
  const bool adjacent = spec_.pairing == RopePairing::kAdjacent;
  Head result = rotated(normed(head_of(token, head), norm, kNormEps), token.position,
                        spec_.rope_width, kRopeBase, adjacent);
  for (int i = 0; i < spec_.rope_width; ++i) result[i] *= spec_.rope_amplitude;
  return spec_.hadamard ? mixed(result, spec_.rope_width, adjacent) : result;
}

testing::AssertionResult SelfAttentionCase::cache_matches(const std::vector<double>& cache,
                                                          bool keys) const {
  const TestPages& pages = keys ? keys_ : values_;
  const int width = pages.channels();
  std::vector<double> expected = keys ? host_keys_ : host_values_;
  std::vector<double> bounds(expected.size());
  const int members = kv_members(spec_.row_heads);
  const int first_value = spec_.heads + (members - 1) * spec_.kv_heads;
  for (const Token& token : members > 0 ? new_tokens() : std::vector<Token>()) {
    for (int h = 0; h < spec_.kv_heads; ++h) {
      Head head = keys ? prepared(token, spec_.heads + h, host_key_norm_)
                       : normed(head_of(token, first_value + h), host_value_norm_, kNormEps);
      head.resize(width);
      const int64_t start = slot(token.sequence, h, token.position) * width;
      std::ranges::copy(head, expected.begin() + start);
      std::ranges::copy_n(pages.error_bounds(head).begin(), spec_.head_dim, bounds.begin() + start);
    }
  }
  for (size_t i = 0; i < cache.size(); ++i) {
    if (std::isnan(expected[i]) ? std::isnan(cache[i])
                                : std::abs(cache[i] - expected[i]) <= bounds[i])
      continue;
    return testing::AssertionFailure()
           << (keys ? "keys" : "values") << " have " << cache[i] << ", not " << expected[i]
           << ", in row " << i / width << ", channel " << i % width << " (" << spec_ << ")";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult SelfAttentionCase::matches() const {
  const std::vector<double> keys = keys_.download();
  const std::vector<double> values = values_.download();
  if (auto result = cache_matches(keys, true); !result) return result;
  if (auto result = cache_matches(values, false); !result) return result;

  // Tensor cores take the queries and the weights in the cache's type. From a quantized cache they
  // take bf16, to which its channels go through up to two roundings.
  const double operands = is_quantized(spec_.cache_type)
                              ? 3 * unit_roundoff(DType::kBF16)
                              : unit_roundoff(cache_dtype(spec_.cache_type));
  const double unit = kFloatError + (ctx_.device().is_cuda() ? operands : 0);
  std::vector<double> out = output();
  for (const Token& token : new_tokens()) {
    for (int h = 0; h < spec_.heads; ++h) {
      const std::span head(&out[(int64_t{token.row} * spec_.heads + h) * spec_.head_dim],
                           spec_.head_dim);
      const int kv_head = h / (spec_.heads / spec_.kv_heads);
      if (token.row % spec_.check_every == 0) {
        const AttentionResult expected = rules_.attend(
            {token.sequence, h, token.index, token.position}, prepared(token, h, host_query_norm_),
            token.position + 1, spec_.head_dim,
            [&](int j) { return &keys[slot(token.sequence, kv_head, j) * keys_.channels()]; },
            [&](int j) { return &values[slot(token.sequence, kv_head, j) * values_.channels()]; });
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
