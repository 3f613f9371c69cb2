// The CPU back end's self-attention. The front door has checked the arguments and the batch.
#pragma once

#include <string>

#include "args/attention.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"
#include "qmill/context.h"

namespace qmill::cpu {

size_t self_attention_workspace_bytes(const SelfAttentionArgs& args);
std::string describe_self_attention(const ThreadPool& pool);
void self_attention(ThreadPool& pool, const SelfAttentionArgs& args, Workspace workspace,
                    Isa isa = best_isa());

}  // namespace qmill::cpu
