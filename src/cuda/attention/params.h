// What the attention kernels know of a call, and their launchers.
#pragma once

#include <cstdint>

#include "cuda/device_context.h"
#include "plan/attention/plan.h"
#include "plan/attention/preparation.h"

namespace qmill::attn {

struct TileParams : Problem {
  QueryTiling tiling;
};

struct DecodeParams : Problem {
  Preparation preparation;
  DecodeSplit split;
  bool spread = false;  ///< Whether each multiprocessor has one block.
  /// Whether each key is read by only one block. Keys are then loaded with an evict-first policy,
  /// because a long cache would push the other kernels' code and small tensors out of L2.
  bool reads_once = false;
  /// Whether this kernel writes zeros to the output rows that belong to no sequence.
  bool clears_spare_rows = false;
  void* partials = nullptr;        ///< [slots, rows] results of splits.
  void* prefix_results = nullptr;  ///< [sequences, heads] results of the prefix pass.
  uint32_t* counters = nullptr;
};

template <bool Wide>
void launch_decode(const cuda::DeviceContext& ctx, const Plan& plan, const DecodeParams& params);
void launch_large_decode(const cuda::DeviceContext& ctx, const Plan& plan,
                         const DecodeParams& params);
void launch_scalar(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params);
void launch_mma(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params);
void launch_wgmma(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params,
                  Workspace workspace);

}  // namespace qmill::attn
