#include "qmill/batched_matmul.h"

#include <cmath>

#include "runtime/runtime.h"
#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/random_cases.h"
#include "support/reference_decode.h"

namespace qmill::test {
namespace {

constexpr int64_t kRows = 19;
constexpr int64_t kCols = 64;

class BatchedMatmul : public DeviceTest {
 protected:
  /// Packs `count` random matrices, and keeps their values.
  ExpertWeights pack(int64_t count, Random random = Random(1)) {
    ExpertWeights weights{{Format::kF16, kRows, kCols, device()}, count};
    memory = Buffer(device(), packed_bytes(weights));
    weights.first.data = memory.data();
    values.clear();
    for (int64_t i = 0; i < count; ++i) {
      const auto blocks = random_blocks(Format::kF16, kRows, kCols, random);
      pack_weight(ctx(), blocks, weights[i]);
      values.push_back(reference_decode(Format::kF16, blocks).values);
    }
    return weights;
  }

  void run(const BatchedMatmulArgs& args) {
    const GuardedBuffer workspace(ctx(), batched_matmul_workspace_bytes(ctx(), args));
    batched_matmul(ctx(), args, workspace.workspace());
  }

  Buffer memory;
  std::vector<std::vector<double>> values;
};
QMILL_TEST_ON_EVERY_DEVICE(BatchedMatmul);

TEST_P(BatchedMatmul, RandomBatchesShareMatricesAmongConsecutiveEntries) {
  for_random_cases(20, [&](Random& random, uint64_t) {
    const int64_t outer_weights = random.integer(1, 2), outer_share = random.integer(1, 2);
    const int64_t inner_weights = random.integer(1, 3), inner_share = random.integer(1, 3);
    const int64_t outer = outer_weights * outer_share, inner = inner_weights * inner_share;
    const int64_t tokens = random.pick({0, 1, 3, 11});
    const int64_t stored = tokens + random.pick({0, 2});  // Unused tokens keep neighbours apart.
    const ExpertWeights weights = pack(outer_weights * inner_weights, random);
    const auto x = rounded(DType::kF16, random.normals(outer * inner * stored * kCols));
    const auto device_x = DeviceTensor::of(ctx(), DType::kF16, {outer, inner, stored, kCols}, x,
                                           random_placement(random));
    const DeviceTensor y(ctx(), DType::kF32, {outer, inner, tokens, kRows},
                         random_placement(random));
    run({device_x.view().slice(2, 0, tokens), weights, inner_weights, y.view()});
    const std::vector<double> got = y.download();
    for (int64_t i = 0; i < std::ssize(got); ++i) {
      const int64_t entry = i / kRows / tokens;
      const int64_t matrix =
          entry / inner / outer_share * inner_weights + entry % inner / inner_share;
      const double* w = &values[matrix][i % kRows * kCols];
      const double* row = &x[(entry * stored + i / kRows % tokens) * kCols];
      double sum = 0, magnitude = 0;
      for (int64_t k = 0; k < kCols; ++k) {
        sum += w[k] * row[k];
        magnitude += std::abs(w[k] * row[k]);
      }
      ASSERT_NEAR(got[i], sum, kCols * 0x1p-24 * magnitude) << "element " << i;
    }
  });
}

TEST_P(BatchedMatmul, OutputMayNotReachAnotherEntrysInput) {
  const ExpertWeights weights = pack(1);
  const DeviceTensor both(ctx(), DType::kF32, {1, 3, 2, kCols});
  const TensorView x = both.view().slice(1, 0, 2);
  const TensorView y = both.view().slice(1, 1, 2).slice(3, 0, kRows);
  EXPECT_THAT([&] { run({x, weights, 1, y}); }, Rejects("batched_matmul: y overlaps x"));
}

TEST_P(BatchedMatmul, CountsThatDoNotDivideAreNamed) {
  const ExpertWeights weights = pack(6);
  const DeviceTensor x(ctx(), DType::kF32, {2, 4, 1, kCols});
  const DeviceTensor y(ctx(), DType::kF32, {2, 4, 1, kRows});
  EXPECT_THAT(
      [&] {
        run({x.view(), weights, 4, y.view()});
      },
      Rejects("inner_weights is 4, and must divide the 6 weights"));
  EXPECT_THAT(
      [&] {
        run({x.view(), weights, 3, y.view()});
      },
      Rejects("the weights are [2, 3], which must divide x's batch of [2, 4]"));
}

}  // namespace
}  // namespace qmill::test
