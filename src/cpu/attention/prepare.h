#pragma once

#include "plan/attention/preparation.h"

namespace qmill::cpu {

/// Norms and rotates one row of `qkv`. Its keys and values go to the cache, and its queries to
/// `prepared`. A row of padding gets an output of zeros instead.
void prepare_row(const attn::Problem& problem, const attn::Preparation& preparation,
                 const attn::HeadRows& prepared, int row);

}  // namespace qmill::cpu
