#pragma once

#include "cpu/thread_pool.h"
#include "qmill/norm.h"

namespace qmill::cpu {

void rms_norm(ThreadPool& pool, const RmsNormArgs& args);

}  // namespace qmill::cpu
