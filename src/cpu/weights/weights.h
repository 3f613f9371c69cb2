// Packs weights into panels and reads them back. The front doors have checked the arguments.
#pragma once

#include <cstddef>
#include <span>

#include "cpu/thread_pool.h"
#include "qmill/weight.h"

namespace qmill::cpu {

/// The bytes from one panel of `weight` to the next.
size_t panel_bytes(const Weight& weight);
size_t packed_bytes(const Weight& weight);

/// Row r of `weight` is row r / n of `sources[r % n]`, where n is the number of sources.
void pack_weight(ThreadPool& pool, std::span<const std::byte* const> sources, const Weight& weight);
void unpack_weight(ThreadPool& pool, const Weight& weight, std::byte* blocks);

void gather_rows(ThreadPool& pool, const Weight& weight, const TensorView& ids,
                 const TensorView& out);

}  // namespace qmill::cpu
