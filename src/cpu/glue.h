// The CPU back end's small ops. The front doors have checked the arguments.
#pragma once

#include "args/glue.h"
#include "cpu/thread_pool.h"

namespace qmill::cpu {

void select_rows(const SelectRowsArgs& args);
void apply_gate(ThreadPool& pool, const GateArgs& args);
void sigmoid_gate(ThreadPool& pool, const SigmoidGateArgs& args);
void scale_queries(ThreadPool& pool, const ScaleQueriesArgs& args);
void rescale(ThreadPool& pool, const RescaleArgs& args);
void patch(const PatchArgs& args);
void record_tokens(const RecordTokensArgs& args);

}  // namespace qmill::cpu
