#include "plan/table_copies.h"

#include <algorithm>

#include "formats/tiled/layout.h"

namespace qmill {
namespace {

/// Writing this many bytes of copies takes about as long as the copies save on one tile.
constexpr int64_t kRepaidTileBytes = 4096;

int copies_of(int bytes, int readers, int64_t room, int64_t tiles) {
  const int64_t most = std::min(room, tiles * kRepaidTileBytes);
  int copies = 1;
  while (bytes > 0 && copies < readers && int64_t{2} * copies * bytes <= most) copies *= 2;
  return copies;
}

}  // namespace

int codebook_copies(Format format, int64_t room, int64_t tiles) {
  const tiled::Shape layout = tiled::shape_of(format);
  return copies_of(layout.codebook_bytes, layout.table_readers, room, tiles);
}

int table_copies(std::span<const Weight> weights, int64_t room, int64_t tiles) {
  int readers = 1;
  int codebook_readers = 1;
  for (const Weight& weight : weights) {
    const tiled::Shape layout = tiled::shape_of(weight.format);
    readers = std::max(readers, layout.table_readers);
    if (layout.codebook_bytes > 0)
      codebook_readers = std::max(codebook_readers, layout.table_readers);
  }
  const int copies = copies_of(tiled::table_bytes(weights), readers, room, tiles);
  // Level pairs are read only where each lane has a copy.
  return copies == readers ? copies : std::min(copies, codebook_readers);
}

int stream_table_bytes(std::span<const Weight> weights, int copies) {
  const auto has_codebook = [](const Weight& weight) {
    return tiled::shape_of(weight.format).codebook_bytes > 0;
  };
  const bool read = copies > 1 || std::ranges::any_of(weights, has_codebook);
  return read ? copies * tiled::table_bytes(weights) : 0;
}

}  // namespace qmill
