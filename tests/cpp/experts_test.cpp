#include "qmill/experts.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <optional>

#include "base/integer.h"
#include "base/require.h"
#include "plan/matmul_wgmma.h"
#include "support/device_test.h"
#include "support/device_weight.h"
#include "support/gpus.h"
#include "support/matmul_problem.h"
#include "support/random_cases.h"
#include "support/reference_decode.h"

namespace qmill::test {
namespace {

/// Experts that own their buffer, between guards.
class DeviceExperts {
 public:
  /// `pack(e, weight)` fills an expert.
  template <class Pack>
  DeviceExperts(Context& ctx, WeightShape shape, int64_t cols, int64_t count, Pack pack)
      : experts_{{shape.format, shape.rows, cols, ctx.device()}, count},
        buffer_(ctx, packed_bytes(experts_)) {
    experts_.first.data = buffer_.data();
    synchronize(ctx);
    for (int64_t e = 0; e < count; ++e) pack(e, experts_[e]);
  }

  const ExpertWeights& experts() const { return experts_; }

 private:
  ExpertWeights experts_;
  GuardedBuffer buffer_;
};

std::vector<double> random_ids(Random& random, int64_t count, int64_t low, int64_t high) {
  std::vector<double> ids(count);
  for (double& id : ids) id = static_cast<double>(random.integer(low, high));
  return ids;
}

struct ExpertCase {
  MatmulCase product;  ///< Of each expert. Its `tokens` are the call's.
  int64_t experts = 8;
  int64_t used = 2;
  int64_t inputs = 1;
  std::vector<double> ids{};  ///< Random by default, with some outside the range.
  int repeats = 1;            ///< Further calls, which must give the same bits.
  Precision precision = Precision::k16Bit;
};

class Experts : public DeviceTest {
 protected:
  /// Each expert is a `MatmulProblem` of its own, with the same activations as the others.
  void check(const ExpertCase& c) {
    check_path(c, MatmulPath::kAuto);
    if (device().is_cuda()) check_path(c, MatmulPath::kInt8);
  }

