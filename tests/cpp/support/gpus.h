// GPUs as a plan sees them.
#pragma once

#include "plan/device_info.h"

namespace qmill::test {

inline constexpr DeviceInfo kH100{132, 227 * 1024, true, true};
inline constexpr DeviceInfo kH100Pcie{114, 227 * 1024, true, true};
inline constexpr DeviceInfo kRtx4090{128, 99 * 1024, false, false};
inline constexpr DeviceInfo kRtx3050{20, 99 * 1024, false, false};
/// The smallest partition of an H100.
inline constexpr DeviceInfo kH100Slice{16, 227 * 1024, true, true};

}  // namespace qmill::test
