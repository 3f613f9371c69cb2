// The checks that the ops on heads share: of counts, caches, batches, norms and RoPE.
#pragma once

#include <cstdint>
#include <string_view>

#include "ops/checks.h"
#include "qmill/self_attention.h"

namespace qmill {

/// Refuses a count that the kernels' 32-bit indices cannot hold.
void check_count(std::string_view op, const char* what, int64_t count);

void check_head_dim(std::string_view op, int64_t head_dim);
void check_cache(std::string_view op, const Checks& checks, const KvCache& cache);
void check_page_table(std::string_view op, const Checks& checks, const TensorView& table,
                      int64_t sequences);

/// All but the page table.
void check_batch(std::string_view op, const Checks& checks, const SequenceBatch& batch,
                 int64_t tokens);
void check_head_norm(std::string_view op, const Checks& checks, const HeadNorm& norm,
                     int64_t head_dim);

/// `positions` may be absent.
void check_rope(std::string_view op, const Checks& checks, const Rope& rope, int64_t head_dim,
                const TensorView& positions, int64_t tokens);

}  // namespace qmill
