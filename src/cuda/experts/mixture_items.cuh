// The four warp roles of the mixture kernel. The producer draws an item and fetches its weights,
// the stagers convert its activations, the consumers multiply, and the reporter tells the other
// blocks that the item is done.
#pragma once

#include "cuda/experts/mixture_block.cuh"
#include "cuda/matmul/input.cuh"
#include "cuda/matmul/panel_copy.cuh"
#include "cuda/ptx/forget.cuh"
#include "cuda/tile/activation.cuh"

namespace qmill::cuda::mixture {

/// A single thread that draws items and fetches their weights. The items of `gate_up` have the
/// lower numbers, so an item of `down` waits only for items that running blocks have drawn.
class Producer {
 public:
  __device__ explicit Producer(const Block& block) : block_(block), p_(block.p) {}

  /// Returns when every term of the sum is complete.
  __device__ void run() {
    Counters& counters = block_.counters();
    Control& control = block_.control;
    const auto tokens = static_cast<uint32_t>(p_.inputs[kGateUp].tokens);
    draw();
    wait_for_count(&counters.routed_tokens, tokens);
    const auto groups = static_cast<int>(__ldcg(&counters.groups));
    const int first_down = groups * p_.plan.products[kGateUp].panels.value();
    const int end = first_down + groups * p_.plan.products[kDown].panels.value();
#pragma unroll 1
    for (RingPosition place;; place.advance(Control::kItems)) {
      Item item{kNoProduct};
      if (next_ < end)
        item = next_ < first_down ? find(kGateUp, next_) : find(kDown, next_ - first_down);
      ptx::mbarrier_wait(&control.reported[place.stage], place.parity ^ 1);
      control.queue[place.stage] = item;
      ptx::mbarrier_arrive(&control.described[place.stage]);
      if (item.product == kNoProduct) break;
      fetch(item);
    }
    control.share = next_ - end;  // Each block draws exactly one number past the end.
    wait_for_count(&counters.terms, tokens + end - first_down);
  }

 private:
  __device__ void draw() { next_ = static_cast<int>(atomicAdd(&block_.counters().drawn_items, 1)); }

  __device__ Item find(int product, int index) const {
    const Divisor panels = p_.plan.products[product].panels;
    const int group = index / panels;
    return {product, group, (index - group * panels.value()) * MixturePlan::kPanelRows,
            p_.lists.groups[group]};
  }

  /// Slabs beyond the weight's end are not fetched, and their sums are not stored.
  __device__ void fetch(const Item& item) {
    const WeightList::Part& part = p_.weights.parts[item.product];
    const int slabs = min(ceil_div(part.rows - item.first_row, kSlabRows), int{kConsumerWarps});
    const int slab_bytes = static_cast<int>(part.slab_bytes);
    const int tile_bytes = part.shape.tile_bytes();
    const std::byte* const first = part.slabs + item.slots.expert * p_.expert_bytes[item.product] +
                                   item.first_row / kSlabRows * part.slab_bytes;
    const ptx::CachePolicy policy = ptx::createpolicy_evict_first();
#pragma unroll 1
    for (int offset = 0; offset < slab_bytes; offset += tile_bytes) {
      // The later a block commits to its next item, the more evenly the blocks end.
      if (offset + tile_bytes >= slab_bytes) draw();
      const int bytes = min(slab_bytes - offset, tile_bytes);
      ptx::Mbarrier* const full = &block_.control.full[ring_.stage];
      ptx::mbarrier_wait(&block_.control.empty[ring_.stage], ring_.parity ^ 1);
      ptx::mbarrier_arrive_expect_tx(full, slabs * bytes);
      copy_panel<kConsumerWarps>(block_.tile(ring_.stage, 0), p_.plan.tile_pitch, first + offset,
                                 slab_bytes, bytes, slabs, full, policy);
      ring_.advance(MixturePlan::kStages);
    }
  }

