#include "plan/rings.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/tiled/layout.h"
#include "plan/table_copies.h"

namespace qmill {
namespace {

// The costs are fitted to what is fastest on an H100, over the projections of several models.

/// One multiprocessor's share of the bandwidth of memory, and of L2.
constexpr double kMemoryBytesPerNs = 22;
constexpr double kL2BytesPerNs = 30;
/// The cost of each further read of the weights, relative to the first. It mostly hits in L2.
constexpr double kRereadCost = 0.75;
/// With fewer bytes in flight, the latency of memory bounds a block.
constexpr int kInFlightBytes = 56 * 1024;
/// The time of a *round*, in which all 16 warps multiply one tile each. As few as eight warps reach
/// the same throughput.
constexpr double kRoundNs = 700;
/// What a round takes in addition for each further eight tokens (`kOctetNs`), and each time that a
/// codebook's copies are halved from one for each reader, which doubles its bank conflicts
/// (`kConflictNs`).
constexpr double kOctetNs = 400;
constexpr double kConflictNs = 250;
/// What a round takes in addition if the tokens are split into groups that each unpack the weights.
/// Without it, formats of two or three bits would be split too readily: they are quick to read
/// again, but no quicker to unpack.
constexpr double kGroupedNs = 400;
/// A block's start and end, as far as no other block hides them.
constexpr double kBlockNs = 1500;

/// A run is long if it has at least this many times as many tiles as its ring has slots.
constexpr int kLongRunRings = 3;
/// The share of a long run after which a warp lets the next kernel start. If it were larger, the
/// fastest blocks would end first, and their multiprocessors would each get two blocks of the next
/// kernel.
constexpr int kHoldPercent = 62;
/// For the same reason, a block with one slab fewer may have done at most this share of its work by
/// then. If unpacking bounds the kernel, such a block ends that much sooner.
constexpr int kMostHeldPercent = 70;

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

int Rings::hold_tiles(int64_t slabs, int64_t blocks) const {
  if (run_tiles < kLongRunRings * kMinSlots) return 0;
  const auto most = static_cast<int>(kMostHeldPercent * (slabs / blocks) / ceil_div(slabs, blocks));
  return run_tiles * std::min(most, kHoldPercent) / 100;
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
                       (work.readers > 1 ? kGroupedNs : 0) +
                       conflict_halvings(shape.weights, rings.table_copies) * kConflictNs;
  const double unpacking =
      waves * round * rings.tiles / std::min(2 * rings.warps, int{Rings::kWarps});
  const double staging = static_cast<double>(work.activation_bytes) / kL2BytesPerNs;
  return std::max(reading_ns(shape, device) * starved * rereading, unpacking) +
         waves * (staging + (work.leaves_room ? 0 : kBlockNs));
}

}  // namespace qmill
