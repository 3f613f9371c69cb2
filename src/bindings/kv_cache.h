#pragma once

#include <string>

#include "base/require.h"
#include "qmill/kv_cache.h"

namespace qmill::bindings {

inline KvType kv_type_of(const std::string& name) {
  if (name == "f16") return KvType::kF16;
  if (name == "bf16") return KvType::kBF16;
  if (name == "int8") return KvType::kInt8;
  if (name == "fp8") return KvType::kFp8;
  require(name == "nvfp4", "unknown KV cache type ", name, ": use f16, bf16, int8, fp8 or nvfp4");
  return KvType::kNvfp4;
}

}  // namespace qmill::bindings
