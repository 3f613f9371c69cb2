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
  bool spread;             ///< Whether each multiprocessor has one block.
  bool clears_spare_rows;  ///< Whether no other kernel gives zeros to the rows of no sequence.
  void* partials;          ///< [slots, rows] results of splits.
  uint32_t* counters;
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
