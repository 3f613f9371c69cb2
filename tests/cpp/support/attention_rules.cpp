#include "support/attention_rules.h"

#include <ostream>

namespace qmill::test {

RulesSpec RulesSpec::random(Random& random, bool causal) {
  const auto sometimes = [&] { return random.count(0, 3) == 0; };
  RulesSpec spec;
  if (sometimes()) spec.scale = static_cast<float>(random.uniform(0.02, 0.3));
  if (sometimes()) spec.window = random.count(1, 200);
  if (spec.window > 0 && random.coin()) spec.sink_tokens = random.count(1, 80);
  if (causal && sometimes()) {
    spec.blocks = {random.pick({1, 7, 16, 64, 100}), random.count(0, 3), random.count(1, 9),
                   random.coin()};
  }
  if (sometimes()) spec.soft_cap = random.pick({1.5F, 30.0F});
  if (sometimes()) spec.relative_radius = random.count(1, 90);
  spec.alibi = sometimes();
  spec.sink_logits = sometimes();
  spec.bias = sometimes();
  spec.keep = sometimes();
  spec.table_type = random.pick({DType::kF32, DType::kF16, DType::kBF16});
  spec.broadcast = random.coin();
  return spec;
}

std::ostream& operator<<(std::ostream& out, const RulesSpec& spec) {
  const auto [size, local, stride, per_head] = spec.blocks;
  if (spec.window > 0) out << ", window " << spec.window << " + " << spec.sink_tokens;
  if (size > 0) out << ", blocks " << size << "/" << local << "/" << stride << "/" << per_head;
  if (spec.soft_cap > 0) out << ", cap " << spec.soft_cap;
  if (spec.relative_radius > 0) out << ", relative bias " << spec.relative_radius;
  return out << (spec.alibi ? ", ALiBi" : "") << (spec.sink_logits ? ", sink logits" : "")
             << (spec.bias ? ", bias" : "") << (spec.keep ? ", mask" : "");
}

AttentionRules::AttentionRules(Context& ctx, const RulesSpec& spec, bool causal, RulesShape shape,
                               Random& random)
    : mask{spec.window, spec.sink_tokens, spec.blocks, {}},
      scores{.scale = spec.scale, .soft_cap = spec.soft_cap},
      spec_(spec),
      causal_(causal),
      heads_(shape.heads) {
  const auto tensor = [&](std::vector<double>& host, DType type,
                          const std::vector<int64_t>& extents, auto draw) {
    DeviceTensor& added = tensors_.emplace_back(ctx, type, extents);
    host.resize(added.view().elements());
    for (double& value : host) value = rounded(type, draw());
    added.upload(host);
    return added.view();
  };
  const auto normal = [&] { return random.normal(); };
  if (spec.alibi) {
    scores.alibi_slopes =
        tensor(slopes_, DType::kF32, {heads_}, [&] { return std::exp2(random.uniform(-8, -1)); });
  }
  if (spec.sink_logits) {
    scores.sink_logits =
        tensor(sinks_, DType::kF32, {heads_}, [&] { return random.uniform(-1, 6); });
  }
  if (spec.relative_radius > 0) {
    scores.relative_bias =
        tensor(relative_, spec.table_type, {heads_, 2 * spec.relative_radius + 1}, normal);
  }
  if (spec.bias) {
    scores.bias =
        tensor(bias_, spec.table_type,
               {shape.sequences, spec.broadcast ? 1 : heads_, shape.queries, shape.keys}, normal);
  }
  if (spec.keep) {
    mask.keep =
        tensor(keep_, DType::kU8,
               {shape.sequences, heads_, spec.broadcast ? 1 : shape.queries, shape.keys}, [&] {
                 return random.pick({0.0, 1.0, 200.0});
               });
  }
}

size_t AttentionRules::entry(const TensorView& table, const TestQuery& query, int key) {
  const auto& shape = table.shape;
  const int64_t matrix = query.sequence * shape[1] + query.head % shape[1];
  return (matrix * shape[2] + query.token % shape[2]) * shape[3] + key;
}

bool AttentionRules::sees(const TestQuery& query, int key) const {
  const int distance = query.position - key;
  if (causal_ && distance < 0) return false;
  if (spec_.window > 0 && -distance >= spec_.window) return false;
  if (spec_.window > 0 && distance >= spec_.window && key >= spec_.sink_tokens) return false;
  if (const auto [size, local, stride, per_head] = spec_.blocks; size > 0) {
    const int step = per_head ? std::max(1, stride / heads_) : 0;
    const bool near = query.position / size - key / size < local;
    if (!near && (key / size + query.head * step + 1) % stride != 0) return false;
  }
  return !spec_.keep || keep_[entry(mask.keep, query, key)] != 0;
}

double AttentionRules::score(const TestQuery& query, int key, double product) const {
  if (!sees(query, key)) return -INFINITY;
  const int offset = key - query.position;
  double z = spec_.soft_cap > 0 ? spec_.soft_cap * std::tanh(product / spec_.soft_cap) : product;
  if (spec_.alibi) z += slopes_[query.head] * offset;
  if (const int radius = spec_.relative_radius; radius > 0) {
    z += relative_[query.head * (2 * radius + 1) + radius + std::clamp(offset, -radius, radius)];
  }
  return spec_.bias ? z + bias_[entry(scores.bias, query, key)] : z;
}

double rounding_error(DType type, double value) {
  return unit_roundoff(type) * std::max(std::abs(value), type == DType::kF16 ? 0x1p-14 : 0.0);
}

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

}  // namespace qmill::test
