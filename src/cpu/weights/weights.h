// Packs weights into panels and reads them back. The front doors have checked the arguments.
#pragma once

#include <cstddef>
#include <span>

#include "args/reorder.h"
#include "cpu/thread_pool.h"
#include "qmill/weight.h"

namespace qmill::cpu {

/// The bytes from one panel of `weight` to the next.
size_t panel_bytes(const Weight& weight);
size_t packed_bytes(const Weight& weight);

/// Row r of `weight` is row r / n of `sources[r % n]`, where n is the number of sources.
/// `outer_scales` has those of each row of `weight` in turn, if its format has any.
void pack_weight(ThreadPool& pool, std::span<const std::byte* const> sources,
                 const float* outer_scales, const Weight& weight);
void unpack_weight(ThreadPool& pool, const Weight& weight, std::byte* blocks, float* outer_scales);

/// If there are `columns`, column i of `weight` goes to column `columns[i]` of `out`, or nowhere if
/// that is negative.
void gather_rows(ThreadPool& pool, const Weight& weight, const int32_t* columns,
                 const TensorView& ids, const TensorView& out);

void reorder_inputs(ThreadPool& pool, const ReorderArgs& args);

}  // namespace qmill::cpu
