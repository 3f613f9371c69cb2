#pragma once

#include "cpu/thread_pool.h"
#include "plan/attention/row_pass.h"

namespace qmill::cpu {

/// A row of padding gets zeros in `pass.out`.
void prepare_rows(ThreadPool& pool, const attn::RowPass& pass);

}  // namespace qmill::cpu
