#include "qmill/experts.h"

#include <algorithm>

#include "base/integer.h"
#include "base/require.h"
#include "plan/matmul_wgmma.h"
#include "support/device_experts.h"
#include "support/device_test.h"
#include "support/gpus.h"
#include "support/matmul_problem.h"
#include "support/random_cases.h"

namespace qmill::test {
namespace {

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

TEST_P(Experts, NamesInputsThatDoNotDivideTheSlots) {
  EXPECT_THAT(
      [&] {
        check({{.weights = {{Format::kF16, 4}}}, 2, 3, 2});
      },
      Rejects("x has 2 inputs for each token, which must divide the 3 of ids"));
}

}  // namespace
}  // namespace qmill::test
