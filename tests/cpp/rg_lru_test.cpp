#include <cmath>
#include <numbers>
#include <vector>

#include "args/recurrence.h"
#include "qmill/recurrence.h"
#include "support/device_test.h"
#include "support/random_cases.h"
#include "support/recurrent_batch.h"

namespace qmill::test {
namespace {

using Values = std::vector<double>;

/// An empty tensor is absent.
struct Problem {
  BatchShape batch;
  int gate_block = 0;  ///< Passes the gates fused, unless 0.
  Values x{}, decay{}, gate_x{}, gate_a{}, gate_x_bias{}, gate_a_bias{}, y{}, y_bias{}, state{};

  static Problem random(const BatchShape& batch, Random& random) {
    const auto tokens = [&] { return batch.random_tokens(random, batch.channels, 2); };
    const auto parameter = [&](double deviation, double mean) {
      return rounded(batch.dtype, random.normals(batch.channels, deviation, mean));
    };
    return {batch,
            0,
            tokens(),
            parameter(3, -5),
            tokens(),
            tokens(),
            parameter(1, 0),
            parameter(1, 0),
            tokens(),
            parameter(1, 0),
            batch.random_states(random, batch.channels)};
  }

  Values fused(const Values& first, const Values& second) const {
    Values both;
    for (auto a = first.begin(), b = second.begin(); a != first.end();
         a += gate_block, b += gate_block) {
      both.insert(both.end(), a, a + gate_block);
      both.insert(both.end(), b, b + gate_block);
    }
    return both;
  }
};

struct Reference {
  Expected out, state;

  /// The bounds follow the recurrence: each token adds a few fp32 roundings of both its terms.
  explicit Reference(const Problem& p) : out{Values(p.x.size(), kUnwritten)}, state{p.state} {
    constexpr double kRounding = 0x1p-24;
    const auto sigmoid = [](double z) { return 1 / (1 + std::exp(-z)); };
    const BatchShape& batch = p.batch;
    const std::vector<int64_t> first_rows = batch.first_rows();
    for (int b = 0; b < batch.size(); ++b) {
      for (int c = 0; c < batch.channels && !batch.skipped(b); ++c) {
        const auto bias = [&](const Values& values) { return values.empty() ? 0 : values[c]; };
        const double softplus = p.decay[c] > 40 ? p.decay[c] : std::log1p(std::exp(p.decay[c]));
        const int64_t slot = batch.slot(b) * batch.channels + c;
        double h = batch.resumes(b) ? p.state[slot] : 0, error = 0;
        for (int t = 0; t < batch.lengths[b]; ++t) {
          const int64_t i = (first_rows[b] + t) * batch.channels + c;
          const double log_a = -8 * softplus * sigmoid(p.gate_a[i] + bias(p.gate_a_bias));
          const double gain = t == 0 && !batch.resumes(b) ? 1 : std::sqrt(-std::expm1(2 * log_a));
          const double input = gain * p.x[i] * sigmoid(p.gate_x[i] + bias(p.gate_x_bias));
          const double a = std::exp(log_a);
          error =
              a * error + kRounding * ((4 + 32 * a * -log_a) * std::abs(h) + 64 * std::abs(input));
          h = a * h + input;

          double branch = p.y.empty() ? 1 : p.y[i] + bias(p.y_bias);
          const double size = std::abs(branch);
          if (!p.y_bias.empty()) {
            const double inner = branch + 0.044715 * std::pow(branch, 3);
            branch *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * inner)) / 2;
          }
          out.set(i, h * branch, (error + 8 * kRounding * std::abs(h)) * size, batch.dtype);
        }
        state.set(slot, h, error, DType::kF32);
      }
    }
  }
};

class Call {
 public:
  Call(Context& ctx, const Problem& p)
      : out(ctx, p.batch.dtype, p.batch.shape(p.batch.channels), p.batch.placement),
        state(DeviceTensor::of(ctx, DType::kF32, {p.batch.slot_count(), p.batch.channels}, p.state,
                               p.batch.placement)),
        tensors(ctx, p.batch),
        ctx_(ctx) {
    const int64_t channels = p.batch.channels;
    const auto tokens = [&](const Values& v) { return tensors.add(p.batch.shape(channels), v); };
    args = {.sequences = tensors.sequences(),
            .x = tokens(p.x),
            .decay_param = tensors.add({channels}, p.decay),
            .y = tokens(p.y),
            .y_bias = tensors.add({channels}, p.y_bias),
            .state = state.view(),
            .out = out.view()};
    if (p.gate_block > 0) {
      args.gates = tensors.add(p.batch.shape(2 * channels), p.fused(p.gate_x, p.gate_a));
      args.gates_bias = tensors.add({2 * channels}, p.fused(p.gate_x_bias, p.gate_a_bias));
      args.gate_block = p.gate_block;
    } else {
      args.gate_x = tokens(p.gate_x);
      args.gate_a = tokens(p.gate_a);
      args.gate_x_bias = tensors.add({channels}, p.gate_x_bias);
      args.gate_a_bias = tensors.add({channels}, p.gate_a_bias);
    }
  }

