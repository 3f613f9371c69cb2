#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <optional>

#include "base/integer.h"
#include "formats/list.h"
#include "plan/mixture.h"
#include "qmill/experts.h"
#include "support/device_experts.h"
#include "support/gpus.h"
#include "support/random_cases.h"
#include "support/reference_decode.h"

namespace qmill::test {
namespace {

Format random_format(Random& random) { return formats()[random.bits() % formats().size()].format; }

class ExpertFeedForward : public DeviceTest {
 protected:
  TensorView upload(const char* name, DType type, const std::vector<int64_t>& shape,
                    const std::vector<double>& values) {
    auto tensor = DeviceTensor::of(ctx(), type, shape, values, {.row_gap = row_gap_});
    return tensors_.emplace(name, std::move(tensor)).first->second.view();
  }

  TensorView random_bias(const char* name, const ExpertWeights& experts) {
    const int64_t rows = experts.first.rows;
    return upload(name, DType::kF32, {experts_, rows}, random_.normals(experts_ * rows));
  }

  /// Makes the operands, and `args_` for updating x in place.
  void prepare(int64_t tokens, int64_t hidden, int64_t width = 96) {
    const auto make = [&](std::optional<DeviceExperts>& experts, Format format, int64_t rows,
                          int64_t cols) {
      std::vector<std::vector<double>> values;
      const auto pack = [&](int64_t /*expert*/, const Weight& weight) {
        auto blocks = random_blocks(format, rows, cols, random_, 1 / std::sqrt(cols));
        values.push_back(reference_decode(format, blocks).values);
        pack_weight(ctx(), blocks, weight);
      };
      experts.emplace(ctx(), WeightShape{format, rows}, cols, experts_, pack);
      return values;
    };
    gate_up_values_ = make(gate_up_, gate_up_format_, 2 * width, hidden);
    down_values_ = make(down_, down_format_, hidden, width);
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

  /// Captures the op with a random kind of route, and replays it with other logits.
  void check_with_a_route(Random& random) {
    const int64_t tokens = args_.x.shape[0];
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
      // Gate, up and down: three products, with inputs that a GPU rounds to fp16. So it does a
      // quantized weight's scale, its offset and their result.
      const int roundings = gate_up_format_ == Format::kF16 && down_format_ == Format::kF16 ? 1 : 4;
      // h and the experts' outputs are one more rounding each.
      const double narrowed = args_.bf16_intermediates ? 2 * 0x1p-8 : 0;
      const double allowed = device().is_cuda() ? 3 * roundings * 0x1p-11 + narrowed : 0x1p-18;
      ASSERT_LE(std::sqrt(errors), allowed * std::sqrt(values)) << tokens << " x " << hidden;
    }
  }

  int64_t experts_ = 5, used_ = 3, row_gap_ = 1;
  Format gate_up_format_ = Format::kF16, down_format_ = Format::kF16;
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

TEST_P(ExpertFeedForward, RandomBf16IntermediatesMatchReference) {
  experts_ = 3;
  for_random_cases(12, [&](Random& random, uint64_t) {
    random_ = Random(random.bits());
    row_gap_ = random.pick({0, 1});
    // 700 tokens have more slots than the mixture kernel takes.
    prepare(random.pick({1, 700, 700}), random.pick({64, 72, 301}), random.pick({96, 97}));
    args_.bf16_intermediates = true;
    args_.accumulate = random.coin();
    // Among so many tokens, weights of either sign would cancel two uses of one expert.
    tensors_.at("weights").upload(random_.normals(args_.weights.elements(), 0.1, 1));
    if (random.coin()) args_.gate_up_bias = random_bias("gate_up_bias", args_.gate_up);
    if (random.coin()) args_.down_bias = random_bias("down_bias", args_.down);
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
    check_with_a_route(random);
  });
}

/// Batches of quantized experts, which Hopper takes through one persistent kernel. Other devices
/// round their activations to 8 bits.
class ExpertMixture : public ExpertFeedForward {
 protected:
  void SetUp() override {
    ExpertFeedForward::SetUp();
    if (!IsSkipped() && !on_hopper()) GTEST_SKIP() << "needs Hopper";
  }

