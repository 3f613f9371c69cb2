// The CPU back end's attention. The front doors have checked the arguments and the batch.
#pragma once

#include <string>

#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"
#include "plan/attention/transfer.h"
#include "qmill/context.h"

namespace qmill::cpu {

size_t attention_workspace_bytes(const ThreadPool& pool, const attn::Problem& problem);
std::string describe_attention(const ThreadPool& pool);
void attention(ThreadPool& pool, attn::Problem problem, const attn::Preparation& preparation,
               Workspace workspace, Isa isa = best_isa());

void transfer(ThreadPool& pool, const attn::Transfer& transfer);

}  // namespace qmill::cpu