  void check_path(const ExpertCase& c, MatmulPath path) {
    SCOPED_TRACE(concat(c.product, ", ", c.used, " of ", c.experts, ", ", c.inputs, " inputs"));
    const MatmulCase& spec = c.product;
    const int64_t slots = spec.tokens * c.used;
    MatmulCase all_rows = spec;
    all_rows.tokens *= c.inputs;
    const MatmulProblem shared(all_rows);
    std::vector<MatmulProblem> problems;
    for (int64_t e = 0; e < c.experts; ++e) {
      MatmulCase own = spec;
      own.tokens = 0;
      own.seed += 1000 * (e + 1);
      problems.emplace_back(own).distinct_x = shared.distinct_x;
      problems.back().norm_weight = shared.norm_weight;
    }
    Random random(spec.seed);
    const std::vector<double> ids =
        c.ids.empty() ? random_ids(random, slots, -1, c.experts) : c.ids;

    const DeviceExperts w(ctx(), spec.weights[0], spec.cols, c.experts,
                          [&](int64_t e, const Weight& own) { problems[e].pack(ctx(), 0, own); });
    const auto x = DeviceTensor::of(ctx(), spec.x_type, {spec.tokens, c.inputs, spec.cols},
                                    shared.x(), spec.x_placement);
    const auto chosen = DeviceTensor::of(ctx(), DType::kI32, {spec.tokens, c.used}, ids, {1, 1});
    const auto norm =
        DeviceTensor::of(ctx(), DType::kF32, {std::ssize(shared.norm_weight)}, shared.norm_weight);
    const DeviceTensor y(ctx(), spec.y_type, {spec.tokens, c.used, spec.outputs()},
                         spec.y_placement);
    const ExpertMatmulArgs args{x.view(),
                                w.experts(),
                                chosen.view(),
                                y.view(),
                                spec.norm ? norm.view() : TensorView{},
                                spec.norm_eps,
                                spec.gate,
                                path,
                                c.precision};
    const std::string plan = describe_expert_matmul(ctx(), args);
    const GuardedBuffer workspace(ctx(), expert_matmul_workspace_bytes(ctx(), args));
    expert_matmul(ctx(), args, workspace.workspace());
    const std::vector<double> got = y.download();

    std::vector<std::vector<double>> outputs(c.experts);
    for (int64_t slot = 0; slot < slots; ++slot) {
      const auto row = std::span(got).subspan(slot * spec.outputs(), spec.outputs());
      const auto e = static_cast<int64_t>(ids[slot]);
      if (e < 0 || e >= c.experts) {
        ASSERT_EQ(std::ranges::count(row, 0), spec.outputs()) << "slot " << slot;
        continue;
      }
      ++problems[e].spec.tokens;
      problems[e].token_sources.push_back(
          shared.token_sources[slot / c.used * c.inputs + slot % c.inputs]);
      outputs[e].insert(outputs[e].end(), row.begin(), row.end());
    }
    for (int64_t e = 0; e < c.experts; ++e) {
      if (outputs[e].empty()) continue;
      ASSERT_TRUE(matches_reference(problems[e], {device(), plan}, outputs[e]))
          << "expert " << e << ", " << plan;
    }
    for (int call = 0; call < c.repeats; ++call) {
      expert_matmul(ctx(), args, workspace.workspace());
      ASSERT_TRUE(y.download() == got) << "a later call gave other bits";
    }
  }
};
QMILL_TEST_ON_EVERY_DEVICE(Experts);

TEST_P(Experts, EveryFormatMatchesReference) {
  for (const Format format : all_formats()) {
    for (const int64_t tokens : {1, 90}) {
      ExpertCase c{{.weights = {{format, 70}}, .tokens = tokens, .cols = 512}, 3};
      if (tokens == 1) c.ids = {2, 0};
      check(c);
    }
  }
}

TEST_P(Experts, EightBitOperandsMatchReference) {
  for (const Format format : {Format::kF8_E4M3, Format::kF8_E4M3_128, Format::kI8}) {
    for (const int64_t tokens : {150, 900}) {
      check({.product =
                 {.weights = {{format, 258}}, .tokens = tokens, .cols = 768, .norm = tokens == 150},
             .experts = 4,
             .precision = Precision::kNative});
    }
  }
}

TEST_P(Experts, RandomCasesMatchReference) {
  for_random_cases(40, [&](Random& random, uint64_t seed) {
    const FormatInfo& format = formats()[random.bits() % formats().size()];
    const int64_t used = random.pick({1, 2, 4, 6});
    check({{.weights = {{format.format, random.pick({2, 34, 128, 258})}},
            .tokens = random.pick({1, 2, 7, 16, 33, 150}),
            .cols = round_up(random.pick({40, 256, 600}), format.block_values),
            .x_type = random_float_type(random),
            .y_type = random_float_type(random),
            .norm = random.coin(),
            .gate = random.pick({Activation::kNone, Activation::kSilu, Activation::kGeluTanh}),
            .x_placement = random_placement(random),
            .y_placement = random_placement(random),
            .seed = seed},
           random.pick({1, 3, 20}),
           used,
           random.pick<int64_t>({1, used, used % 2 == 0 ? 2 : 1})});
  });
}

TEST_P(Experts, AThousandCallsGiveTheSameBits) {
  check({.product = {.weights = {{Format::kQ4_K, 64}}, .cols = 4096},
         .ids = {5, 2},
         .repeats = 1000});
}

TEST_P(Experts, AnyRoutingWritesEveryOutput) {
  for (const int64_t tokens : {0, 1, 64, 300}) {
    for (const auto& [first, second] : {std::pair{3, 3}, {-1, 2}, {8, 2}, {INT32_MIN, INT32_MAX}}) {
      std::vector<double> ids;
      for (int64_t t = 0; t < tokens; ++t) ids.insert(ids.end(), {1.0 * first, 1.0 * second});
      check({.product = {.weights = {{Format::kQ4_0, 33}}, .tokens = tokens, .cols = 160},
             .ids = ids});
    }
  }
}

TEST_P(Experts, ManySlotsMatchReference) {
  check({{.weights = {{Format::kQ8_0, 8}}, .tokens = 8800, .cols = 32}, 128, 8});
}

// Wide tiles are multiplied only as far as they have tokens, and listed by that width.
TEST_P(Experts, CountsAroundEachWidthMatchReference) {
  const std::vector<int> wide = {0, 1, 64, 65, 128, 129, 192, 193, 256, 257, 330, 385, 449, 512};
  for (const auto& [counts, tile_tokens] :
       {std::pair{wide, 256}, {{1, 64, 65, 128, 129, 200}, 128}}) {
    std::vector<double> ids;
    for (size_t expert = 0; expert < counts.size(); ++expert)
      ids.insert(ids.end(), counts[expert], static_cast<double>(expert));
    Random random(1);
    for (int64_t i = std::ssize(ids) - 1; i > 0; --i) std::swap(ids[i], ids[random.integer(0, i)]);
    for (const WeightShape weight : {WeightShape{Format::kQ4_K, 256}, {Format::kIQ2_XS, 40}}) {
      const Weight first{weight.format, weight.rows, 768, Device::cuda()};
      const MatmulShape shape{
          std::ssize(ids), first.cols, {&first, 1}, static_cast<int>(counts.size())};
      ASSERT_EQ(plan_wgmma(shape, kH100).tile_tokens, tile_tokens);
      check({.product = {.weights = {weight}, .tokens = shape.tokens, .cols = shape.cols},
             .experts = shape.experts,
             .used = 1,
             .ids = ids});
    }
  }
}

TEST_P(Experts, LargeActivationsStayFinite) {
  for (const int64_t tokens : {1, 64}) {
    check({{.weights = {{Format::kQ4_K, 64}},
            .tokens = tokens,
            .x_type = DType::kF32,
            .edit_x = [](int64_t, std::span<double> x) { std::fill_n(x.begin(), 32, 1e5); }},
           2,
           8});
  }
}

class ExpertFeedForward : public DeviceTest {
 protected:
  TensorView upload(const char* name, DType type, const std::vector<int64_t>& shape,
                    const std::vector<double>& values) {
    auto tensor = DeviceTensor::of(ctx(), type, shape, values, {.row_gap = 1});
    return tensors_.emplace(name, std::move(tensor)).first->second.view();
  }

