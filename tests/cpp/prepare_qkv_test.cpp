#include "qmill/prepare_qkv.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <list>
#include <numeric>
#include <optional>

#include "base/integer.h"
#include "support/attention_rules.h"
#include "support/device_rope.h"
#include "support/device_test.h"
#include "support/kv_pages.h"
#include "support/random_cases.h"
#include "support/self_attention_case.h"

namespace qmill::test {
namespace {

using Values = std::vector<double>;

constexpr float kNormEps = 0.01F;  // Large enough to show.
constexpr int kTablePositions = 100;

struct PrepareSpec {
  std::vector<TestSequence> sequences = {{70, 9}, {3, 3}};
  bool ragged = true;
  int spare_rows = 0;  ///< After the last sequence's.
  int group = 2;
  int kv_heads = 2;
  int head_dim = 64;
  int width = 64;
  double size = 1;  ///< Of the values in `qkv`.
  DType type = DType::kF32;
  DType out_type = DType::kF32;
  ByteType out_bytes = ByteType::kFp8;
  bool in_place = false;  ///< Then `out` has `type`.
  bool queries_alone = false;
  std::optional<KvType> cache{};
  bool caches_unrotated = false;
};

/// A call on random data. Each of the other options is drawn, and unused memory is NaN.
class PrepareCase {
 public:
  PrepareCase(Context& ctx, PrepareSpec spec, Random& random)
      : ctx_(ctx),
        spec_(std::move(spec)),
        random_(random),
        heads_(spec_.group * spec_.kv_heads),
        all_heads_(heads_ + 2 * spec_.kv_heads) {
    draw_rows();
    draw_transforms();
    if (spec_.width > 0) draw_rope();
    if (spec_.cache) draw_cache(*spec_.cache);
  }

  PrepareQkvArgs args;

  void run_and_check() {
    const Graph graph(ctx_, [&] { prepare_qkv(ctx_, args); });
    graph.replay(ctx_);
    check_out();
    for (int member = 0; member < std::ssize(pages_); ++member) check_cache(member);
  }

 private:
  struct Token {
    int row, sequence, position;
  };

  const DeviceTensor& upload(DType type, const std::vector<int64_t>& shape, const Values& values,
                             Placement placement = {}) {
    return tensors_.emplace_back(DeviceTensor::of(ctx_, type, shape, values, placement));
  }

  /// As often as not, fills `host` and gives its copy on the device.
  TensorView perhaps(Values& host, const std::vector<int64_t>& shape, double deviation,
                     double mean) {
    if (random_.coin()) return {};
    const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    host = rounded(DType::kF32, random_.normals(count, deviation, mean));
    const Placement placement = shape.size() == 2 ? random_placement(random_) : Placement{};
    return upload(DType::kF32, shape, host, placement).view();
  }

  void draw_rows() {
    Values lengths, starts = {0};
    for (const TestSequence& sequence : spec_.sequences) {
      const int length = sequence.length, tokens = sequence.tokens;
      for (int i = 0; i < tokens && length > 0; ++i)
        tokens_.push_back({rows_ + i, static_cast<int>(lengths.size()), length - tokens + i});
      lengths.push_back(length);
      starts.push_back(rows_ += tokens);
    }
    rows_ += spec_.spare_rows;
    const int64_t columns = int64_t{all_heads_} * spec_.head_dim;
    qkv_.assign(rows_ * columns, NAN);
    for (const Token& token : tokens_) {
      std::ranges::copy(rounded(spec_.type, random_.normals(columns, spec_.size)),
                        qkv_.begin() + token.row * columns);
    }
    const int given = spec_.queries_alone ? heads_ : all_heads_;
    out_ =
        &upload(spec_.type, {rows_, all_heads_, spec_.head_dim}, qkv_, random_placement(random_));
    args.qkv = out_->view();
    if (!spec_.in_place) {
      out_ = &tensors_.emplace_back(ctx_, spec_.out_type,
                                    std::vector<int64_t>{rows_, given, spec_.head_dim},
                                    random_placement(random_));
    }
    args.out = out_->view().slice(1, 0, given);
    args.out_bytes = spec_.out_bytes;
    args.kv_heads = spec_.kv_heads;
    args.batch.lengths = upload(DType::kI32, {std::ssize(lengths)}, lengths).view();
    if (spec_.ragged)
      args.batch.row_starts = upload(DType::kI32, {std::ssize(starts)}, starts).view();
  }

