#pragma once

#include <cstddef>
#include <string>

#include "args/self_attention.h"
#include "qmill/context.h"

namespace qmill {

/// The size of the workspace that `self_attention` needs. It also serves the same call with fewer
/// tokens or sequences, or without `row_starts`, and depends on no data pointer and no length.
size_t self_attention_workspace_bytes(const Context& ctx, const SelfAttentionArgs& args);

/// The kernels and work split that `self_attention` would use, as a line for people to read.
std::string describe_self_attention(const Context& ctx, const SelfAttentionArgs& args);

/// What it launches depends on shapes alone, so one CUDA graph serves every length.
///
/// The CPU throws if `batch` is inconsistent or names a page that the cache lacks. A GPU cannot:
/// there such a sequence has an unspecified result, but nothing outside the tensors is touched.
void self_attention(Context& ctx, const SelfAttentionArgs& args, Workspace workspace);

}  // namespace qmill
