#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "qmill/recurrence.h"
#include "support/device_test.h"
#include "support/random_cases.h"
#include "support/recurrent_batch.h"

namespace qmill::test {
namespace {

using Values = std::vector<double>;

struct Heads {
  int64_t keys = 1, values = 2, key_dim = 128, value_dim = 128;
  HeadOrder order = HeadOrder::kGrouped;

  int64_t key_width() const { return keys * key_dim; }
  int64_t value_width() const { return values * value_dim; }
  int64_t key_of(int64_t head) const {
    return order == HeadOrder::kTiled ? head % keys : head / (values / keys);
  }
};

/// An empty tensor is absent.
struct Problem {
  BatchShape batch;
  Heads heads;
  Values q{}, k{}, v{}, a{}, b{}, a_log{}, dt_bias{}, z{}, norm_weight{}, state{};
  DType parameter_type = DType::kF32;
  /// On tensor cores, the error in roundings of a head's largest value. Four operands are
  /// rounded on the way to a result: the state, the residuals, the inverse and the updates.
  double roundings = 4;

  /// The heads forget over anything from one token to thousands.
  static Problem random(const BatchShape& batch, const Heads& heads, Random& random) {
    const auto tokens = [&](int64_t width) { return batch.random_tokens(random, width, 2); };
    const auto parameter = [&](int64_t size, double deviation, double mean) {
      return rounded(DType::kBF16, random.normals(size, deviation, mean));
    };
    return {batch,
            heads,
            tokens(heads.key_width()),
            tokens(heads.key_width()),
            tokens(heads.value_width()),
            tokens(heads.values),
            tokens(heads.values),
            parameter(heads.values, 2, -2),
            parameter(heads.values, 1, -2),
            tokens(heads.value_width()),
            parameter(heads.value_dim, 0.5, 1),
            batch.random_states(random, heads.value_width() * heads.key_dim)};
  }

  void drop_norm() { z = norm_weight = {}; }
};

double sum_of_squares(std::span<const double> x) {
  return std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
}

double largest(const Values& x) {
  return std::accumulate(x.begin(), x.end(), 0.0,
                         [](double m, double y) { return std::max(m, std::abs(y)); });
}

/// One head of one sequence, in float64.
struct Trajectory {
  Values outputs;   ///< [tokens, value_dim], before the norm.
  Values stored;    ///< The state after the last token that is no draft.
  double peak = 0;  ///< The largest entry that the state has had.

  Trajectory(const Problem& p, int64_t first_row, int b, int64_t head, Values s)
      : stored(s), peak(largest(s)) {
    const Heads& h = p.heads;
    for (int t = 0; t < p.batch.lengths[b]; ++t) {
      const int64_t row = first_row + t, gate = row * h.values + head;
      const auto unit = [&](const Values& all) {
        const auto start = all.begin() + (row * h.keys + h.key_of(head)) * h.key_dim;
        Values x(start, start + h.key_dim);
        const double norm = std::sqrt(sum_of_squares(x) + 1e-6);
        for (double& value : x) value /= norm;
        return x;
      };
      const Values q = unit(p.q), k = unit(p.k);
      const double dt = p.a[gate] + p.dt_bias[head];
      const double decay =
          std::exp(-std::exp(p.a_log[head]) * (dt > 40 ? dt : std::log1p(std::exp(dt))));
      const double beta = 1 / (1 + std::exp(-p.b[gate]));
      const auto recall = [&](const Values& with) {  // S^T with.
        Values sums(h.value_dim);
        for (int64_t i = 0; i < h.key_dim; ++i) {
          for (int64_t j = 0; j < h.value_dim; ++j) sums[j] += with[i] * s[i * h.value_dim + j];
        }
        return sums;
      };
      for (double& entry : s) entry *= decay;
      const Values known = recall(k);
      for (int64_t i = 0; i < h.key_dim; ++i) {
        for (int64_t j = 0; j < h.value_dim; ++j) {
          s[i * h.value_dim + j] += k[i] * beta * (p.v[gate * h.value_dim + j] - known[j]);
        }
      }
      for (const double sum : recall(q)) outputs.push_back(sum / std::sqrt(h.key_dim));
      peak = std::max(peak, largest(s));
      if (t + 1 == p.batch.kept(b)) stored = s;
    }
  }
};

/// A step never enlarges an earlier error, so in fp32 the bound is that of two dot products and of
/// one more rounding for each token.
struct Reference {
  Expected out, state;

