#pragma once

#include "args/norm.h"
#include "cpu/thread_pool.h"
#include "qmill/norm.h"

namespace qmill::cpu {

void rms_norm(ThreadPool& pool, const RmsNormArgs& args);
void add_normed_sum(ThreadPool& pool, const AddNormedSumArgs& args);

}  // namespace qmill::cpu
