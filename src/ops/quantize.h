// Converts weights between formats in host memory, as a model is loaded. Both functions use the
// context's host threads, whatever its device. Rows follow each other without gaps.
#pragma once

#include <cstddef>
#include <span>

#include "qmill/context.h"
#include "qmill/weight.h"

namespace qmill {

/// Throws `InvalidArgument`, with the choices, unless `quantize` can write `format`.
void require_quantizable(Format format);

/// Writes `source`, whose format `from` is F32, F16 or BF16, as the blocks of `to` that
/// `gguf.quantize` gives. `to` is Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 or dense, and a row is a whole
/// number of its blocks. Throws `InvalidArgument` if a value is not finite or too large for `to`.
void quantize(Context& ctx, Format from, std::span<const std::byte> source, Format to,
              std::span<std::byte> blocks);

/// Decodes `blocks` of any format exactly.
void dequantize(Context& ctx, Format format, std::span<const std::byte> blocks,
                std::span<float> values);

}  // namespace qmill