  void draw_transforms() {
    args.bias = perhaps(bias_, {all_heads_, spec_.head_dim}, 1, 0);
    args.norm = {perhaps(query_norm_, {spec_.head_dim}, 0.2, 1),
                 perhaps(key_norm_, {spec_.head_dim}, 0.2, 1), kNormEps,
                 perhaps(value_norm_, {spec_.head_dim}, 0.2, 1)};
    args.rope.query_factors = perhaps(query_factors_, {50}, 0.1, 1.5);
    args.out_scale = perhaps(out_scale_, {1}, 10, 100);
  }

  void draw_rope() {
    const int pairs = spec_.width / 2;
    const auto sequences = [&] { return random_.pick<int64_t>({1, std::ssize(spec_.sequences)}); };
    args.rope.frequencies = tensors_.emplace_back(device_frequencies(ctx_, spec_.width)).view();
    args.rope.pairing = random_.pick({RopePairing::kAdjacent, RopePairing::kHalves});
    args.rope.amplitude = random_.pick({1.0F, 1.25F});
    args.rope.hadamard = random_.coin();
    args.frequencies = perhaps(frequencies_, {sequences(), pairs}, 3, 0);
    args.rope_table = perhaps(table_, {sequences(), kTablePositions, pairs, 2}, 1, 0);
    const int axes = random_.pick({0, 1, 3});
    if (axes == 0) return;
    positions_.resize(size_t{1} * rows_ * axes);
    for (double& position : positions_) position = random_.count(-9, random_.pick({110, 1 << 20}));
    args.batch.rope_positions =
        upload(DType::kI32, {rows_, axes}, positions_, random_placement(random_)).view();
    if (axes == 1) return;
    const int first = random_.count(1, pairs);
    args.rope.sections = {first, random_.count(0, pairs - first)};
  }

  /// Only the pages of new tokens exist, and of those not all.
  void draw_cache(KvType type) {
    const int64_t sequences = std::ssize(spec_.sequences);
    for (const TestSequence& sequence : spec_.sequences)
      table_columns_ = std::max(table_columns_, ceil_div(sequence.length, kPageTokens));
    page_table_.assign(sequences * table_columns_, INT32_MAX);
    int pages = 1;
    for (const Token& token : tokens_) {
      if (page_of(token) == INT32_MAX) page_of(token) = random_.count(0, 7) == 0 ? -1 : pages++;
    }
    for (const KvType own : {type, is_quantized(type) && random_.coin() ? KvType::kFp8 : type}) {
      pages_.emplace_back(ctx_, PagesSpec{own, 0, pages, spec_.kv_heads, spec_.head_dim},
                          std::span<const int64_t>(), random_);
    }
    args.cache = {pages_[0].pages(), pages_[1].pages(), spec_.head_dim};
    args.batch.page_table = upload(DType::kI32, {sequences, table_columns_}, page_table_).view();
    args.caches_unrotated = spec_.caches_unrotated;
  }

  double& page_of(const Token& token) {
    return page_table_[token.sequence * table_columns_ + token.position / kPageTokens];
  }

  std::complex<double> turn(const Token& token, int pair) const {
    const int pairs = spec_.width / 2;
    const auto [first, second] = args.rope.sections;
    const int64_t axes = args.batch.rope_positions.shape[1];
    const int axis = axes == 3 ? (pair >= first) + (pair >= first + second) : 0;
    const double position = axes > 0 ? positions_[token.row * axes + axis] : token.position;
    if (!table_.empty() && position >= 0 && position < kTablePositions) {
      const int64_t row = token.sequence % args.rope_table.shape[0] * kTablePositions +
                          static_cast<int64_t>(position);
      return {table_[(row * pairs + pair) * 2], table_[(row * pairs + pair) * 2 + 1]};
    }
    const double frequency =
        frequencies_.empty()
            ? std::pow(kRopeBase, -1.0 * pair / pairs)
            : frequencies_[token.sequence % args.frequencies.shape[0] * pairs + pair];
    return std::polar<double>(args.rope.amplitude, position * frequency);
  }

  Head expected(const Token& token, int index, bool rotates) const {
    const int64_t start = int64_t{index} * spec_.head_dim;
    const auto first = qkv_.begin() + int64_t{token.row} * all_heads_ * spec_.head_dim + start;
    Head head(first, first + spec_.head_dim);
    for (int i = 0; i < spec_.head_dim && !bias_.empty(); ++i) head[i] += bias_[start + i];
    if (index >= heads_ + spec_.kv_heads) return normed(head, value_norm_, kNormEps);
    head = normed(head, index < heads_ ? query_norm_ : key_norm_, kNormEps);
    if (!rotates) return head;
    std::vector<std::complex<double>> turns(spec_.width / 2);
    for (int pair = 0; pair < spec_.width / 2; ++pair) turns[pair] = turn(token, pair);
    const bool adjacent = args.rope.pairing == RopePairing::kAdjacent;
    head = turned(head, turns, adjacent);
    if (args.rope.hadamard) head = mixed(head, spec_.width, adjacent);
    if (index >= heads_ || query_factors_.empty()) return head;
    for (double& x : head)
      x *= query_factors_[std::min<size_t>(token.position, query_factors_.size() - 1)];
    return head;
  }

