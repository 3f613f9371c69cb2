#pragma once

#include <memory>

#include "models/network.h"

namespace qmill::models {

std::unique_ptr<Network> load_llama(Loader& loader);

}  // namespace qmill::models
