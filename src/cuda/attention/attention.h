// The CUDA back end's attention. The front doors have checked the arguments.
#pragma once

#include "cuda/device_context.h"
#include "plan/attention/plan.h"
#include "plan/attention/row_pass.h"
#include "plan/attention/transfer.h"
#include "qmill/context.h"

namespace qmill::cuda {

void attention(const DeviceContext& ctx, const attn::Problem& problem,
               const attn::Preparation& preparation, const attn::Plan& plan, Workspace workspace);

/// A row of padding gets zeros in `pass.out`.
void prepare_rows(const DeviceContext& ctx, const attn::RowPass& pass);

void transfer(const DeviceContext& ctx, const attn::Transfer& transfer);

}  // namespace qmill::cuda
