// The CPU back end's ops on logits. The front doors have checked the arguments.
#pragma once

#include "args/logits.h"
#include "cpu/thread_pool.h"

namespace qmill::cpu {

void edit_logits(const EditLogitsArgs& args);
void mask_logits(const MaskLogitsArgs& args);
void log_probabilities(ThreadPool& pool, const LogprobArgs& args);

}  // namespace qmill::cpu