  const Block& block_;
  const MixtureParams& p_;
  RingPosition ring_;
  int next_ = 0;
};

/// A warp that brings one slot's activations into shared memory as fp16, with a scale for each
/// tile. It works on the next item while the consumers multiply.
class Stager {
 public:
  __device__ Stager(const Block& block, int column, int lane)
      : block_(block), p_(block.p), column_(column), lane_(lane) {}

  __device__ void run(const Item& item, RingPosition place) const {
    Control& control = block_.control;
    const int product = uniform(item.product);
    const int slot = uniform(find_slot(item.slots));
    if (slot >= 0 && product == kDown) {
      wait_for_count(&p_.lists.gated_panels[item.group], p_.plan.products[kGateUp].panels.value());
    }
    // Wait until the consumers have finished the item two before this one, which used this buffer.
    const int earlier = place.stage ^ 2;
    ptx::mbarrier_wait(&control.multiplied[earlier], place.parity ^ (earlier > place.stage));
    __syncwarp();

    const int buffer = place.stage % 2;
    float factor = 1;
    if (slot >= 0) {
      const Input& in = p_.inputs[product];
      const int row = product == kDown ? slot : slot / p_.used;
      const int tiles = p_.plan.products[product].tiles;
      visit_float(in.dtype, [&]<class T>(T) {
        const T* const x = static_cast<const T*>(in.x) + row * in.stride;
        factor = !in.aligned                 ? convert<false, 1, true>(in, x, tiles, buffer)
                 : in.norm_weight != nullptr ? convert<true, 2, true>(in, x, tiles, buffer)
                                             : convert<true, 4, false>(in, x, tiles, buffer);
      });
    }
    if (lane_ == 0) {
      control.columns[buffer].slots[column_] = slot;
      control.columns[buffer].factors[column_] = factor;
    }
    ptx::mbarrier_arrive(&control.staged[place.stage]);
  }

 private:
  static_assert(Control::kItems == 4);

  /// The slot in this warp's column, or -1 if the group has too few slots.
  __device__ int find_slot(SlotGroup group) const {
    const int rank = group.first_rank + column_;
    const int slot = __ldcg(&p_.lists.slots[group.expert * p_.lists.stride + rank]);
    const auto count = static_cast<int>(__ldcg(&block_.counters().slots_of_expert[group.expert]));
    return rank < count ? slot : -1;
  }

  /// Each round reads `InFlight` tiles in one trip to L2. Returns the norm's factor.
  template <bool Aligned, int InFlight, bool MayHaveNorm, class T>
  __device__ __forceinline__ float convert(const Input& in, const T* x, int tiles,
                                           int buffer) const {
    const bool norm = MayHaveNorm && in.norm_weight != nullptr;
    auto* const out = reinterpret_cast<uint4*>(block_.activations(buffer, column_)) + lane_;
    double squares = 0;
#pragma unroll 1
    for (int first = 0; first < tiles; first += InFlight) {
      Packed<T> values[InFlight];
      Packed<float> weights[InFlight];
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        const int column = (first + i) * kTileCols + lane_ * Run::kCols;
        values[i] = load_run<Aligned>(x, column, in.cols);
        if (norm) weights[i] = load_run<Aligned>(in.norm_weight, column, in.cols);
      }
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        if (i > 0 && first + i >= tiles) break;
        const ConvertedTile tile = convert_tile(Run(values[i]), norm, weights[i]);
        out[(first + i) * kLanes] = tile.values;
        if (lane_ == 0) block_.tile_scales(buffer, first + i)[column_] = tile.scale;
        squares += tile.squares;
      }
    }
    return norm ? norm_factor(in, squares) : 1;
  }

  const Block& block_;
  const MixtureParams& p_;
  int column_;
  int lane_;
};

/// A warp that multiplies one slab of each item. Each lane gets the results of two rows for two
/// slots.
class Consumer {
 public:
  __device__ Consumer(const Block& block, int warp, int lane)
      : block_(block), p_(block.p), warp_(warp), lane_(lane) {}

