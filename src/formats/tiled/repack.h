// Converts between a file's rows of blocks and the tiled layout, a slab at a time, on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "qmill/weight.h"

namespace qmill::tiled {

/// Writes the whole of `slab` and its `kSlabRows` `row_scales`, from at most that many `rows`.
/// `outer_scales` has those of each row in turn, if the format has any.
void pack_slab(Format format, int64_t cols, std::span<const std::byte* const> rows,
               const float* outer_scales, uint16_t* slab, float* row_scales);

/// The exact inverse of `pack_slab`.
void unpack_slab(Format format, int64_t cols, const uint16_t* slab, const float* row_scales,
                 std::span<std::byte* const> rows, float* outer_scales);

}  // namespace qmill::tiled