  TensorView random_bias(const char* name, const ExpertWeights& experts) {
    const int64_t rows = experts.first.rows;
    return upload(name, DType::kF32, {experts_, rows}, random_.normals(experts_ * rows));
  }

  /// Makes the operands, and `args_` for updating x in place.
  void prepare(int64_t tokens, int64_t hidden, int64_t width = 96) {
    const auto make = [&](std::optional<DeviceExperts>& experts, int64_t rows, int64_t cols) {
      std::vector<std::vector<double>> values;
      const auto pack = [&](int64_t /*expert*/, const Weight& weight) {
        auto blocks = random_blocks(Format::kF16, rows, cols, random_, 1 / std::sqrt(cols));
        values.push_back(reference_decode(Format::kF16, blocks).values);
        pack_weight(ctx(), blocks, weight);
      };
      experts.emplace(ctx(), WeightShape{Format::kF16, rows}, cols, experts_, pack);
      return values;
    };
    gate_up_values_ = make(gate_up_, 2 * width, hidden);
    down_values_ = make(down_, hidden, width);
    tensors_.clear();
    const int64_t slots = tokens * used_;
    args_ = {
        .x = upload("x", DType::kF32, {tokens, hidden}, random_.normals(tokens * hidden, 0.1)),
        .gate_up = gate_up_->experts(),
        .down = down_->experts(),
        .weights = upload("weights", DType::kF32, {tokens, used_}, random_.normals(slots)),
        .ids = upload("ids", DType::kI32, {tokens, used_}, random_ids(random_, slots, 0, experts_)),
        .norm_weight = upload("norm", DType::kF32, {hidden}, random_.normals(hidden, 0.3, 1)),
        .accumulate = true};
    args_.y = args_.x;
  }

  double gated(double gate, double up) const {
    if (args_.gate == Activation::kGeluTanh) {
      const double inner = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3));
      return gate * (1 + std::tanh(inner)) / 2 * up;
    }
    const double limit = args_.swiglu.limit;
    gate = std::min(gate, limit);
    up = std::clamp(up, -limit, limit) + args_.swiglu.beta;
    return gate / (1 + std::exp(-args_.swiglu.alpha * gate)) * up;
  }

