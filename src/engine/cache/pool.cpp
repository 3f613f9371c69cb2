#include "engine/cache/pool.h"

#include <utility>

namespace qmill::engine {

Pool::Pool(PrefixTree& tree, size_t index, int size)
    : tree_(tree), index_(index), units_(size + 2) {
  units_[start()].previous = units_[start()].next = divider();
  units_[divider()].previous = units_[divider()].next = start();
  for (int32_t unit = 0; unit < size; ++unit) link_before(divider(), unit);
}

void Pool::link_before(int32_t next, int32_t unit) {
  units_[unit].next = next;
  units_[unit].previous = std::exchange(units_[next].previous, unit);
  units_[units_[unit].previous].next = unit;
  ++available_;
}

void Pool::unlink(int32_t unit) {
  units_[units_[unit].previous].next = units_[unit].next;
  units_[units_[unit].next].previous = units_[unit].previous;
  --available_;
}

int32_t Pool::take() {
  int32_t unit = units_[start()].next;
  if (unit == divider()) unit = units_[unit].next;
  if (Prefix* evicted = std::exchange(units_[unit].prefix, nullptr)) {
    evicted->units[index_] = kNoUnit;
    if (!units_[unit].expendable) evicted->likely_start = false;  // Nobody came in time.
    tree_.release(evicted);
  }
  share(unit);
  return unit;
}

void Pool::share(int32_t unit) {
  if (units_[unit].holders++ == 0) unlink(unit);
}

void Pool::release(int32_t unit, bool expendable) {
  if (--units_[unit].holders > 0) return;
  units_[unit].expendable = expendable;
  if (!is_published(unit)) return link_before(units_[start()].next, unit);
  link_before(expendable ? divider() : start(), unit);
}

void Pool::publish(int32_t unit, Prefix& prefix) {
  if (const int32_t twin = find(prefix); twin != kNoUnit && holders(twin) > 0) return;
  ++prefix.references;
  withdraw(prefix);
  prefix.units[index_] = unit;
  units_[unit].prefix = &prefix;
}

void Pool::withdraw(Prefix& prefix) {
  const int32_t unit = std::exchange(prefix.units[index_], kNoUnit);
  if (unit == kNoUnit) return;
  share(unit);
  units_[unit].prefix = nullptr;
  release(unit);
  tree_.release(&prefix);
}

}  // namespace qmill::engine
