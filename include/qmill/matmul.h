#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "qmill/activation.h"
#include "qmill/context.h"
#include "qmill/precision.h"
#include "qmill/tensor.h"
#include "qmill/weight.h"

namespace qmill {

/// The GPU kernel that computes a product. The CPU takes `kAuto` alone.
enum class MatmulPath : uint8_t {
  kAuto,
  kStream,  ///< For few tokens. Any GPU.
  kWgmma,   ///< For many tokens. Hopper.
  kInt8,    ///< For many tokens. Any GPU. Block formats then meet 8-bit activations.
};

/// A low-rank adapter: the product's W becomes W + b * a. The matrices lie as PEFT stores them,
/// with its alpha / rank folded into either. They may have any format.
struct Lora {
  Weight a;  ///< [rank, cols].
  Weight b;  ///< [rows, rank], in the order of W's rows.
};

/// A product with its neighbours fused in. In order:
///
///     h = x * norm_weight / sqrt(mean(x^2) + norm_eps)    with `norm_weight`, else x
///     z = h * W^T + bias                                  W stacks the rows of `weights`
///     z[:, i] = gate(z[:, 2i]) * z[:, 2i + 1]             with `gate`, which halves the width
///     y = z, or y + z with `accumulate`
///
/// x and y are f32, f16 or bf16, with a contiguous last axis and any row stride and alignment.
/// y overlaps no input. Sums are fp32, and the same call gives the same bits.
struct MatmulArgs {
  static constexpr size_t kMaxWeights = 3;

  TensorView x{};                     ///< [tokens, cols], or what `quantize_activations` gave.
  std::span<const Weight> weights{};  ///< Equal in `cols`; their formats may differ.
  TensorView y{};                     ///< [tokens, rows], or [tokens, rows / 2] with `gate`.
  TensorView norm_weight{};           ///< Optional f32 [cols], contiguous.
  float norm_eps = 1e-5F;
  TensorView bias{};           ///< Optional f32 [rows], or [tokens, rows] with any row stride.
  const Lora* lora = nullptr;  ///< Optional.
  Activation gate = Activation::kNone;  ///< Takes one weight, from `pack_gated_weight`.
  bool accumulate = false;
  MatmulPath path = MatmulPath::kAuto;
  /// Optional: the weight of the next product. With few tokens, a Hopper GPU brings the start of it
  /// into L2 as this product ends, while memory would otherwise be idle.
  const Weight* prefetch = nullptr;
  Precision precision = Precision::k16Bit;
};

/// The size of the workspace that `matmul` needs. It also serves the same call with fewer tokens,
/// and depends on no data pointer.
size_t matmul_workspace_bytes(const Context& ctx, const MatmulArgs& args);

/// The kernel and work split that `matmul` would use, as a line for people to read.
std::string describe_matmul(const Context& ctx, const MatmulArgs& args);

void matmul(Context& ctx, const MatmulArgs& args, Workspace workspace);

/// Rounds activations to 8 bits once, for several products. With a = max |x| over a run of 32, a
/// value becomes a / 127 times a whole number, rounded half away from zero.
///
/// `matmul` takes `out`, or any of its rows, as its x: with weights in block formats that do not
/// reorder their columns, and without a norm or an adapter. On a GPU that takes the int8 path. A
/// row's layout is private to the kind of device and to the release.
struct QuantizeActivationsArgs {
  TensorView x{};    ///< f32, f16 or bf16 [tokens, cols], where 32 divides `cols`.
  TensorView out{};  ///< u8 [tokens, quantized_row_bytes(device, cols)], each row aligned to 16.
  TensorView norm_weight{};  ///< Optional: applies the norm of `MatmulArgs` first.
  float norm_eps = 1e-5F;
};

int64_t quantized_row_bytes(Device device, int64_t cols);

void quantize_activations(Context& ctx, const QuantizeActivationsArgs& args);

}  // namespace qmill