  std::vector<double> reference() const {
    const auto get = [&](const char* name) { return tensors_.at(name).download(); };
    const auto x = get("x"), norm = get("norm"), weights = get("weights"), ids = get("ids");
    const size_t hidden = norm.size(), width = args_.down.first.cols;
    const auto bias = [&](const char* name, size_t rows) {
      return tensors_.contains(name) ? get(name) : std::vector<double>(experts_ * rows);
    };
    const auto up_bias = bias("gate_up_bias", 2 * width), down_bias = bias("down_bias", hidden);
    std::vector<double> y = args_.accumulate ? x : std::vector<double>(x.size());
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      if (ids[slot] == experts_) continue;
      const auto e = static_cast<size_t>(ids[slot]);
      const size_t row = slot / used_ * hidden;
      double squares = 0;
      for (size_t k = 0; k < hidden; ++k) squares += x[row + k] * x[row + k];
      const double rms = std::sqrt(squares / hidden + args_.norm_eps);
      for (size_t n = 0; n < hidden; ++n) y[row + n] += weights[slot] * down_bias[e * hidden + n];
      for (size_t i = 0; i < width; ++i) {
        double gate = up_bias[2 * (e * width + i)], up = up_bias[2 * (e * width + i) + 1];
        for (size_t k = 0; k < hidden; ++k) {
          gate += gate_up_values_[e][2 * i * hidden + k] * x[row + k] * norm[k] / rms;
          up += gate_up_values_[e][(2 * i + 1) * hidden + k] * x[row + k] * norm[k] / rms;
        }
        const double h = weights[slot] * gated(gate, up);
        for (size_t n = 0; n < hidden; ++n) y[row + n] += h * down_values_[e][n * width + i];
      }
    }
    return y;
  }

  /// Captures the op, and replays it with other ids.
  void check_in_a_graph() {
    const int64_t tokens = args_.x.shape[0];
    const GuardedBuffer workspace(ctx(), expert_feed_forward_workspace_bytes(ctx(), args_));
    const Graph graph(ctx(), [&] { expert_feed_forward(ctx(), args_, workspace.workspace()); });
    const std::vector<double> ids = random_ids(random_, tokens * used_, 0, experts_);
    std::vector<double> weights = tensors_.at("weights").download();
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      if (ids[slot] == experts_) weights[slot] = NAN;  // It has no expert.
    }
    tensors_.at("ids").upload(ids);
    tensors_.at("weights").upload(weights);
    const std::vector<double> wanted = reference();
    graph.replay(ctx());
    check_result(wanted);
  }

  void check_result(const std::vector<double>& wanted) {
    const int64_t tokens = args_.x.shape[0], hidden = args_.x.shape[1];
    const std::vector<double> got = tensors_.at("x").download();
    for (int64_t row = 0; row < tokens * hidden; row += hidden) {
      double errors = 0, values = 0;
      for (int64_t i = row; i < row + hidden; ++i) {
        errors += std::pow(got[i] - wanted[i], 2);
        values += std::pow(wanted[i], 2);
      }
      // Gate, up and down: three products, with inputs that a GPU rounds to fp16.
      const double allowed = device().is_cuda() ? 3 * 0x1p-11 : 0x1p-18;
      ASSERT_LE(std::sqrt(errors), allowed * std::sqrt(values)) << tokens << " x " << hidden;
    }
  }

  int64_t experts_ = 5, used_ = 3;
  Random random_{1};
  std::optional<DeviceExperts> gate_up_, down_;
  std::vector<std::vector<double>> gate_up_values_, down_values_;
  std::map<std::string, DeviceTensor> tensors_;
  ExpertFeedForwardArgs args_;
};
QMILL_TEST_ON_EVERY_DEVICE(ExpertFeedForward);

TEST_P(ExpertFeedForward, MatchesReferenceInAGraphWithOtherIds) {
  for (const int64_t tokens : {0, 1, 5, 130}) {
    for (const int64_t hidden : {64, 301}) {
      prepare(tokens, hidden);
      args_.accumulate = random_.coin();
      check_in_a_graph();
    }
  }
}

TEST_P(ExpertFeedForward, RandomBiasesAndClampsMatchReference) {
  for_random_cases(40, [&](Random& random, uint64_t) {
    random_ = Random(random.bits());
    prepare(random.pick({0, 1, 1, 5, 70}), random.pick({64, 301}), random.pick({96, 97, 200}));
    args_.accumulate = random.coin();
    if (random.coin()) args_.gate_up_bias = random_bias("gate_up_bias", args_.gate_up);
    if (random.coin()) args_.down_bias = random_bias("down_bias", args_.down);
    args_.swiglu = random.pick({Swiglu{}, Swiglu{1.702F, 1, 1.5F}, Swiglu{.limit = 1}});
    if (args_.swiglu == Swiglu{} && random.coin()) args_.gate = Activation::kGeluTanh;
    check_in_a_graph();
  });
}

