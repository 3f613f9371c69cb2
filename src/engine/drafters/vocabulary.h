#pragma once

#include "io/checkpoint.h"

namespace qmill::engine {

/// Throws `InvalidArgument` unless a token id means the same to both models. They may differ in
/// their special tokens, and in how far they pad their embeddings.
void require_same_vocabulary(const io::Checkpoint& target, int target_size,
                             const io::Checkpoint& draft, int draft_size);

}  // namespace qmill::engine
