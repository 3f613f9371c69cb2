// The CPU back end's expert ops. The front doors have checked the arguments.
#pragma once

#include "args/experts.h"
#include "cpu/thread_pool.h"

namespace qmill::cpu {

void route(ThreadPool& pool, const RouteArgs& args);

size_t expert_matmul_workspace_bytes(const ExpertMatmulArgs& args);
void expert_matmul(ThreadPool& pool, const ExpertMatmulArgs& args, Workspace workspace);

void gate_experts(ThreadPool& pool, const ExpertGateArgs& args);
void sum_experts(ThreadPool& pool, const ExpertSumArgs& args);

}  // namespace qmill::cpu