TEST_P(ExpertFeedForward, RoutesAsRouteDoes) {
  for_random_cases(40, [&](Random& random, uint64_t) {
    random_ = Random(random.bits());
    experts_ = random.pick({4, 32, 128, 129, 257, 513, 600});
    used_ = std::min<int64_t>(random.pick({2, 4, 8, 9, 11, 32, 33}), experts_);
    const int64_t tokens = random.pick({1, 1, 2, 7, 16, 30});
    const bool few = experts_ <= 32;
    prepare(tokens, few ? random.pick({301, 2200}) : 40, few ? random.pick({24, 300}) : 24);
    if (random.coin()) args_.gate_up_bias = random_bias("gate_up_bias", args_.gate_up);
    if (random.coin()) args_.down_bias = random_bias("down_bias", args_.down);
    const auto logits = [&] {  // Whole numbers give ties.
      std::vector<double> values = random_.normals(tokens * experts_, 3);
      for (double& value : values) value = std::round(value);
      return values;
    };
    RouteArgs choice{.logits = upload("logits", random.pick({DType::kF32, DType::kBF16}),
                                      {tokens, experts_}, logits()),
                     .weights = args_.weights,
                     .ids = args_.ids,
                     .score = random.pick({RouteScore::kSoftmax, RouteScore::kSigmoid}),
                     .renormalize = random.coin(),
                     .shared = random.coin()};
    if (random.coin())
      choice.bias = upload("bias", DType::kF32, {experts_}, random_.normals(experts_));
    if (random.coin())
      choice.scales = upload("scales", DType::kF32, {experts_}, random_.normals(experts_));
    const GuardedBuffer workspace(ctx(), expert_feed_forward_workspace_bytes(ctx(), args_));
    const Graph graph(ctx(),
                      [&] { expert_feed_forward(ctx(), choice, args_, workspace.workspace()); });
    tensors_.at("logits").upload(logits());
    route(ctx(), choice);
    const std::vector<double> wanted = reference();
    const auto ids = tensors_.at("ids").download(), weights = tensors_.at("weights").download();
    tensors_.at("ids").upload(std::vector<double>(ids.size(), -1));
    tensors_.at("weights").upload(std::vector<double>(ids.size(), NAN));
    graph.replay(ctx());
    ASSERT_EQ(tensors_.at("ids").download(), ids);
    ASSERT_EQ(tensors_.at("weights").download(), weights);
    check_result(wanted);
  });
}

TEST_P(ExpertFeedForward, RefusesARouteThatIsNotItsOwn) {
  prepare(2, 64);
  const GuardedBuffer workspace(ctx(), expert_feed_forward_workspace_bytes(ctx(), args_));
  RouteArgs choice{upload("logits", DType::kF32, {2, experts_ + 1}, random_.normals(12)),
                   args_.weights, args_.ids};
  const auto call = [&] { expert_feed_forward(ctx(), choice, args_, workspace.workspace()); };
  EXPECT_THAT(call, Rejects("a column for each of the 5 experts"));
  choice.weights = upload("others", DType::kF32, {2, used_}, random_.normals(6));
  EXPECT_THAT(call, Rejects("the tensors that the route gives"));
}

TEST_P(ExpertFeedForward, NamesAWrongArgumentAndWritesNothing) {
  prepare(2, 64);
  const std::vector<double> before = tensors_.at("x").download();
  const GuardedBuffer workspace(ctx(), expert_feed_forward_workspace_bytes(ctx(), args_));
  ExpertFeedForwardArgs bad = args_;
  const auto refused = [&](const char* words) {
    EXPECT_THAT([&] { expert_feed_forward(ctx(), bad, workspace.workspace()); }, Rejects(words));
    bad = args_;
  };
  bad.down.count = 4;
  refused("gate_up has 5 experts and down has 4");
  bad.down = bad.gate_up;
  refused("gate_up has 192 rows, and must have two for each of down's 64 columns");
  bad.gate = Activation::kNone;
  refused("gate must be an activation");
  bad.weights = bad.ids;
  refused("weights is i32[2, 3]");
  bad.ids = bad.ids.slice(0, 0, 1);
  refused("ids is i32[1, 3]");
  bad.norm_weight.data = nullptr;
  refused("norm_weight has no data");
  bad.norm_eps = -1;
  refused("norm_eps is -1");
  bad.gate_up_bias = bad.x;
  refused("gate_up_bias is f32[2, 64]");
  bad.down_bias = bad.x;
  refused("down_bias is f32[2, 64]");
  bad.swiglu.alpha = 0;
  refused("alpha is 0");
  bad.swiglu.beta = INFINITY;
  refused("beta is inf");
  bad.swiglu.limit = NAN;
  refused("limit is nan");
  bad.swiglu.limit = 7;
  bad.gate = Activation::kGeluTanh;
  refused("need the SiLU activation");
  EXPECT_THAT(
      [&] {
        expert_feed_forward(ctx(), args_, {workspace.data(), workspace.bytes() - 1});
      },
      Rejects("the workspace has"));
  EXPECT_THAT([&] { args_.down[experts_]; }, Rejects("no expert 5 among 5"));
  EXPECT_EQ(tensors_.at("x").download(), before);
}

TEST_P(Experts, NamesInputsThatDoNotDivideTheSlots) {
  EXPECT_THAT(
      [&] {
        check({{.weights = {{Format::kF16, 4}}}, 2, 3, 2});
      },
      Rejects("x has 2 inputs for each token, which must divide the 3 of ids"));
}

}  // namespace
}  // namespace qmill::test