  Reference(const Problem& p, Device device) : out{Values(p.v.size(), kUnwritten)}, state{p.state} {
    const BatchShape& batch = p.batch;
    const int64_t size = p.heads.key_dim * p.heads.value_dim;
    const std::vector<int64_t> first_rows = batch.first_rows();
    for (int b = 0; b < batch.size(); ++b) {
      const bool tensor_cores =
          device.is_cuda() && batch.dtype != DType::kF32 && batch.lengths[b] > 16;
      // The steps that invert a chunk's system are in fp16 for either type, and add as much again.
      const double rounding = std::max(unit_roundoff(batch.dtype), 2 * unit_roundoff(DType::kF16));
      const double coarse = tensor_cores ? p.roundings * rounding : 0;
      for (int64_t head = 0; head < p.heads.values && !batch.skipped(b); ++head) {
        const int64_t slot = (batch.slot(b) * p.heads.values + head) * size;
        const auto start = p.state.begin() + slot;
        const Trajectory exact(p, first_rows[b], b, head,
                               batch.resumes(b) ? Values(start, start + size) : Values(size));
        const double fine = (64 + batch.lengths[b]) * 0x1p-24 * exact.peak;
        for (int64_t i = 0; i < size; ++i) {
          state.set(slot + i, exact.stored[i], fine + coarse * exact.peak, DType::kF32);
        }
        set_outputs(p, first_rows[b], head, exact.outputs, fine + coarse * largest(exact.outputs));
      }
    }
  }

 private:
  void set_outputs(const Problem& p, int64_t row, int64_t head, std::span<const double> outputs,
                   double error) {
    const int64_t dim = p.heads.value_dim;
    for (; !outputs.empty(); outputs = outputs.subspan(dim), ++row) {
      const double rms =
          std::sqrt(sum_of_squares(outputs.first(dim)) / static_cast<double>(dim) + 1e-6);
      for (int64_t j = 0; j < dim; ++j) {
        const int64_t i = (row * p.heads.values + head) * dim + j;
        if (p.z.empty()) {
          out.set(i, outputs[j], error, p.batch.dtype);
        } else {
          const double gain = p.norm_weight[j] * p.z[i] / (1 + std::exp(-p.z[i])) / rms;
          out.set(i, outputs[j] * gain, error * (1 + std::abs(outputs[j]) / rms) * std::abs(gain),
                  p.batch.dtype);
        }
      }
    }
  }
};

class Call {
 public:
  Call(Context& ctx, const Problem& p)
      : out(ctx, p.batch.dtype, p.batch.shape(p.heads.value_width()), p.batch.placement),
        state(DeviceTensor::of(
            ctx, DType::kF32,
            {p.batch.slot_count(), p.heads.values, p.heads.key_dim, p.heads.value_dim}, p.state,
            p.batch.placement)),
        tensors(ctx, p.batch),
        ctx_(ctx) {
    const Heads& h = p.heads;
    const auto tokens = [&](const Values& v, int64_t width) {
      return tensors.add(p.batch.shape(width), v);
    };
    args = {.sequences = tensors.sequences(),
            .q = tokens(p.q, h.key_width()),
            .k = tokens(p.k, h.key_width()),
            .v = tokens(p.v, h.value_width()),
            .a = tokens(p.a, h.values),
            .b = tokens(p.b, h.values),
            .a_log = tensors.add({h.values}, p.a_log, p.parameter_type),
            .dt_bias = tensors.add({h.values}, p.dt_bias, p.parameter_type),
            .head_order = h.order,
            .z = p.norm_weight.empty() ? TensorView{} : tokens(p.z, h.value_width()),
            .norm_weight = tensors.add({h.value_dim}, p.norm_weight, p.parameter_type),
            .drafts = tensors.integers(p.batch.drafts),
            .state = state.view(),
            .out = out.view()};
  }

  void run(const GatedDeltaRuleArgs& with) {
    const GuardedBuffer workspace(ctx_, gated_delta_rule_workspace_bytes(ctx_, with));
    gated_delta_rule(ctx_, with, workspace.workspace());
  }

  /// Of a padded batch of one sequence.
  void run_tokens(int start, int count, int drafts = 0) {
    GatedDeltaRuleArgs part = args;
    part.sequences = {.resume = start > 0};
    part.drafts = tensors.integers({drafts});
    for (TensorView* view : {&part.q, &part.k, &part.v, &part.a, &part.b, &part.z, &part.out}) {
      *view = view->slice(1, start, count);
    }
    run(part);
  }

