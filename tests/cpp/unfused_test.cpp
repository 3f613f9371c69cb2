#include "qmill/unfused.h"

#include <cmath>
#include <numeric>
#include <optional>

#include "support/attention_rules.h"
#include "support/device_test.h"
#include "support/kv_pages.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

class Softmax : public DeviceTest {
 protected:
  /// Each sequence has a random number of queries and keys, and NaN wherever a key is hidden.
  void check(RulesShape shape, const RulesSpec& spec, bool causal, Random& random) {
    const auto [sequences, heads, queries, keys] = shape;
    const DType x_type = random_float_type(random), y_type = random_float_type(random);
    const AttentionRules rules(ctx(), spec, causal, shape, random);
    std::vector<double> query_lengths, key_lengths, products;
    const auto query_of = [&](int64_t row) {
      const auto s = static_cast<int>(row / shape.queries / shape.heads);
      const auto token = static_cast<int>(row % shape.queries);
      return TestQuery{s, static_cast<int>(row / shape.queries % shape.heads), token,
                       token + static_cast<int>(key_lengths[s] - query_lengths[s])};
    };
    for (int s = 0; s < sequences; ++s) {
      query_lengths.push_back(random.pick({queries, random.count(0, queries)}));
      key_lengths.push_back(random.pick({keys, random.count(0, keys)}));
      for (int64_t i = 0; i < int64_t{heads} * queries * keys; ++i) {
        const TestQuery query = query_of(std::ssize(products) / keys);
        const auto key = static_cast<int>(i % keys);
        const bool used = query.token < query_lengths[s] && key < key_lengths[s] &&
                          rules.score(query, key, 0) != -INFINITY;
        products.push_back(used ? rounded(x_type, 3 * random.normal()) : NAN);
      }
    }
    const std::vector<int64_t> extents = {sequences, heads, queries, keys};
    const auto x = DeviceTensor::of(ctx(), x_type, extents, products, random_placement(random));
    const DeviceTensor y(ctx(), y_type, extents, random_placement(random));
    softmax(ctx(), {x.view(), y.view(), causal, rules.mask, rules.scores,
                    DeviceTensor::of(ctx(), DType::kI32, {sequences}, query_lengths).view(),
                    DeviceTensor::of(ctx(), DType::kI32, {sequences}, key_lengths).view()});

    const std::vector<double> got = y.download();
    // A GPU's tanh is as good as f16, and a score moves its own weight and the sum of all.
    const double cap_error =
        device().is_cuda() ? 2 * unit_roundoff(DType::kF16) * spec.soft_cap : 0;
    for (int64_t row = 0; row < int64_t{sequences} * heads * queries; ++row) {
      const TestQuery query = query_of(row);
      std::vector<double> scores(keys, -INFINITY);
      double best = rules.sink(query), largest = 1;
      for (int key = 0; key < keys; ++key) {
        if (std::isnan(products[row * keys + key])) continue;
        scores[key] = rules.score(query, key, spec.scale.value_or(1) * products[row * keys + key]);
        best = std::max(best, scores[key]);
        if (std::isfinite(scores[key])) largest = std::max(largest, std::abs(scores[key]));
      }
      double sum = std::exp(rules.sink(query) - best);
      for (const double score : scores) sum += std::exp(score - best);
      for (int key = 0; key < keys; ++key) {
        const bool hidden = scores[key] == -INFINITY;
        const double wanted = hidden ? 0 : std::exp(scores[key] - best) / sum;
        const double bound = rounding_error(y_type, wanted) + 0x1p-126 +
                             wanted * (kFloatError * largest + cap_error);
        ASSERT_NEAR(got[row * keys + key], wanted, hidden ? 0 : bound)
            << "row " << row << ", key " << key << " of " << x.view() << spec;
      }
    }
  }
};
QMILL_TEST_ON_EVERY_DEVICE(Softmax);

TEST_P(Softmax, RandomCallsMatch) {
  for_random_cases(60, [&](Random& random, uint64_t) {
    const RulesShape shape{random.count(1, 3), random.count(1, 3), random.count(1, 9),
                           random.count(1, random.pick({9, 300, 3000}))};
    const bool causal = random.coin();
    check(shape, RulesSpec::random(random, causal), causal, random);
  });
}

TEST_P(Softmax, NoneAndSeventyThousandAlongEachAxisMatch) {
  Random random(1);
  for (const int n : {0, 70000}) {
    for (const RulesShape shape :
         {RulesShape{n, 1, 1, 2}, {1, n, 1, 2}, {1, 1, n, 2}, {2, 1, 1, n}}) {
      check(shape, {}, false, random);
    }
  }
}

