#include "bindings/rope.h"

#include <tvm/ffi/container/map.h>

#include "bindings/contexts.h"
#include "ops/cache_checks.h"
#include "runtime/runtime.h"

namespace qmill::bindings {

template <>
void list_fields(Fields& field, Rope& rope) {
  field("frequencies", rope.frequencies);
  bool adjacent = false;
  field("adjacent", adjacent);
  rope.pairing = adjacent ? RopePairing::kAdjacent : RopePairing::kHalves;
  field("amplitude", rope.amplitude);
  field("first_section", rope.sections[0]);
  field("second_section", rope.sections[1]);
  field("hadamard", rope.hadamard);
}

TensorView column_of(const ArgumentName& name, const ffi::Tensor& tensor) {
  TensorView view = view_of(name, tensor);
  if (view.rank == 1) view.shape[view.rank++] = 1;
  return view;
}

namespace {

decltype(RopeConfig::scaling) scaling_of(const ffi::String& kind,
                                         const ffi::Map<ffi::String, double>& settings) {
  const auto get = [&](const char* key) { return settings.at(key); };
  if (kind == "default") return {};
  if (kind == "linear") return LinearRopeScaling{get("factor")};
  const auto context = static_cast<int64_t>(get("original_max_position_embeddings"));
  if (kind == "llama3")
    return Llama3RopeScaling{get("factor"), get("low_freq_factor"), get("high_freq_factor"),
                             context};
  if (kind == "dynamic")
    return DynamicRopeScaling{get("factor"), context, static_cast<int64_t>(get("length"))};
  if (kind == "longrope") return LongRopeScaling{get("factor"), context};
  return YarnRopeScaling{
      get("factor"),        context,       get("beta_fast"),     get("beta_slow"),
      get("truncate") != 0, get("mscale"), get("mscale_all_dim")};
}

/// The frequencies on `device`, and the amplitude.
ffi::Array<ffi::Any> make_rope(int width, double base, const ffi::String& kind,
                               const ffi::Map<ffi::String, double>& settings,
                               const ffi::Array<double>& pair_factors, DLDevice device) {
  check_head_dim("Rope", width);
  const RopeConfig config{
      width, base, scaling_of(kind, settings), {pair_factors.begin(), pair_factors.end()}};
  const std::vector<RopeFrequency> frequencies = rope_frequencies(config);
  const ffi::Tensor tensor = allocate({std::ssize(frequencies), 2}, {kDLInt, 32, 1}, device);
  Context& ctx = current_context(device_of(device));
  copy_bytes(ctx, tensor.data_ptr(), frequencies.data(), std::span(frequencies).size_bytes());
  synchronize(ctx);
  return {tensor, rope_amplitude(config)};
}

void rotate_heads(const ffi::Tensor& x, const ffi::Tensor& y, const ffi::Tensor& positions,
                  const Rope& rope) {
  const RotateArgs args{view_of("Rope: x", x), view_of("Rope: the output", y),
                        column_of("Rope: positions", positions), rope};
  Context& ctx = current_context(args.x.device);
  run_op(ctx, 0, [&](Workspace) { rotate(ctx, args); });
}

}  // namespace

QMILL_EXPORT_RECORD(Rope);
QMILL_EXPORT(make_rope, make_rope);
QMILL_EXPORT(rotate, rotate_heads);

}  // namespace qmill::bindings