  void expect(const Problem& p) const {
    const Reference reference(p, ctx_.device());
    const auto compare = [](const char* name, const Expected& expected, const Values& actual) {
      const int64_t i = expected.first_miss(actual);
      EXPECT_EQ(i, -1) << name << " is " << actual[i] << ", not " << expected.values[i]
                       << " within " << expected.bounds[i];
    };
    compare("out", reference.out, out.download());
    compare("state", reference.state, state.download());
  }

  DeviceTensor out, state;
  BatchTensors tensors;
  GatedDeltaRuleArgs args;

 private:
  Context& ctx_;
};

class GatedDeltaRule : public DeviceTest {
 protected:
  void check(const Problem& p) {
    SCOPED_TRACE(testing::Message()
                 << p.batch << "; " << p.heads.keys << " key heads of " << p.heads.key_dim << ", "
                 << p.heads.values << " value heads of " << p.heads.value_dim);
    Call call(ctx(), p);
    call.run(call.args);
    call.expect(p);
  }

  Problem problem(const BatchShape& batch, const Heads& heads = {}) {
    return Problem::random(batch, heads, random_);
  }

  Random random_{1};
};
QMILL_TEST_ON_EVERY_DEVICE(GatedDeltaRule);

// Both gates are 1/2. The first token stores k * 2 = (1.2, 1.6). The second halves that, reads 0.8
// with its key, and adds (2.8 - 0.8) / 2 there.
TEST_P(GatedDeltaRule, GivesValuesWorkedOutFromTheFormulas) {
  Call call(ctx(), {.batch = {.lengths = {2}},
                    .heads = {1, 1, 2, 1},
                    .q = {5, 0, 1, 1},
                    .k = {3, 4, 0, 7},
                    .v = {4, 2.8},
                    .a = {1, 1},
                    .b = {0, 0},
                    .a_log = {0},
                    .dt_bias = {-1},
                    .state = Values(6)});
  call.run(call.args);
  const auto near = [](const Values& v) {
    return testing::Pointwise(testing::DoubleNear(1e-6), v);
  };
  EXPECT_THAT(call.out.download(), near({1.2 / std::sqrt(2), 1.2}));
  EXPECT_THAT(call.state.download(), near({0.6, 1.8, 0, 0, 0, 0}));
}

TEST_P(GatedDeltaRule, RandomCallsMatchReference) {
  for_random_cases(120, [&](Random& random, uint64_t) {
    BatchShape batch = BatchShape::random(random);
    const int longest = random.pick({1, 20, 150, 150});
    for (int& length : batch.lengths) length = static_cast<int>(random.integer(0, longest));
    if (random.coin()) batch.draw_drafts(random);
    const auto dim = [&] { return random.pick({7, 16, 16, 32, 32, 72, 128}); };
    const int64_t keys = random.integer(1, 2);
    const Heads heads{keys, keys * random.pick({1, 2, 3, 5}), dim(), dim(),
                      random.pick({HeadOrder::kGrouped, HeadOrder::kTiled})};
    Problem p = Problem::random(batch, heads, random);
    p.parameter_type = random.pick({DType::kF32, DType::kF16, DType::kBF16});
    if (random.coin()) p.drop_norm();
    check(p);
  });
}

TEST_P(GatedDeltaRule, WithItsConvolutionGivesTheBitsOfTwoCalls) {
  for_random_cases(80, [&](Random& random, uint64_t) {
    BatchShape batch = BatchShape::random(random);
    const int longest = random.pick({1, 1, 4, 16, 20});
    for (int& length : batch.lengths) length = static_cast<int>(random.integer(0, longest));
    if (random.coin()) batch.draw_drafts(random);
    const int64_t keys = random.pick({1, 2, 16}), width = random.pick({1, 2, 4, 4, 4, 5});
    const Heads heads{keys, keys * random.pick({1, 2, 3}), random.pick({7, 32, 128}),
                      random.pick({7, 32, 128}),
                      random.pick({HeadOrder::kGrouped, HeadOrder::kTiled})};
    const Problem p = Problem::random(batch, heads, random);
    const int64_t channels = 2 * heads.key_width() + heads.value_width();
    const Values x = batch.random_tokens(random, channels), taps = random.normals(channels * width);
    const Values bias = random.coin() ? random.normals(channels) : Values{};
    const Values past = batch.random_states(random, (width - 1) * channels);
    const bool silu = random.coin();

    const auto results = [&](bool together) {
      Call call(ctx(), p);
      const DeviceTensor qkv(ctx(), batch.dtype, batch.shape(channels), batch.placement);
      const auto state =
          DeviceTensor::of(ctx(), DType::kF32, {batch.slot_count(), width - 1, channels}, past);
      const CausalConvArgs conv{.sequences = call.args.sequences,
                                .x = call.tensors.add(batch.shape(channels), x),
                                .weight = call.tensors.add({channels, width}, taps),
                                .bias = call.tensors.add({channels}, bias),
                                .state = state.view(),
                                .out = qkv.view(),
                                .silu = silu,
                                .drafts = call.args.drafts};
      const int last = conv.out.rank - 1;
      call.args.q = conv.out.slice(last, 0, heads.key_width());
      call.args.k = conv.out.slice(last, heads.key_width(), heads.key_width());
      call.args.v = conv.out.slice(last, 2 * heads.key_width(), heads.value_width());
      if (together) {
        const GuardedBuffer workspace(ctx(), gated_delta_rule_workspace_bytes(ctx(), call.args));
        gated_delta_rule(ctx(), conv, call.args, workspace.workspace());
      } else {
        causal_conv(ctx(), conv);
        call.run(call.args);
      }
      return std::array{qkv.download(), state.download(), call.out.download(),
                        call.state.download()};
    };
    const auto apart = results(false), together = results(true);
    for (size_t i = 0; i < apart.size(); ++i)
      ASSERT_EQ(Expected{apart[i]}.first_miss(together[i]), -1)
          << "result " << i << " of " << batch;
  });
}

TEST_P(GatedDeltaRule, NoTokensAndSeventyThousandMatchReference) {
  for (BatchShape batch : BatchShape::extremes()) {
    batch.dtype = DType::kBF16;
    check(problem(batch, batch.size() > 2 ? Heads{1, 1, 2, 2} : Heads{1, 1, 8, 8}));
  }
}

TEST_P(GatedDeltaRule, LengthsAroundChunkEdgesMatchReference) {
  for (const bool packed : {false, true}) {
    Problem p = problem({.lengths = {63, 64, 0, 65, 16, 17, 1, 128, 129, 200},
                         .packed = packed,
                         .resumed = {0, 1, 1, 0, 1, 1, 1, 0, 1, 1},
                         .dtype = packed ? DType::kBF16 : DType::kF16});
    check(p);
    p.drop_norm();
    check(p);
  }
}

TEST_P(GatedDeltaRule, ManyPromptsAmongDecodingStepsMatchReference) {
  BatchShape batch{.lengths = std::vector(300, 1),
                   .packed = true,
                   .resumed = std::vector(300, 1),
                   .dtype = DType::kBF16};
  for (int b = 0; b < batch.size(); b += 3) batch.lengths[b] = 17 + b / 4;
  check(problem(batch, {2, 6, 16, 16}));
}

TEST_P(GatedDeltaRule, NoDecayAndTotalDecayMatchReference) {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    Problem p = problem({.lengths = {300, 3}, .resumed = {1, 1}, .dtype = dtype}, {1, 4});
    p.a_log = {-20, 0, 0, 10};
    p.dt_bias = {0, 80, -30, 1e4};
    check(p);
    // Tokens that erase the state, among tokens that keep all of it.
    for (double& a : p.a) a = random_.integer(0, 9) == 0 ? 8192 : a;
    for (double& b : p.b) b = random_.pick({b, b, 8192.0, -8192.0});
    p.drop_norm();
    check(p);
  }
}

TEST_P(GatedDeltaRule, OneKeyRepeated4096TimesMatchesReference) {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    Problem p = problem({.lengths = {4096}, .dtype = dtype}, {1, 3, 128, 16});
    for (size_t i = 128; i < p.k.size(); ++i) p.k[i] = p.k[i - 128];
    p.q = p.k;
    p.a_log = {-20, -20, -20};
    for (size_t i = 0; i < p.b.size(); i += 3) p.b[i] = 16, p.b[i + 1] = -4;
    p.drop_norm();
    p.roundings = 8;  // The random errors of a chunk's 64 updates all lie along the key.
    check(p);
  }
}

