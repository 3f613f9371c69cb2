// Moves weights to a GPU and reads them there. The front doors have checked the arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "args/reorder.h"
#include "cuda/device_context.h"
#include "qmill/weight.h"

namespace qmill::cuda {

/// Runs `body(task)` for each task in [0, tasks) on the host's threads.
using ParallelFor = std::function<void(int64_t tasks, const std::function<void(int64_t)>& body)>;

size_t packed_bytes(const Weight& weight);

/// Row r of `weight` is row r / n of `sources[r % n]`, where n is the number of sources.
/// `outer_scales` has those of each row of `weight` in turn, if its format has any.
void pack_weight(DeviceContext& ctx, std::span<const std::byte* const> sources,
                 const float* outer_scales, const Weight& weight, const ParallelFor& parallel_for);
void unpack_weight(DeviceContext& ctx, const Weight& weight, std::byte* blocks, float* outer_scales,
                   const ParallelFor& parallel_for);

/// If there are `columns`, column i of `weight` goes to column `columns[i]` of `out`, or nowhere if
/// that is negative.
void gather_rows(const DeviceContext& ctx, const Weight& weight, const int32_t* columns,
                 const TensorView& ids, const TensorView& out);

void reorder_inputs(const DeviceContext& ctx, const ReorderArgs& args);

}  // namespace qmill::cuda
