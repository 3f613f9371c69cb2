#pragma once

#include "args/recurrence.h"
#include "cpu/thread_pool.h"

namespace qmill::cpu {

void rg_lru(ThreadPool& pool, const recurrence::RgLru& op);
void gated_delta_rule(ThreadPool& pool, const recurrence::GatedDeltaRule& op);
void causal_conv(ThreadPool& pool, const recurrence::CausalConv& op);

}  // namespace qmill::cpu
