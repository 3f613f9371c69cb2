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

int64_t quantized_row_bytes(int64_t cols);
void quantize_activations(ThreadPool& pool, const QuantizeActivationsArgs& args);

}  // namespace qmill::cpu
