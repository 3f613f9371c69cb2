#pragma once

#include "cpu/thread_pool.h"
#include "plan/attention/conversion.h"
#include "plan/attention/problem.h"

namespace qmill::cpu {

/// The rows of `problem.queries` are those of the dot products.
void softmax(ThreadPool& pool, const attn::Problem& problem);
void convert(ThreadPool& pool, const attn::Conversion& conversion);

}  // namespace qmill::cpu