  /// The workspace holds zeros, which look like finished work.
  void run(const RgLruArgs& with) {
    const GuardedBuffer workspace(ctx_, rg_lru_workspace_bytes(ctx_, with));
    fill_bytes(ctx_, workspace.data(), 0, workspace.bytes());
    rg_lru(ctx_, with, workspace.workspace());
  }

  void expect(const Reference& reference) const {
    EXPECT_EQ(reference.out.first_miss(out.download()), -1);
    EXPECT_EQ(reference.state.first_miss(state.download()), -1);
  }

  DeviceTensor out, state;
  BatchTensors tensors;
  RgLruArgs args;

 private:
  Context& ctx_;
};

class RgLru : public DeviceTest {
 protected:
  void check(const Problem& problem) {
    SCOPED_TRACE(problem.batch);
    Call call(ctx(), problem);
    call.run(call.args);
    call.expect(Reference(problem));
  }

  Problem problem(const BatchShape& batch) { return Problem::random(batch, random_); }

  Random random_{1};
};
QMILL_TEST_ON_EVERY_DEVICE(RgLru);

TEST_P(RgLru, GivesValuesWorkedOutFromTheFormulas) {
  Problem p{.batch = {.lengths = {3}, .channels = 1},
            .x = {1, 2, -1},
            .decay = {-2},
            .gate_x = {0, 1, -1},
            .gate_a = {0, 0, 2},
            .state = {0, 0, 0}};
  const auto expect = [&](const Values& expected) {
    Call call(ctx(), p);
    call.run(call.args);
    EXPECT_THAT(call.out.download(), testing::Pointwise(testing::DoubleNear(1e-6), expected));
  };
  expect({0.5, 1.4685725, 0.3550053});
  p.y = {1, -1, 0.5};
  p.y_bias = {0.25};
  expect({0.5588571, -0.2497152, 0.2058891});
  p = {.batch = {.lengths = {1}, .channels = 1, .resumed = {1}},
       .x = {1},
       .decay = {-2},
       .gate_x = {0},
       .gate_a = {0},
       .state = {0, 0, 0}};
  expect({0.3992966});
}

TEST_P(RgLru, RandomCallsMatchReference) {
  for_random_cases(150, [&](Random& random, uint64_t) {
    Problem p = Problem::random(BatchShape::random(random), random);
    const int channels = p.batch.channels;
    if (random.coin()) p.gate_block = random.pick({1, channels, channels % 2 ? 1 : channels / 2});
    if (random.coin()) p.gate_x_bias.clear();
    if (p.gate_block > 0 ? p.gate_x_bias.empty() : random.coin()) p.gate_a_bias.clear();
    if (random.coin()) p.y_bias.clear();
    if (p.y_bias.empty() && random.coin()) p.y.clear();
    check(p);
  });
}

TEST_P(RgLru, NoTokensAndSeventyThousandMatchReference) {
  for (const BatchShape& batch : BatchShape::extremes()) check(problem(batch));
}

TEST_P(RgLru, LengthsAroundChunkEdgesMatchReference) {
  for (const bool packed : {false, true}) {
    check(problem({.lengths = {63, 64, 0, 65, 512, 513, 1, 576, 577, 1025},
                   .packed = packed,
                   .resumed = {0, 1, 1, 0, 1, 0, 1, 0, 1, 1},
                   .dtype = DType::kBF16}));
  }
}

TEST_P(RgLru, SlowChannelsKeepTheirInputAndGatesSaturate) {
  Problem p = problem({.lengths = {200}, .channels = 8, .resumed = {1}});
  p.decay = {-30, -20, -17, -10, 0, 20, 100, 1e30};
  std::ranges::fill(p.state, 0);
  check(p);
  for (Values* gate : {&p.gate_x, &p.gate_a, &p.y}) {
    for (double& value : *gate) value = random_.pick({value, value, 1e4, -1e4});
  }
  p.decay.back() = 1e4;
  check(p);
}

TEST_P(RgLru, AnyCutIntoScansAndStepsGivesTheWholeScan) {
  Problem p = problem({.lengths = {8192}, .channels = 4});
  p.decay = {-10.5, -10.5, -6, -2};  // The first two have a near 0.9999.
  const Reference reference(p);
  for (const int piece : {1, 700}) {
    Call call(ctx(), p);
    const GuardedBuffer workspace(ctx(), rg_lru_workspace_bytes(ctx(), call.args));
    for (int start = 0; start < 8192; start += piece) {
      RgLruArgs part = call.args;
      part.sequences = {.resume = start > 0};
      for (TensorView* view : {&part.x, &part.gate_x, &part.gate_a, &part.y, &part.out}) {
        *view = view->slice(1, start, std::min(piece, 8192 - start));
      }
      rg_lru(ctx(), part, workspace.workspace());
    }
    call.expect(reference);
  }
}

