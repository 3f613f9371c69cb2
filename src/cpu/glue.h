// The CPU back end's small ops. The front doors have checked the arguments.
#pragma once

#include "args/glue.h"
#include "cpu/thread_pool.h"

namespace qmill::cpu {

void select_rows(const SelectRowsArgs& args);
void silu_gate(ThreadPool& pool, const SiluGateArgs& args);
void advance(const AdvanceArgs& args);

}  // namespace qmill::cpu