/// One of the five types that `convert` takes, as the tests' doubles: bytes are their codes.
struct Element {
  DType dtype;
  ByteType bytes = ByteType::kInt8;

  static Element random(Random& random) {
    return {random.pick({DType::kF32, DType::kF16, DType::kBF16, DType::kU8, DType::kU8}),
            random.pick({ByteType::kInt8, ByteType::kFp8})};
  }

  double value(double stored) const {
    if (dtype != DType::kU8) return stored;
    const auto code = static_cast<int>(stored);
    return bytes == ByteType::kInt8 ? static_cast<int8_t>(code) : e4m3_value(code);
  }

  double draw(Random& random) const {
    if (dtype != DType::kU8) return rounded(dtype, 100 * random.normal());
    return random.count(0, 126) + random.pick({0, 128});  // No NaN of FP8.
  }

  double saturated(double real) const {
    if (dtype != DType::kU8) return real;
    return bytes == ByteType::kInt8 ? std::clamp(real, -128.0, 127.0)
                                    : std::clamp(real, -448.0, 448.0);
  }

  /// The largest error of rounding `real`, which is in range.
  double half_step(double real) const {
    if (dtype != DType::kU8) return rounding_error(dtype, real);
    return bytes == ByteType::kInt8 ? 0.5 : std::max(std::abs(real) / 16, 0x1p-10);
  }
};

class Convert : public DeviceTest {
 protected:
  /// Transposes the two middle axes of x, with a random choice of types and options.
  void check(int64_t batch, int64_t tokens, int64_t heads, int64_t dim, Random& random) {
    const Element from = Element::random(random), to = Element::random(random);
    std::vector<double> values(batch * tokens * heads * dim);
    for (double& value : values) value = from.draw(random);
    const auto x = DeviceTensor::of(ctx(), from.dtype, {batch, tokens, heads, dim}, values,
                                    random_placement(random));
    const DeviceTensor y(ctx(), to.dtype, {batch, heads, tokens, dim}, random_placement(random));
    ConvertArgs args{x.view(), y.view(), from.bytes, to.bytes};
    std::swap(args.y.shape[1], args.y.shape[2]);
    std::swap(args.y.strides[1], args.y.strides[2]);

    std::vector<DeviceTensor> tensors;
    const auto maybe = [&](TensorView& option, DType type, const std::vector<int64_t>& shape,
                           double absent) {
      const int64_t count =
          std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
      if (random.coin()) return std::vector(count, absent);
      std::vector<double> drawn = rounded(type, random.normals(count));
      option = tensors.emplace_back(DeviceTensor::of(ctx(), type, shape, drawn)).view();
      return drawn;
    };
    const auto scale = maybe(args.scale, DType::kF32, {1}, 1);
    const auto bias = maybe(args.bias, random_float_type(random), {heads, dim}, 0);
    const auto gain = maybe(args.gain, random_float_type(random), {batch, 1, heads, dim}, 1);
    convert(ctx(), args);

    const std::vector<double> got = y.download();
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t channel = i % (heads * dim), token = i / (heads * dim) % tokens;
      const int64_t sequence = i / (heads * dim * tokens);
      const double scaled = from.value(values[i]) * scale[0];
      const double factor = gain[sequence * heads * dim + channel];
      const double wanted = to.saturated((scaled + bias[channel]) * factor);
      const double slack =
          0x1p-22 * (std::abs(scaled) + std::abs(bias[channel])) * std::abs(factor);
      const int64_t place = ((sequence * heads + channel / dim) * tokens + token) * dim + i % dim;
      ASSERT_NEAR(to.value(got[place]), wanted, to.half_step(wanted) + slack)
          << "element " << i << ", from " << x.view() << " to " << y.view();
    }
  }
};
QMILL_TEST_ON_EVERY_DEVICE(Convert);

TEST_P(Convert, RandomCallsMatch) {
  for_random_cases(100, [&](Random& random, uint64_t) {
    const int dim = random.pick({64, 128, random.count(1, 300)});
    const int heads = random.count(1, 4), tokens = random.count(1, 9), batch = random.count(1, 3);
    check(batch, tokens, heads, dim, random);
  });
}

TEST_P(Convert, NoneAndSeventyThousandAlongEachAxisMatch) {
  Random random(1);
  for (const int n : {0, 70000}) {
    check(n, 1, 1, 2, random);
    check(1, n, 2, 1, random);
    check(1, 2, n, 1, random);
    check(2, 1, 1, n, random);
    check(1, 1, n, 3, random);
    check(1, 1, 1, 32 * n / 100, random);
  }
}

}  // namespace
}  // namespace qmill::test