TEST_P(GatedDeltaRule, ZeroKeysAndLargeValuesStayInRange) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    Problem p = problem({.lengths = {100}, .dtype = dtype});
    for (double& v : p.v) v *= dtype == DType::kF16 ? 0x1p12 : 0x1p40;
    std::fill_n(p.k.begin() + 1280, 1280, 0);
    std::fill_n(p.q.begin() + 1920, 1280, 0);
    check(p);
  }
}

TEST_P(GatedDeltaRule, StatesAndKeysOfAnySizeKeepThePrecisionOfFp16) {
  for (const double size : {0x1p-40, 1.0, 0x1p40}) {
    Problem p = problem({.lengths = {200}, .resumed = {1}, .dtype = DType::kF16});
    for (double& entry : p.state) entry *= size;
    for (auto key = p.k.begin(); key != p.k.end(); key += 128) {
      const double gain = random_.pick({0x1p-14, 1.0, 0x1p12});
      std::for_each_n(key, 128, [&](double& entry) { entry *= gain; });
    }
    p.k = rounded(DType::kF16, p.k);
    std::fill_n(p.v.begin() + 16384, 16384, 0);  // All of the second chunk.
    check(p);
  }
}

TEST_P(GatedDeltaRule, RejectedDraftsLeaveNoTrace) {
  const Problem p = problem({.lengths = {150}, .dtype = DType::kBF16});
  Call call(ctx(), p);
  // Each call ends with drafts, and the next starts at the first of them.
  call.run_tokens(0, 80, 7);
  for (int start = 73; start < 100; start += 3) call.run_tokens(start, 8, 5);
  const Values before = call.state.download();
  call.run_tokens(100, 40, 40);
  EXPECT_TRUE(call.state.download() == before);
  call.run_tokens(100, 50);
  call.expect(p);
}

