// The checks that the front doors of products share.
#pragma once

#include <string_view>

#include "ops/checks.h"
#include "qmill/matmul.h"

namespace qmill {

void check_path(std::string_view op, const Context& ctx, MatmulPath path, Precision precision);

/// Passes if `weight` is absent.
void check_norm(std::string_view op, const Checks& checks, const TensorView& weight, float eps,
                int64_t cols);

/// `rows` are, or can take, `cols` quantized activations each.
void check_quantized_rows(std::string_view op, const Checks& checks, std::string_view name,
                          const TensorView& rows, int64_t cols);

/// For a product whose x is quantized.
void check_quantized_input(const Checks& checks, const MatmulArgs& args);

}  // namespace qmill
