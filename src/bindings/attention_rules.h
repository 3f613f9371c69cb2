// What the bindings of the attention ops share.
#pragma once

#include <tvm/ffi/container/array.h>

#include <string>

#include "bindings/tensors.h"
#include "qmill/attention.h"

namespace qmill::bindings {

struct AttentionRules {
  AttentionMask mask;
  AttentionScores scores;
  AttentionPath path;

  /// `packed` is what `_attention.pack_rules` gives.
  static AttentionRules of(const std::string& op, const ffi::Array<ffi::Any>& packed);
};

/// For outputs that are new and contiguous.
void run_attention(Context& ctx, const AttentionArgs& args);

}  // namespace qmill::bindings
