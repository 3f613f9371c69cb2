#include "plan/rings.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/tiled/layout.h"
#include "plan/table_copies.h"

namespace qmill {
namespace {

// The costs are fitted to what is fastest on an H100, over the projections of several models.

/// One multiprocessor's share of what memory delivers, and of what L2 does.
constexpr double kMemoryBytesPerNs = 22;
constexpr double kL2BytesPerNs = 30;
/// What each further reader of the weights adds. It finds most of them in L2.
constexpr double kRereadCost = 0.75;
/// With fewer bytes in flight, the latency of memory bounds a block.
constexpr int kInFlightBytes = 56 * 1024;
/// What all 16 warps take for a tile each. Down to eight, fewer warps multiply as many tiles.
constexpr double kRoundNs = 700;
/// What a round takes besides for each further eight tokens, and for each halving of a codebook's
/// copies below one for each reader, which doubles its bank conflicts.
constexpr double kOctetNs = 400;
constexpr double kConflictNs = 250;
/// A block's start and end, as far as no other block hides them.
constexpr double kBlockNs = 1500;

/// A run is long if it goes so many times round its ring.
constexpr int kLongRunRings = 3;
/// The share of a long run after which the next kernel may start. If it were larger, the first
/// blocks would end before that, and their multiprocessors would each take two of the next
/// kernel's.
constexpr int kHoldPercent = 62;

/// Whether a tile takes longer to read than to unpack.
bool is_memory_bound(const Rings& rings) { return rings.slot_bytes >= 2048; }

double conflict_halvings(std::span<const Weight> weights, int copies) {
  int readers = copies;
  for (const Weight& weight : weights) {
    const tiled::Shape layout = tiled::shape_of(weight.format);
    if (layout.codebook_bytes > 0) readers = std::max(readers, layout.table_readers);
  }
  return std::log2(readers / copies);
}

}  // namespace

int Rings::ahead_tiles() const {
  const bool gains = is_memory_bound(*this) && run_tiles >= kLongRunRings * slots;
  return gains ? ceil_div(kInFlightBytes / 2, warps * slot_bytes) : 0;
}

int Rings::hold_tiles() const {
  if (run_tiles < kLongRunRings * kMinSlots) return 0;
  // Where memory does not even out the blocks' speeds, those with one slab fewer end much earlier.
  return run_tiles * kHoldPercent / (is_memory_bound(*this) ? 100 : 200);
}

int largest_tile_bytes(std::span<const Weight> weights) {
  int most = 0;
  for (const Weight& weight : weights)
    most = std::max(most, tiled::shape_of(weight.format).tile_bytes());
  return most;
}

// The GPUs with less shared memory also have less bandwidth for each multiprocessor.
int wanted_ring_bytes(const DeviceInfo& device) {
  return std::min(int{kInFlightBytes}, device.shared_bytes / 4);
}

std::optional<Rings> fit_rings(std::span<const Weight> weights, int64_t tiles, int slot_bytes,
                               int64_t room, int most_slots, const DeviceInfo& device) {
  // A warp of Turing waits for each copy at once, so only more warps keep more bytes in flight.
  const int least_slots = device.turing ? 1 : Rings::kMinSlots;
  if (device.turing) most_slots = 1;
  const int slot_cost = slot_bytes + Rings::kBarrierBytes;
  // Copies of tables get only the room that all warps leave. If they displace two warps, a model's
  // step in IQ4_NL is 16% slower.
  const int copies =
      table_copies(weights, room - int64_t{Rings::kWarps} * least_slots * slot_cost, tiles);
  const int table_bytes = stream_table_bytes(weights, copies);
  const int64_t slots = (room - table_bytes) / slot_cost;
  if (slots < least_slots || tiles > std::numeric_limits<int>::max()) return {};
  // No more warps than get work, and no more slots than a warp has tiles.
  const int64_t run = ceil_div(tiles, std::min<int64_t>(slots / least_slots, Rings::kWarps));
  const int64_t warps = ceil_div(tiles, run);
  return Rings{.tiles = static_cast<int>(tiles),
               .warps = static_cast<int>(warps),
               .run_tiles = static_cast<int>(run),
               .slots = static_cast<int>(std::min<int64_t>({slots / warps, run, most_slots})),
               .slot_bytes = slot_bytes,
               .table_copies = copies,
               .table_bytes = table_bytes};
}

double reading_ns(const MatmulShape& shape, const DeviceInfo& device) {
  double bytes = 0;
  for (const Weight& weight : shape.weights)
    bytes +=
        static_cast<double>(tiled::shape_of(weight.format).weight_bytes(weight.rows, shape.cols));
  if (shape.experts > 0) bytes *= static_cast<double>(shape.tokens);
  return bytes / device.multiprocessors / kMemoryBytesPerNs;
}

double estimate_ns(const MatmulShape& shape, const Rings& rings, const BlockWork& work,
                   const DeviceInfo& device) {
  const auto waves = static_cast<double>(ceil_div(work.blocks, device.multiprocessors));
  const double starved =
      rings.hold_whole_runs() ? 1 : std::max(1.0 * wanted_ring_bytes(device) / rings.bytes(), 1.0);
  const double rereading = 1 + static_cast<double>(work.readers - 1) * kRereadCost;
  const double round = kRoundNs + (work.octets - 1) * kOctetNs +
                       conflict_halvings(shape.weights, rings.table_copies) * kConflictNs;
  const double unpacking =
      waves * round * rings.tiles / std::min(2 * rings.warps, int{Rings::kWarps});
  const double staging = static_cast<double>(work.activation_bytes) / kL2BytesPerNs;
  return std::max(reading_ns(shape, device) * starved * rereading, unpacking) +
         waves * (staging + (work.leaves_room ? 0 : kBlockNs));
}

}  // namespace qmill
