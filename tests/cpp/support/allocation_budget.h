#pragma once

#include <cstdint>

namespace qmill::test {

/// While one lives, `new` on its thread throws `std::bad_alloc` rather than exceed it.
struct AllocationBudget {
  struct Limits {
    int64_t calls = INT64_MAX;
    int64_t bytes = INT64_MAX / 2;  ///< In use at one time.
  };

  explicit AllocationBudget(Limits limits);
  AllocationBudget(const AllocationBudget&) = delete;
  AllocationBudget& operator=(const AllocationBudget&) = delete;
  ~AllocationBudget();

  Limits left;
};

}  // namespace qmill::test
