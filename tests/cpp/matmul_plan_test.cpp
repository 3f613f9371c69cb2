// The GPU matmul's work splits, checked on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "base/divisor.h"
#include "formats/list.h"
#include "plan/matmul_int8.h"
#include "plan/matmul_stream.h"
#include "plan/matmul_wgmma.h"
#include "qmill/error.h"
#include "support/gpus.h"
#include "support/random.h"

namespace qmill::test {
namespace {

TEST(Divisor, DividesExactly) {
  constexpr int kMax = std::numeric_limits<int>::max();
  Random random(1);
  for (int i = 0; i < 100000; ++i) {
    const auto divisor = static_cast<int>(random.integer(1, kMax >> random.integer(0, 30)));
    const int multiple = static_cast<int>(random.integer(1, kMax / divisor)) * divisor;
    for (const int dividend : {0, multiple - 1, multiple, kMax}) {
      ASSERT_EQ(dividend / Divisor(divisor), dividend / divisor) << dividend << " / " << divisor;
    }
  }
}

/// Plays a schedule through as a kernel would.
testing::AssertionResult covers_each_unit_once(const TilePlan& plan, int units,
                                               TileSchedule::Order order) {
  const TileSchedule& schedule = plan.schedule;
  std::vector<int> finished(schedule.tiles());
  std::vector<TileSchedule::Piece> passed_on(schedule.workers());
  for (int worker = 0; worker < schedule.workers(); ++worker) {
    bool has_waited = false;
    for (int i = 0; i < schedule.pieces(worker); ++i) {
      const TileSchedule::Piece piece = schedule.piece(worker, i, order);
      if (piece.begin >= piece.end) return testing::AssertionFailure() << "an empty piece";
      if (piece.end < units) {
        if (has_waited || passed_on[worker].end != 0)
          return testing::AssertionFailure() << "sums are passed on late, or twice";
        passed_on[worker] = piece;
        continue;
      }
      has_waited |= piece.contributors > 0;
      int begin = piece.begin;
      for (int distance = 1; distance <= piece.contributors; ++distance) {
        const auto other = std::exchange(passed_on.at(worker - distance), {});
        if (other.row_tile != piece.row_tile || other.token_tile != piece.token_tile ||
            other.end != begin) {
          return testing::AssertionFailure() << "worker " << worker << " takes the wrong sums";
        }
        begin = other.begin;
      }
      if (begin == 0) ++finished.at(piece.row_tile * schedule.token_tiles() + piece.token_tile);
    }
  }
  if (std::ranges::any_of(passed_on, [](const auto& piece) { return piece.end != 0; })) {
    return testing::AssertionFailure() << "nobody takes some sums";
  }
  if (std::ranges::count(finished, 1) == schedule.tiles()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "a tile is not finished exactly once";
}

struct RandomShape {
  explicit RandomShape(uint64_t seed, int64_t most_tokens) {
    Random random(seed);
    const FormatInfo& info = formats()[random.bits() % formats().size()];
    weight.format = info.format;
    weight.rows = random.integer(1, random.pick({300, 5000, 150000}));
    weight.cols = round_up(random.integer(1, random.pick({600, 5000, 30000})), info.block_values);
    tokens = random.integer(1, std::min<int64_t>(random.pick({20, 300, 3000}), most_tokens));
  }

  MatmulShape shape() const { return {tokens, weight.cols, {&weight, 1}}; }
  int units() const { return static_cast<int>(ceil_div(weight.cols, tiled::kTileCols)); }

  Weight weight;
  int64_t tokens;
};

int used_shared_bytes(const StreamPlan& plan) {
  return plan.shared.barriers + 8 * plan.warps * plan.slots;
}

/// One token of so many columns can always stream. IQ1's codebook takes half of a Turing block.
int64_t streamed_cols(Format format, const DeviceInfo& device) {
  if (device.hopper) return 32768;
  return device.turing && (format == Format::kIQ1_S || format == Format::kIQ1_M) ? 10240 : 14336;
}

TEST(MatmulPlan, TilesCoverTheProductAndFitTheGpu) {
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    const RandomShape random(seed, 3000);
    const WgmmaPlan wgmma = plan_wgmma(random.shape(), kH100);
    ASSERT_TRUE(covers_each_unit_once(wgmma, random.units(), TileSchedule::Order::kInStep))
        << "seed " << seed << ": " << wgmma;
    ASSERT_LE(wgmma.shared_bytes(), kH100.shared_bytes) << "seed " << seed;
    ASSERT_LT((wgmma.schedule.token_tiles() - 1) * wgmma.used_tokens, random.tokens)
        << "seed " << seed;
    ASSERT_GE(wgmma.schedule.token_tiles() * wgmma.used_tokens, random.tokens) << "seed " << seed;
    ASSERT_LE(wgmma.used_tokens, wgmma.tile_tokens) << "seed " << seed;
    ASSERT_LE(wgmma.blocks(), kH100.multiprocessors) << "seed " << seed;
    ASSERT_GE(std::min(wgmma.weight_stages, wgmma.activation_stages), 2) << "seed " << seed;
    for (const DeviceInfo& device : kGpus) {
      const Int8Plan int8 = plan_int8(random.shape(), device);
      ASSERT_TRUE(covers_each_unit_once(int8, random.units(), TileSchedule::Order::kStaggered))
          << "seed " << seed << ": " << int8;
      ASSERT_LE(int8.shared_bytes, device.shared_bytes) << "seed " << seed;
      ASSERT_LE(int8.blocks(), Int8Plan::kMaxBlocksPerMultiprocessor * device.multiprocessors)
          << "seed " << seed;
    }
  }
}

TEST(MatmulPlan, FewTilesAreSplitOverTheGpu) {
  const Weight weight{Format::kQ4_K, 1024, 14336, Device::cuda()};
  const MatmulShape shape{16, weight.cols, {&weight, 1}};
  EXPECT_GT(plan_wgmma(shape, kH100).blocks(), kH100.multiprocessors / 2);
  for (const DeviceInfo& device : kGpus)
    EXPECT_GT(plan_int8(shape, device).blocks(), device.multiprocessors / 2);
}

TEST(MatmulPlan, ShortTilesThatNearlyFillTheGpuStayWhole) {
  const Weight weight{Format::kQ4_K, 14336, 4096, Device::cuda()};
  EXPECT_EQ(plan_wgmma({16, weight.cols, {&weight, 1}}, kH100).schedule.split_tiles(), 0);
}

TEST(MatmulPlan, TilesOfTheSameRowsRunInStep) {
  const Weight weight{Format::kQ4_K, 14336, 4096, Device::cuda()};
  const TileSchedule schedule = plan_wgmma({512, weight.cols, {&weight, 1}}, kH100).schedule;
  ASSERT_GT(schedule.split_tiles(), 0);
  for (int worker = 0; worker < schedule.workers(); ++worker) {
    const auto first = schedule.piece(worker, 0, TileSchedule::Order::kInStep);
    EXPECT_EQ(first.row_tile, worker / schedule.token_tiles());
    EXPECT_EQ(first.end - first.begin, weight.cols / tiled::kTileCols);
  }
}

TEST(MatmulPlan, AnExpertThatMayOutgrowATileGetsAWiderOne) {
  const Weight weight{Format::kQ4_K, 14336, 4096, Device::cuda()};
  const auto tile_tokens = [&](int64_t mean_slots) {
    return plan_wgmma({8 * mean_slots, weight.cols, {&weight, 1}, 8}, kH100).tile_tokens;
  };
  EXPECT_EQ(tile_tokens(40), 64);
  EXPECT_EQ(tile_tokens(64), 128);
  EXPECT_EQ(tile_tokens(128), 256);
}

TEST(MatmulPlan, LargeDenseWeightsAreSplitOnlyIfThatRepaysReadingThemAgain) {
  const Weight weight{Format::kF16, 14336, 4096, Device::cuda()};
  const auto split_tiles = [&](int64_t tokens) {
    return plan_wgmma({tokens, weight.cols, {&weight, 1}}, kH100).schedule.split_tiles();
  };
  EXPECT_EQ(split_tiles(512), 0);   // The last wave is 70% full.
  EXPECT_GT(split_tiles(1024), 0);  // 39%.
}

/// A product that streams needs no workspace, and a workspace must also serve fewer tokens.
testing::AssertionResult promises_hold(MatmulShape shape, int most_tokens,
                                       const DeviceInfo& device) {
  bool all_stream = true;
  for (shape.tokens = 1; shape.tokens <= most_tokens; ++shape.tokens) {
    all_stream &= plan_stream(shape, MatmulPath::kAuto, device).has_value();
    if (!all_stream && always_streams(shape, MatmulPath::kAuto, device))
      return testing::AssertionFailure() << "not all counts stream up to " << shape.tokens;
  }
  return testing::AssertionSuccess();
}

TEST(MatmulPlan, WhatAlwaysStreamsDoesSoWithFewerTokens) {
  for (const DeviceInfo& device : {kH100, kH100Pcie, kH100Slice, kA100, kRtx4090, kRtx3050,
                                   kRtx5090, kB200, kB200FromPtx, kT4}) {
    for (uint64_t seed = 0; seed < 20000; ++seed) {
      const RandomShape random(seed, 1);
      const int most_tokens = seed % 20 == 0 ? 1100 : StreamPlan::kMaxTokens + 1;
      ASSERT_TRUE(promises_hold(random.shape(), most_tokens, device)) << "seed " << seed;
    }
  }
  const Weight tall{Format::kIQ1_S, 151936, 512, Device::cuda()};  // 7 tokens stream, and 6 do not.
  EXPECT_TRUE(promises_hold({1, tall.cols, {&tall, 1}}, StreamPlan::kMmaTokens, kRtx3050));
}

TEST(MatmulPlan, AnAdapterTakesOneBlockForEachSlabOfItsFirstMatrix) {
  for (const DeviceInfo& device : kGpus) {
    int fused = 0;
    for (uint64_t seed = 0; seed < 2000; ++seed) {
      const RandomShape random(seed, StreamPlan::kMmaTokens);
      const int64_t rank = Random(~seed).integer(1, 250);
      const Lora lora{{Format::kF16, rank, random.weight.cols, Device::cuda()},
                      {Format::kF16, random.weight.rows, rank, Device::cuda()}};
      const auto plan = plan_adapted_stream(random.shape(), lora, MatmulPath::kAuto, device);
      if (!plan) continue;
      ++fused;
      SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << plan->product);
      ASSERT_EQ(plan->reduction.grid, ceil_div(rank, tiled::kSlabRows));
      ASSERT_EQ(plan->reduction.blocks, plan->reduction.grid);
      for (const StreamPlan& part : {plan->reduction, plan->product}) {
        ASSERT_EQ(part.token_groups, 1);
        ASSERT_EQ(part.pair_bits, 0);
        ASSERT_LE(used_shared_bytes(part), plan->product.shared_bytes);
      }
    }
    EXPECT_GT(fused, device.turing ? 500 : 1000);  // Fewer products fit its shared memory.
  }
}

TEST(MatmulPlan, PairsOfBlocksShareActivationsThatWouldFillOne) {
  const Weight weight{Format::kQ4_K, 300, 4096, Device::cuda()};
  const auto plan = [&](int tokens, const DeviceInfo& device) {
    return plan_stream({tokens, weight.cols, {&weight, 1}}, MatmulPath::kAuto, device).value();
  };
  EXPECT_EQ(plan(8, kH100).pair_bits, 1);
  EXPECT_EQ(plan(8, kH100).shared_bytes, kH100.half_shared_bytes());
  EXPECT_EQ(plan(8, kRtx4090).pair_bits, 0);
}

std::optional<StreamPlan> auto_plan(int64_t tokens, int64_t rows, int64_t cols,
                                    const DeviceInfo& device = kH100) {
  const Weight weight{Format::kQ4_K, rows, cols, Device::cuda()};
  return plan_stream({tokens, cols, {&weight, 1}}, MatmulPath::kAuto, device);
}

TEST(MatmulPlan, OnlyHopperStreamsMoreThanEightTokensInABlock) {
  EXPECT_FALSE(auto_plan(8, 14336, 4096).value().alone);
  EXPECT_TRUE(auto_plan(9, 14336, 4096).value().alone);
  EXPECT_EQ(auto_plan(16, 14336, 4096).value().group_tokens, 16);
  EXPECT_FALSE(auto_plan(16, 14336, 4096, kRtx4090));
  EXPECT_FALSE(auto_plan(17, 14336, 4096));
}

// A warp there waits for each copy at once, so only more warps keep more weights in flight.
TEST(MatmulPlan, ATuringBlockSpendsItsRoomOnWarpsOfOneSlot) {
  constexpr std::pair<int64_t, int64_t> kLlamaShapes[] = {
      {6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}, {128256, 4096}};
  for (const Format format : {Format::kQ4_K, Format::kQ6_K}) {
    for (const auto& [rows, cols] : kLlamaShapes) {
      const Weight weight{format, rows, cols, Device::cuda()};
      const StreamPlan plan = plan_stream({1, cols, {&weight, 1}}, MatmulPath::kAuto, kT4).value();
      SCOPED_TRACE(testing::Message() << rows << " x " << cols << " " << format << ": " << plan);
      EXPECT_EQ(plan.slots, 1);
      EXPECT_GE(plan.warps, StreamPlan::kWarps / 2);
    }
  }
}

TEST(MatmulPlan, OneTokenOfAnyFormatCanStreamInTheSharedMemoryOfTuring) {
  for (const FormatInfo& info : formats()) {
    for (const int64_t rows : {16, 4096, 262144}) {
      const Weight weight{info.format, rows, streamed_cols(info.format, kT4), Device::cuda()};
      const StreamPlan plan =
          plan_stream({1, weight.cols, {&weight, 1}}, MatmulPath::kStream, kT4).value();
      SCOPED_TRACE(testing::Message() << rows << " rows of " << info.format << ": " << plan);
      EXPECT_LE(used_shared_bytes(plan), plan.shared_bytes);
      EXPECT_LE(plan.shared_bytes, DeviceInfo::kTuringSharedBytes);
    }
  }
}

TEST(MatmulPlan, WhatCannotStreamOnTuringTakesTheTiledKernel) {
  const Weight long_rows[] = {{Format::kIQ1_S, 4096, 14336, Device::cuda()}};
  const Weight two_codebooks[] = {{Format::kIQ1_S, 64, 512, Device::cuda()},
                                  {Format::kIQ1_M, 64, 512, Device::cuda()}};
  for (const MatmulShape& shape : {MatmulShape{1, 14336, long_rows}, {1, 512, two_codebooks}}) {
    EXPECT_FALSE(plan_stream(shape, MatmulPath::kAuto, kT4));
    EXPECT_FALSE(always_streams(shape, MatmulPath::kAuto, kT4));
    EXPECT_THROW(plan_stream(shape, MatmulPath::kStream, kT4), InvalidArgument);
  }
}

TEST(MatmulPlan, SmallProductsStreamInGroupsOfTokens) {
  EXPECT_EQ(auto_plan(128, 768, 768).value().token_groups, 16);
  EXPECT_FALSE(auto_plan(2048, 768, 768));
  EXPECT_FALSE(auto_plan(70000, 16, 256));
}

// Two groups of tokens would unpack it twice, which takes longer than a product of 64 tokens.
TEST(MatmulPlan, ALargeWeightOfAnyFormatIsUnpackedOnce) {
  for (const FormatInfo& info : formats()) {
    const Weight weight{info.format, 14336, 4096, Device::cuda()};
    for (int64_t tokens = 1; tokens <= 64; ++tokens) {
      const auto plan = plan_stream({tokens, weight.cols, {&weight, 1}}, MatmulPath::kAuto, kH100);
      EXPECT_TRUE(!plan || plan->token_groups == 1) << info.format << ", " << tokens << " tokens";
    }
  }
}

TEST(MatmulPlan, StreamingCoversTheProductAndFitsTheGpu) {
  for (const DeviceInfo& device : kGpus) {
    for (uint64_t seed = 0; seed < 1000; ++seed) {
      RandomShape random(seed, 20);
      random.weight.cols =
          std::min(random.weight.cols, streamed_cols(random.weight.format, device));
      const StreamPlan plan = plan_stream(random.shape(), MatmulPath::kStream, device).value();
      SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << plan);
      ASSERT_EQ((plan.block_slabs - 1) * plan.blocks + plan.full_blocks,
                ceil_div(random.weight.rows, tiled::kSlabRows));
      ASSERT_GE(plan.warps * plan.warp_tiles.value(), plan.block_slabs * plan.slab_tiles.value());
      ASSERT_EQ(plan.slab_tiles.value() << plan.pair_bits, random.units());
      ASSERT_GE(plan.token_groups * plan.group_tokens, random.tokens);
      ASSERT_TRUE(plan.alone ? device.hopper : plan.group_tokens <= StreamPlan::kMmaTokens);
      ASSERT_TRUE(plan.pair_bits == 0 || device.hopper);
      ASSERT_GE(plan.slots, 1);
      ASSERT_LE(used_shared_bytes(plan), plan.shared_bytes);
      ASSERT_LE(plan.shared_bytes, device.shared_bytes);
    }
  }
}

}  // namespace
}  // namespace qmill::test
