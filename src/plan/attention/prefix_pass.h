// Decoding that reads a shared prefix once (cascade attention).
//
// The call becomes two launches of the decode kernel. In the prefix pass, each pack of a
// `PrefixTable` is one sequence: its queries are its members' new tokens, and its keys are their
// shared prefix. That pass leaves a partial result for each head of each member. The main pass
// attends to each sequence's remaining keys, and merges that partial result into its own.
#pragma once

#include <cstdint>
#include <span>

#include "plan/attention/problem.h"

namespace qmill::attn {

/// Whether the prefix pass can serve this problem. The mask and the scoring must treat a prefix
/// alike for all members of a pack, and the decode kernel's tiles must have room for several
/// members.
bool may_share_prefixes(const Problem& problem);

/// The prefix pass of a problem that has a `PrefixTable`.
Problem prefix_pass(Problem problem);

/// Chooses the packs that save the most reads, given each sequence's whole pages before its newest
/// token. Writes a `PrefixTable` whose rows lie `stride` apart, and returns the number of key reads
/// that it saves.
int64_t pack_prefixes(std::span<const std::span<const int32_t>> pages, int32_t* table,
                      int64_t stride);

}  // namespace qmill::attn