  bool takes_one_kernel() const {
    const MixtureShape shape{args_.x.shape[0], used_, experts_, args_.gate_up.first,
                             args_.down.first};
    return plan_mixture(shape, kH100).has_value();
  }
};
QMILL_TEST_ON_EVERY_DEVICE(ExpertMixture);

TEST_P(ExpertMixture, MoreTokensThanItTakesMayHaveBf16Intermediates) {
  gate_up_format_ = Format::kQ4_K;
  down_format_ = Format::kQ8_0;
  row_gap_ = 0;
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    prepare(700, 256, 64);
    ASSERT_FALSE(takes_one_kernel());
    const std::vector<double> x = tensors_.extract("x").mapped().download();
    args_.x = args_.y = upload("x", type, {700, 256}, x);
    args_.bf16_intermediates = true;
    check_in_a_graph();
  }
}

TEST_P(ExpertMixture, EveryFormatMatchesReference) {
  for (const FormatInfo& format : formats()) {
    SCOPED_TRACE(format.name);
    gate_up_format_ = down_format_ = format.format;
    prepare(19, 512, 256);
    ASSERT_TRUE(takes_one_kernel() || is_dense(format.format));
    check_in_a_graph();
  }
}

TEST_P(ExpertMixture, RandomCasesMatchReference) {
  for_random_cases(40, [&](Random& random, uint64_t) {
    random_ = Random(random.bits());
    gate_up_format_ = random.pick({Format::kQ4_K, Format::kQ8_0, Format::kIQ2_XS, Format::kMXFP4});
    down_format_ = random.pick({Format::kQ6_K, Format::kQ5_0, Format::kIQ4_NL, Format::kIQ3_S});
    experts_ = random.pick({3, 9, 40});
    used_ = std::min<int64_t>(random.pick({2, 4, 9}), experts_);
    row_gap_ = random.pick({0, 1, 8});
    const bool few = experts_ < 10;
    prepare(
        experts_ / used_ + random.pick({1, 7, 30}),
        round_up(few ? random.pick({32, 288, 1300}) : 32,
                 format_info(gate_up_format_).block_values),
        round_up(few ? random.pick({32, 160, 544}) : 32, format_info(down_format_).block_values));
    args_.accumulate = random.coin();
    if (random.coin()) args_.gate_up_bias = random_bias("gate_up_bias", args_.gate_up);
    if (random.coin()) args_.down_bias = random_bias("down_bias", args_.down);
    args_.swiglu = random.pick({Swiglu{}, Swiglu{1.702F, 1, 1.5F}});
    if (args_.swiglu == Swiglu{} && random.coin()) args_.gate = Activation::kGeluTanh;
    ASSERT_TRUE(takes_one_kernel());
    random.coin() ? check_in_a_graph() : check_with_a_route(random);
  });
}

TEST_P(ExpertMixture, AnyIdsGiveTheSameBitsInEveryCall) {
  gate_up_format_ = down_format_ = Format::kQ4_0;
  experts_ = 150;
  used_ = 8;
  for (const auto& [low, high] : {std::pair{0, 150}, {7, 7}, {150, 150}}) {
    prepare(100, 320, 32);
    ASSERT_TRUE(takes_one_kernel());
    tensors_.at("ids").upload(random_ids(random_, 100 * used_, low, high));
    const std::vector<double> x = tensors_.at("x").download(), wanted = reference();
    const GuardedBuffer workspace(ctx(), expert_feed_forward_workspace_bytes(ctx(), args_));
    expert_feed_forward(ctx(), args_, workspace.workspace());
    check_result(wanted);
    const std::vector<double> first = tensors_.at("x").download();
    for (int call = 0; call < 100; ++call) {
      tensors_.at("x").upload(x);
      expert_feed_forward(ctx(), args_, workspace.workspace());
      ASSERT_TRUE(tensors_.at("x").download() == first) << "a later call gave other bits";
    }
  }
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

TEST(MixturePlan, FitsItsPartsIntoABlockAndServesFewerTokensWithLessWorkspace) {
  int planned = 0;
  for_random_cases(400, [&](Random& random, uint64_t) {
    const int64_t hidden = 256 * random.integer(1, 20), width = 256 * random.integer(1, 12);
    const MixtureShape shape{random.integer(1, 300),
                             random.pick({2, 4, 8, 9, 33}),
                             random.pick({8, 32, 128, 257}),
                             {random_format(random), 2 * width, hidden, Device::cuda()},
                             {random_format(random), hidden, width, Device::cuda()}};
    EXPECT_FALSE(plan_mixture(shape, kB200));
    const std::optional<MixturePlan> plan = plan_mixture(shape, kH100);
    if (!plan) return;
    ++planned;
    EXPECT_LE(plan->shared_bytes(), kH100.shared_bytes);
    EXPECT_GE(plan->routers * MixturePlan::kRouterTokens, shape.tokens);
    EXPECT_EQ(plan->shared.activations % 16 + plan->shared.tables % 16 + plan->shared.control % 8,
              0);
    MixtureShape more = shape;
    more.tokens *= 100;
    EXPECT_GE(most_mixture_tokens(more, kH100), shape.tokens);
  });
  EXPECT_GT(planned, 0);
}

}  // namespace
}  // namespace qmill::test
