#pragma once

#include <cstdint>

namespace qmill {

/// How a KV cache stores its keys or values. The last three keep an f32 scale beside each head of
/// each token.
enum class KvType : uint8_t {
  kF16,
  kBF16,
  kInt8,
  kFp8,    ///< E4M3.
  kNvfp4,  ///< E2M1, with an E4M3 scale for each 16 channels.
};

}  // namespace qmill
