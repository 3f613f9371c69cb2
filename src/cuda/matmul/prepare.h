#pragma once

#include "cuda/device_context.h"
#include "cuda/matmul/group.h"

namespace qmill::cuda {

/// Activations as the kernels for many tokens read them: a row for each token or slot.
struct Rows {
  enum class Form {
    kFp16,
    kInt8,  ///< `tiled::Int8Record`s, without a scale.
    kBf16,  ///< The caller's own tensor, for BF16 weights in the wgmma kernel.
    /// These three are for the 8-bit wgmma kernel, in the order of `Int8Record::codes`.
    kFp8,
    kPlainInt8,
    kMixedInt8,  ///< After the Hadamard transform that requantize.cu describes.
  };

  std::byte* data;
  int64_t stride;  ///< In bytes.
  int64_t count;
  float* scales = nullptr;  ///< Optional: what each row's sums must be multiplied by.
  Form form = Form::kFp16;
};

struct PrepareParams {
  Input in;
  Rows rows;

  // The remaining members are for products with experts. A slot without an expert is in no tile, so
  // this kernel writes zeros as its results.
  Routing routing{};
  Groups groups{};
  std::byte* y = nullptr;
  int64_t y_stride = 0;
  int64_t y_row_bytes = 0;
};

void launch_prepare_activations(const DeviceContext& ctx, const PrepareParams& params);

}  // namespace qmill::cuda
