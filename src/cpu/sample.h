// The CPU back end's sampling. The front door has checked the arguments.
#pragma once

#include <cstddef>

#include "args/sample.h"
#include "cpu/thread_pool.h"
#include "qmill/context.h"

namespace qmill::cpu {

size_t sample_workspace_bytes(const ThreadPool& pool, const SampleArgs& args);
void sample(ThreadPool& pool, const SampleArgs& args, Workspace workspace);

}  // namespace qmill::cpu
