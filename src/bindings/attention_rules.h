// The options that `attention` and `self_attention` share, as Python passes them.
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

}  // namespace qmill::bindings
