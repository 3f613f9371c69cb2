// GPUs as a plan sees them.
#pragma once

#include "plan/device_info.h"

namespace qmill::test {

inline constexpr DeviceInfo kH100{132, 227 * 1024, true, true};
inline constexpr DeviceInfo kH100Pcie{114, 227 * 1024, true, true};
inline constexpr DeviceInfo kRtx4090{128, 99 * 1024, false, false};
inline constexpr DeviceInfo kRtx3050{20, 99 * 1024, false, false};
inline constexpr DeviceInfo kA100{108, 163 * 1024, false, false};
inline constexpr DeviceInfo kT4{40, 64 * 1024, false, false, true};
inline constexpr DeviceInfo kRtx5090{170, 99 * 1024, false, true};
inline constexpr DeviceInfo kB200{148, 227 * 1024, false, true};
/// A B200 on `compute_80` PTX, as from the wheel.
inline constexpr DeviceInfo kB200FromPtx{148, 99 * 1024, false, false};
/// The smallest partition of an H100.
inline constexpr DeviceInfo kH100Slice{16, 227 * 1024, true, true};

/// Whole GPUs of the sizes that models are run on.
inline constexpr DeviceInfo kGpus[] = {kH100,    kH100Pcie, kA100,        kRtx4090,
                                       kRtx5090, kB200,     kB200FromPtx, kT4};

}  // namespace qmill::test