  /// Whether an element of `out` is `value`, which f32 arithmetic has moved by up to `slack`.
  bool holds(double stored, double value, double slack) const {
    if (args.out.dtype != DType::kU8)
      return std::abs(stored - value) <= rounding_error(args.out.dtype, value) + slack;
    const int code = static_cast<int>(stored);
    if (spec_.out_bytes == ByteType::kInt8)
      return std::abs(static_cast<int8_t>(code) - std::clamp(value, -128.0, 127.0)) <= 0.5 + slack;
    value = std::clamp(value, -448.0, 448.0);
    return std::abs(e4m3_value(code) - value) <= std::max(std::abs(value) / 16, 0x1p-10) + slack;
  }

  void check_out() const {
    Values got = out_->download();
    const int64_t stored_heads = out_->view().shape[1];
    const double scale = out_scale_.empty() ? 1 : out_scale_[0];
    for (const Token& token : tokens_) {
      for (int index = 0; index < args.out.shape[1]; ++index) {
        const Head head = expected(token, index, true);
        const double slack = 2 * kFloatError * scale * largest_magnitude(head);
        for (int i = 0; i < spec_.head_dim; ++i) {
          double& stored = got[(token.row * stored_heads + index) * spec_.head_dim + i];
          ASSERT_TRUE(holds(stored, head[i] * scale, slack))
              << stored << " for " << head[i] * scale << " in row " << token.row << ", head "
              << index << ", channel " << i << " of " << args.out;
          stored = 0;
        }
      }
    }
    for (int64_t i = 0; i < std::ssize(got); ++i) {
      const bool given = i / spec_.head_dim % stored_heads < args.out.shape[1];
      ASSERT_THAT(got[i], testing::NanSensitiveDoubleEq(given ? 0 : qkv_[i])) << "element " << i;
    }
  }

  void check_cache(int member) {
    const TestPages& pages = pages_[member];
    Values got = pages.download();
    for (const Token& token : tokens_) {
      const auto page = static_cast<int64_t>(page_of(token));
      for (int h = 0; h < spec_.kv_heads && page >= 0; ++h) {
        Head head = expected(token, heads_ + member * spec_.kv_heads + h, !spec_.caches_unrotated);
        head.resize(pages.channels());
        const Values bounds = pages.error_bounds(head);
        const int64_t slot =
            (page * spec_.kv_heads + h) * kPageTokens + token.position % kPageTokens;
        for (int i = 0; i < pages.channels(); ++i) {
          double& stored = got[slot * pages.channels() + i];
          ASSERT_NEAR(stored, head[i], bounds[i]) << "row " << token.row << ", channel " << i;
          stored = NAN;
        }
      }
    }
    EXPECT_TRUE(std::ranges::all_of(got, [](double x) { return std::isnan(x); }));
  }

