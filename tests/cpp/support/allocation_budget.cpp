#include "support/allocation_budget.h"

#include <malloc.h>

#include <cstdlib>
#include <new>
#include <utility>

namespace qmill::test {
namespace {

thread_local AllocationBudget::Limits* current = nullptr;

void* allocate(size_t bytes) {
  if (current && (current->calls-- <= 0 || std::cmp_greater(bytes, current->bytes))) return nullptr;
  void* memory = std::malloc(bytes);
  if (current) current->bytes -= static_cast<int64_t>(malloc_usable_size(memory));
  return memory;
}

void release(void* memory) {
  if (current) current->bytes += static_cast<int64_t>(malloc_usable_size(memory));
  std::free(memory);
}

}  // namespace

AllocationBudget::AllocationBudget(Limits limits) : left(limits) { current = &left; }
AllocationBudget::~AllocationBudget() { current = nullptr; }

}  // namespace qmill::test

void* operator new(size_t bytes) {
  if (void* memory = qmill::test::allocate(bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return qmill::test::allocate(bytes);
}
void operator delete(void* memory) noexcept { qmill::test::release(memory); }
void operator delete(void* memory, size_t) noexcept { qmill::test::release(memory); }
