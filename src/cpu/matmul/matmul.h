// The CPU back end's matmul. The front door has checked the arguments.
#pragma once

#include <string>

#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"
#include "qmill/matmul.h"

namespace qmill::cpu {

size_t matmul_workspace_bytes(const MatmulArgs& args);
std::string describe_matmul(const ThreadPool& pool, const MatmulArgs& args);
void matmul(ThreadPool& pool, const MatmulArgs& args, Workspace workspace, Isa isa = best_isa());

}  // namespace qmill::cpu
