#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "models/load/name.h"

namespace qmill::models {

/// Where a matrix lies.
enum class Site : uint8_t {
  kDevice,
  kHost,
  kStreamed,  ///< On the host, with a copy in the device's layout for steps of many tokens.
};

/// Which stage each layer of a model lies on, and which of its matrices lie on the host instead.
/// Norms, routers and all state stay on their layer's stage, and the head on the first.
struct Placement {
  int host_layers = 0;         ///< The first layers, with their experts.
  int host_expert_layers = 0;  ///< The first layers whose experts alone are there.
  bool streams = false;
  std::vector<int> stage_starts{};  ///< The first layer of each stage after the first.

  /// Whether anything lies on the host.
  bool any() const { return host_layers > 0 || host_expert_layers > 0; }

  Site of_projection(const Name& module) const { return among_first(host_layers, module); }
  Site of_experts(const Name& module) const {
    return among_first(std::max(host_layers, host_expert_layers), module);
  }
  /// A step reads only a few rows of an embedding, so that is the first to leave the device.
  Site of_embedding() const { return any() ? Site::kHost : Site::kDevice; }

  bool operator==(const Placement&) const = default;

 private:
  Site among_first(int layers, const Name& module) const {
    for (int layer = 0; layer < layers; ++layer) {
      if (module.gguf.starts_with(layer_prefix(layer).gguf))
        return streams ? Site::kStreamed : Site::kHost;
    }
    return Site::kDevice;
  }
};

}  // namespace qmill::models
