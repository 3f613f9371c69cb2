#pragma once

#include <cstddef>

#include "models/arena.h"

namespace qmill::models {

/// An op that takes a workspace.
template <class Args>
struct Op {
  void (*run)(Context&, const Args&, Workspace);
  size_t (*workspace_bytes)(const Context&, const Args&);

  /// Takes the workspace from `scratch`. If that only measures, so does this.
  void operator()(Context& ctx, Arena& scratch, const Args& args) const {
    if (!scratch.measuring()) return run(ctx, args, scratch.rest());
    scratch.reserve(workspace_bytes(ctx, args));
  }
};

}  // namespace qmill::models
