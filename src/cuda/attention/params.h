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
  int units;
  int max_splits;
  bool spread;     ///< Whether each multiprocessor has one block.
  void* partials;  ///< [decode_units, max_splits, kDecodeHeads] results of blocks.
  uint32_t* counters;
};

struct PrepareParams : Problem {
  Preparation preparation;
  HeadRows prepared;  ///< Where the queries go.
  int min_tokens;     ///< Sequences that bring fewer are left to the decode kernel.
};

void launch_decode(const cuda::DeviceContext& ctx, const Plan& plan, const DecodeParams& params);
void launch_prepare(const cuda::DeviceContext& ctx, const Plan& plan, const PrepareParams& params);
void launch_scalar(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params);
void launch_mma(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params);
void launch_wgmma(const cuda::DeviceContext& ctx, const Plan& plan, const TileParams& params);

}  // namespace qmill::attn
