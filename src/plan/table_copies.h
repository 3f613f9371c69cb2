// How many copies of its formats' lookup tables a block keeps in shared memory. Lanes that read
// different copies have no bank conflicts.
#pragma once

#include <cstdint>
#include <span>

#include "qmill/weight.h"

namespace qmill {

/// The copies of a codebook, at least one, for a block that has `room` bytes for them and unpacks
/// `tiles` tiles.
int codebook_copies(Format format, int64_t room, int64_t tiles);

/// The same for the kernels for few tokens. They take several formats at once, and can also use
/// tables of level pairs (see cuda/layouts/tables.cuh).
int table_copies(std::span<const Weight> weights, int64_t room, int64_t tiles);

/// The shared memory that `copies` copies of the weights' tables take.
int stream_table_bytes(std::span<const Weight> weights, int copies);

}  // namespace qmill
