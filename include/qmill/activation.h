#pragma once

#include <cstdint>

namespace qmill {

enum class Activation : uint8_t { kNone, kSilu, kGeluTanh };

}  // namespace qmill
