// The CPU back end's expert ops. The front doors have checked the arguments.
#pragma once

#include "args/experts.h"
#include "cpu/thread_pool.h"

namespace qmill::cpu {

/// With `shared`, each tensor has one more column than `args` says: see `route_with_shared`.
void route(ThreadPool& pool, const RouteArgs& args, bool shared);

size_t expert_matmul_workspace_bytes(const ExpertMatmulArgs& args);
void expert_matmul(ThreadPool& pool, const ExpertMatmulArgs& args, Workspace workspace);

void sum_experts(ThreadPool& pool, const ExpertSumArgs& args);

}  // namespace qmill::cpu