TEST_P(GatedDeltaRule, GraphReplaysGiveTheSameBits) {
  const Problem p = problem({.lengths = {1, 500, 70}, .packed = true, .dtype = DType::kBF16});
  Call call(ctx(), p);
  const GuardedBuffer workspace(ctx(), gated_delta_rule_workspace_bytes(ctx(), call.args));
  const Graph graph(ctx(), [&] { gated_delta_rule(ctx(), call.args, workspace.workspace()); });
  graph.replay(ctx());
  call.expect(p);
  const Values out = call.out.download(), state = call.state.download();
  for (int replay = 0; replay < 3; ++replay) {
    graph.replay(ctx());
    EXPECT_TRUE(call.out.download() == out && call.state.download() == state);
  }
}

TEST_P(GatedDeltaRule, BadEndsAndDraftsAreRefusedOrStayWithinTheTensors) {
  Call call(ctx(),
            problem({.lengths = {100, 100, 100, 100}, .packed = true, .dtype = DType::kBF16}));
  const auto run = [&](const GatedDeltaRuleArgs& args, const char* words) {
    if (device().is_cuda()) {
      call.run(args);  // The tensors check their guards.
    } else {
      EXPECT_THAT([&] { call.run(args); }, Rejects(words));
    }
  };
  for (const std::vector<int>& bad : {std::vector{400, 0, 400, 0}, {-5, 5000, 10, 300}}) {
    GatedDeltaRuleArgs args = call.args;
    args.drafts = call.tensors.integers(bad);
    run(args, "drafts[0]");
    std::swap(args.drafts, args.sequences.ends);
    args.drafts = {};
    run(args, "ends[");
  }
}

TEST_P(GatedDeltaRule, BadArgumentsAreNamed) {
  using Args = GatedDeltaRuleArgs;
  Call call(ctx(), problem({.lengths = {5, 5}}, {3, 3, 8, 4}));
  const auto rejects = [&](const char* words, const auto& change) {
    Args args = call.args;
    change(args);
    EXPECT_THAT([&] { call.run(args); }, Rejects(words));
  };
  rejects("z and norm_weight, or neither", [](Args& a) { a.z = {}; });
  rejects("divides the 3 value heads", [](Args& a) { a.q = a.q.slice(2, 0, 16); });
  rejects("heads of 8", [](Args& a) { a.q = {}; });
  rejects("k is f32[2, 5, 8]", [](Args& a) { a.k = a.k.slice(2, 0, 8); });
  rejects("state has 2 heads of 4", [](Args& a) { a.state = a.state.slice(1, 0, 2); });
  rejects("from 1 to 128", [](Args& a) {
    a.state = TensorView::contiguous(a.state.data, DType::kF32, a.state.device, {1, 1, 129, 1});
  });
  rejects("b is f16", [](Args& a) { a.b.dtype = DType::kF16; });
  rejects("a_log is f32[4]", [](Args& a) { a.a_log = a.norm_weight; });
  rejects("norm_eps is -1", [](Args& a) { a.norm_eps = -1; });
  rejects("out overlaps v", [](Args& a) { a.out = a.v; });
}

}  // namespace
}  // namespace qmill::test