TEST_P(RgLru, GraphReplaysGiveTheSameBits) {  // With more blocks than a GPU holds at once.
  const Problem p = problem(
      {.lengths = {1500, 1500}, .channels = 260, .dtype = DType::kF16, .placement = {1, 0}});
  Call call(ctx(), p);
  const GuardedBuffer workspace(ctx(), rg_lru_workspace_bytes(ctx(), call.args));
  const Graph graph(ctx(), [&] { rg_lru(ctx(), call.args, workspace.workspace()); });
  graph.replay(ctx());
  call.expect(Reference(p));
  const Values out = call.out.download(), state = call.state.download();
  for (int replay = 0; replay < 3; ++replay) {
    graph.replay(ctx());
    EXPECT_TRUE(call.out.download() == out && call.state.download() == state);
  }
}

TEST_P(RgLru, OutMayBeX) {
  const Problem p = problem({.lengths = {130, 7}, .channels = 68, .packed = true});
  Call call(ctx(), p);
  call.out.upload(p.x);
  call.args.x = call.args.out;
  call.run(call.args);
  call.expect(Reference(p));
}

TEST_P(RgLru, EndsOutOfOrderAreRefusedOrStayWithinTheTensors) {
  Call call(ctx(), problem({.lengths = {300, 300, 300, 300}, .packed = true}));
  for (const std::vector<int>& ends : {std::vector{900, 100, 1200, 0}, {-5, 5000, 10, 700}}) {
    call.args.sequences.ends = call.tensors.integers(ends);
    if (device().is_cuda()) {
      call.run(call.args);  // The tensors check their guards.
    } else {
      EXPECT_THAT([&] { call.run(call.args); }, Rejects("ends["));
    }
  }
}

TEST_P(RgLru, BadArgumentsAreNamed) {
  Call call(ctx(), problem({.lengths = {5, 5}, .channels = 8}));
  const auto rejects = [&](const char* words, const auto& change) {
    RgLruArgs args = call.args;
    change(args);
    EXPECT_THAT([&] { call.run(args); }, Rejects(words));
  };
  const auto fuse = [](RgLruArgs& a) {
    a.gates = a.gate_x;
    a.gate_x = a.gate_a = a.gate_x_bias = a.gate_a_bias = {};
  };
  rejects("y_bias needs y", [](RgLruArgs& a) { a.y = {}; });
  rejects("gate_x and gate_a, or gates", [](RgLruArgs& a) { a.gate_a = {}; });
  rejects("gates excludes", [](RgLruArgs& a) { a.gates = a.gate_x; });
  rejects("gates_bias needs gates", [](RgLruArgs& a) { a.gates_bias = a.y_bias; });
  rejects("gate_block is 3", [&](RgLruArgs& a) { fuse(a), a.gate_block = 3; });
  rejects("gates is f32[2, 5, 8]", [&](RgLruArgs& a) { fuse(a), a.gate_block = 4; });
  rejects("gate_a is f16", [](RgLruArgs& a) { a.gate_a.dtype = DType::kF16; });
  rejects("state is bf16", [](RgLruArgs& a) { a.state.dtype = DType::kBF16; });
  rejects("out overlaps gate_a", [](RgLruArgs& a) { a.out = a.gate_a; });
  rejects("out overlaps y", [](RgLruArgs& a) { a.out.data = a.y.slice(1, 1, 1).data; });
  rejects("a slot for each of 2", [](RgLruArgs& a) { a.state.shape[0] = 1; });
  rejects("x, with ends,", [](RgLruArgs& a) { a.sequences.ends = a.sequences.lengths; });
  rejects("resume or resumed",
          [](RgLruArgs& a) { a.sequences = {.resume = true, .resumed = a.sequences.lengths}; });
  if (device().is_cuda()) return;
  rejects("two sequences have slot 1", [&](RgLruArgs& a) {
    a.sequences.slots = call.tensors.integers({1, 1});
  });
  rejects("lengths[1] is 6", [&](RgLruArgs& a) {
    a.sequences.lengths = call.tensors.integers({5, 6});
  });
}

TEST(SequenceChunks, EachChunkHasOnePlaceAndTheyAreConsecutive) {
  constexpr int kTokens = 8;
  Random random(2);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<int32_t> ends(random.integer(1, 9));
    std::vector<std::pair<int, int>> expected, found;
    for (int b = 0, end = 0; b < std::ssize(ends); ++b) {
      const auto length = static_cast<int>(random.integer(0, random.pick({1, 40})));
      ends[b] = end += length;
      for (int n = 0; n == 0 || n * kTokens < length; ++n) expected.emplace_back(b, n);
    }
    const auto size = static_cast<int>(ends.size());
    const recurrence::Batch batch{
        .packed = true, .size = size, .rows = ends.back(), .slot_count = size, .ends = ends.data()};
    for (int place = 0; place < batch.chunk_places(kTokens); ++place) {
      const recurrence::Chunk chunk = batch.chunk(place, kTokens);
      if (chunk.exists(kTokens)) found.emplace_back(chunk.sequence.index, chunk.number);
      ASSERT_EQ(batch.chunk(place - chunk.number, kTokens).sequence.index, chunk.sequence.index);
    }
    ASSERT_EQ(found, expected);
  }
}

}  // namespace
}  // namespace qmill::test
