// How many copies of its formats' tables a block keeps in shared memory.
#pragma once

#include <cstdint>
#include <span>

#include "qmill/weight.h"

namespace qmill {

/// For a block that has `room` bytes for them, and unpacks `tiles` tiles. At least one.
int codebook_copies(Format format, int64_t room, int64_t tiles);

/// The same for the kernels for few tokens, which take several formats and can use level pairs.
int table_copies(std::span<const Weight> weights, int64_t room, int64_t tiles);

/// The shared memory that those take.
int stream_table_bytes(std::span<const Weight> weights, int copies);

}  // namespace qmill
