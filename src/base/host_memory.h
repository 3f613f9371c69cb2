#pragma once

#include <cstddef>

namespace qmill {

/// The bytes that this process could take without swapping, within its container's limit.
size_t free_host_memory();

}  // namespace qmill