  Context& ctx_;
  PrepareSpec spec_;
  Random& random_;
  int heads_, all_heads_, rows_ = 0, table_columns_ = 1;
  std::vector<Token> tokens_;
  Values qkv_, bias_, query_norm_, key_norm_, value_norm_, query_factors_, out_scale_;
  Values frequencies_, table_, positions_, page_table_;
  std::list<DeviceTensor> tensors_;
  std::vector<TestPages> pages_;  ///< The keys and the values, or none.
  const DeviceTensor* out_ = nullptr;
};

class PrepareQkv : public DeviceTest {};
QMILL_TEST_ON_EVERY_DEVICE(PrepareQkv);

TEST_P(PrepareQkv, RandomCallsMatch) {
  for_random_cases(200, [&](Random& random, uint64_t) {
    PrepareSpec spec{.sequences = {},
                     .ragged = random.coin(),
                     .group = random.pick({1, 4, random.count(1, 13)}),
                     .kv_heads = random.count(1, 5),
                     .head_dim = random.pick({64, 128, 256, 512, random.count(2, kMaxHeadDim)}),
                     .type = random_float_type(random),
                     .out_type = random.pick({random_float_type(random), DType::kU8}),
                     .out_bytes = random.pick({ByteType::kFp8, ByteType::kInt8}),
                     .in_place = random.count(0, 2) == 0,
                     .queries_alone = random.coin(),
                     .caches_unrotated = random.count(0, 2) == 0};
    spec.spare_rows = spec.ragged ? random.count(0, 2) : 0;
    spec.width = 2 * random.pick({spec.head_dim / 2, random.count(0, spec.head_dim / 2)});
    if (random.count(0, 2) > 0) spec.cache = random.pick(kKvTypes);
    for (int s = random.count(1, 4); s > 0; --s) {
      const int tokens = spec.ragged ? random.count(0, 7) : 1;
      const int past = random.pick({0, 60, 97, random.count(0, 1 << 20)});
      spec.sequences.push_back({random.count(0, 9) == 0 ? 0 : past + tokens, tokens});
    }
    PrepareCase(ctx(), spec, random).run_and_check();
  });
}

TEST_P(PrepareQkv, HeadsOfAnySizeAreNormed) {
  Random random(1);
  for (const double size : {1e-30, 1e18, 3e18, 1e19, 1e25, 1e34}) {
    for (int i = 0; i < 8; ++i) PrepareCase(ctx(), {.size = size}, random).run_and_check();
  }
}

TEST_P(PrepareQkv, NoTokensAndSeventyThousandMatch) {
  Random random(1);
  for (const int tokens : {0, 70000}) {
    const PrepareSpec spec{
        .sequences = {{tokens, tokens}}, .group = 1, .kv_heads = 1, .head_dim = 2, .width = 2};
    PrepareCase(ctx(), spec, random).run_and_check();
  }
}

TEST_P(PrepareQkv, RejectsWrongArgumentsByName) {
  Random random(1);
  const PrepareCase call(ctx(), {.cache = KvType::kF16}, random);
  const DeviceTensor list(ctx(), DType::kF32, {3, 32}), table(ctx(), DType::kF32, {1, 5, 32, 4});
  const auto expect_rejected = [&](const char* message, auto spoil) {
    PrepareQkvArgs args = call.args;
    spoil(args);
    EXPECT_THAT([&] { prepare_qkv(ctx(), args); }, Rejects(message));
  };
  for (const int kv_heads : {0, 3, 4})
    expect_rejected("among the 8 heads of qkv", [&](auto& a) { a.kv_heads = kv_heads; });
  expect_rejected("the cache has 2 heads of 64", [](auto& a) { a.kv_heads = 1; });
  expect_rejected("out is", [](auto& a) { a.out = a.out.slice(1, 0, 6); });
  expect_rejected("out overlaps qkv", [](auto& a) { a.out = a.qkv.slice(1, 4, 4); });
  expect_rejected("bias is", [&](auto& a) { a.bias = list.view(); });
  expect_rejected("out_scale is", [&](auto& a) { a.out_scale = list.view(); });
  expect_rejected("frequencies is f32[3, 32]", [&](auto& a) { a.frequencies = list.view(); });
  expect_rejected("rope_table is", [&](auto& a) { a.rope_table = table.view(); });
  expect_rejected("have stride 4", [&](auto& a) { a.rope_table = table.view().slice(3, 0, 2); });
  expect_rejected("needs RoPE", [&](auto& a) {
    a.rope = {};
    a.batch.rope_positions = {};
    a.rope_table = table.view();
  });
  expect_rejected("a cache and page_table go together", [](auto& a) { a.cache = {}; });
  expect_rejected("a cache and page_table go together", [](auto& a) { a.batch.page_table = {}; });
  expect_rejected("caches_unrotated needs a cache", [](auto& a) {
    a.cache = {};
    a.batch.page_table = {};
    a.caches_unrotated = true;
  });
}

TEST(PrepareQkvOnCpu, RejectsAShortLengthAndAFrequencyThatIsNoNumber) {
  Context ctx(Device::cpu());
  Random random(1);
  PrepareCase call(ctx, {}, random);
  const DeviceTensor poisoned(ctx, DType::kF32, {1, 32});
  call.args.frequencies = poisoned.view();
  EXPECT_THAT([&] { prepare_qkv(ctx, call.args); }, Rejects("nan for pair 0"));
  const auto lengths = DeviceTensor::of(ctx, DType::kI32, {2}, {8, 3});
  call.args.batch.lengths = lengths.view();
  EXPECT_THAT([&] { prepare_qkv(ctx, call.args); },
              Rejects("brings 9 tokens, and its length is 8"));
}

}  // namespace
}  // namespace qmill::test
