// The CUDA back end's small ops. The front doors have checked the arguments.
#pragma once

#include "args/glue.h"
#include "cuda/device_context.h"

namespace qmill::cuda {

void select_rows(const DeviceContext& ctx, const SelectRowsArgs& args);
void apply_gate(const DeviceContext& ctx, const GateArgs& args);
void sigmoid_gate(const DeviceContext& ctx, const SigmoidGateArgs& args);
void scale_queries(const DeviceContext& ctx, const ScaleQueriesArgs& args);
void rescale(const DeviceContext& ctx, const RescaleArgs& args);
void patch(const DeviceContext& ctx, const PatchArgs& args);
void record_tokens(const DeviceContext& ctx, const RecordTokensArgs& args);

}  // namespace qmill::cuda
