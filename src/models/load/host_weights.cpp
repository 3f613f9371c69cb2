#include "models/load/host_weights.h"

#include <cstring>
#include <utility>

namespace qmill::models {

ExpertWeights HostWeights::add(Context& device, const ExpertWeights& stack, Site site,
                               const Pack& pack) {
  ExpertWeights own = stack;
  own.first.device = Device::cpu();
  const size_t own_bytes = packed_bytes(own);
  const size_t copy_bytes = site == Site::kStreamed ? packed_bytes(stack) : 0;
  bytes_ += own_bytes;
  copy_bytes_ += copy_bytes;

  // Even while measuring, a stack needs an address by which it is known.
  Memory memory{.own = Buffer(Device::cpu(), measuring_ ? 1 : own_bytes), .copy = {}};
  own.first.data = memory.own.data();
  if (!measuring_) pack(cpu_, own);
  if (!measuring_ && site == Site::kStreamed) {
    memory.copy = Buffer::pinned(device.device(), copy_bytes);
    ExpertWeights copy = stack;
    copy.first.data = memory.copy.data();
    pack(device, copy);
  }
  stacks_.emplace(own.first.data, std::move(memory));
  return own;
}

void HostWeights::add_constant(const TensorView& view, const void* values) {
  Buffer copy(Device::cpu(), view.elements() * size_of(view.dtype));
  if (copy.bytes() == 0) return;
  std::memcpy(copy.data(), values, copy.bytes());
  constants_.emplace(view.data, std::move(copy));
}

TensorView HostWeights::constant(TensorView view) const {
  const auto found = constants_.find(view.data);
  if (found == constants_.end()) return {};
  view.data = found->second.data();
  view.device = Device::cpu();
  return view;
}

}  // namespace qmill::models