  __device__ __forceinline__ void run(const Item& item, RingPosition place) {
    const int product = uniform(item.product);
    const WeightList::Part& part = p_.weights.parts[product];
    const int row = item.first_row + warp_ * kSlabRows + 2 * (lane_ / 4);
    const int rows = part.rows - row;
    const int expert = item.slots.expert;
    float2 scales{};
    if (rows > 0) {
      scales = *reinterpret_cast<const float2*>(part.row_scales +
                                                expert * (p_.expert_bytes[product] >> 2) + row);
    }
    const float2 bias{rows > 0 ? expert_bias(p_.biases[product], expert, row) : 0,
                      rows > 1 ? expert_bias(p_.biases[product], expert, row + 1) : 0};

    const int buffer = place.stage % 2;
    ptx::mbarrier_wait(&block_.control.staged[place.stage], place.parity);
    float sums[4] = {};
    ptx::forget(lane_);  // Otherwise every format's addresses are computed before the first item.
    block_.tables().visit(part.format, part, [&]<class Encoding>(Encoding, SharedTable table) {
      multiply<Encoding>(p_.plan.products[product].steps, buffer, table, sums);
    });

    const Columns& columns = block_.control.columns[buffer];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = columns.slots[2 * (lane_ % 4) + i];
      const float factor = columns.factors[2 * (lane_ % 4) + i];
      const float even = fmaf(sums[i] * factor, scales.x, bias.x);
      const float odd = fmaf(sums[2 + i] * factor, scales.y, bias.y);
      if (slot < 0 || rows <= 0) continue;
      if (product == kGateUp) {
        const auto [gate, up] =
            p_.swiglu ? plain_operands(*p_.swiglu, even, odd) : GateOperands{even, odd};
        p_.results.gated[(int64_t{slot} * part.rows + row) / 2] = Gate(p_.gate)(gate, up);
      } else {
        float* const out = p_.results.outputs + int64_t{slot} * part.rows + row;
        out[0] = even;
        if (rows > 1) out[1] = odd;
      }
    }
    ptx::mbarrier_arrive(&block_.control.multiplied[place.stage]);
  }

 private:
  /// The mma's columns are the group's slots. A column without a slot holds garbage, and its
  /// results are dropped.
  template <class Encoding>
  __device__ __forceinline__ void multiply(int steps, int buffer, SharedTable table,
                                           float (&sums)[4]) {
    const half* const x[] = {block_.activations(buffer, lane_ % 8) + 8 * (lane_ / 8)};
#pragma unroll 1
    for (int tile = 0; steps > 0; ++tile, steps -= tiled::kTileSteps) {
      const float2 scales =
          reinterpret_cast<const float2*>(block_.tile_scales(buffer, tile))[lane_ % 4];
      ptx::mbarrier_wait(&block_.control.full[ring_.stage], ring_.parity);
      float products[1][4] = {};
      multiply_tile<Encoding>(block_.tile(ring_.stage, warp_), steps, table, lane_, x,
                              tile * kTileCols, products);
      __syncwarp();
      if (lane_ == 0) ptx::mbarrier_arrive(&block_.control.empty[ring_.stage]);
      ring_.advance(MixturePlan::kStages);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[i] = fmaf(products[0][i], i % 2 == 0 ? scales.x : scales.y, sums[i]);
    }
  }

  const Block& block_;
  const MixtureParams& p_;
  int warp_;
  int lane_;
  RingPosition ring_;
};

/// A single thread that publishes each finished item to the other blocks. The release takes a round
/// trip to L2, which the consumers thus need not wait for.
struct Reporter {
  __device__ void run(const Item& item, RingPosition place) const {
    ptx::mbarrier_wait(&block.control.multiplied[place.stage], place.parity);
    count_up(item.product == kGateUp ? &block.p.lists.gated_panels[item.group]
                                     : &block.counters().terms);
    ptx::mbarrier_arrive(&block.control.reported[place.stage]);
  }

  const Block& block;
};

}  // namespace qmill::cuda::mixture
