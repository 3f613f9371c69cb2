// Y = X W^T on Hopper's 8-bit tensor cores, in FP8 or int8. It is the kernel of wgmma.cuh with
// another inner loop: a step has 128 columns, and the weights need no unpacking, since the
// layout of `ByteCodes` is operand A as it lies in the registers.
#include "cuda/launch.cuh"
#include "cuda/layouts/words.cuh"
#include "cuda/matmul/wgmma8.h"
#include "cuda/matmul/wgmma_roles.cuh"
#include "cuda/ptx/wgmma8.cuh"
#include "cuda/tile/params.cuh"
#include "plan/matmul_wgmma8.h"

namespace qmill::cuda::wgmma_matmul {
namespace {

constexpr int kLaunchRegisters = 168;
[[maybe_unused]] constexpr int kFragmentCols = 32;
/// As in the 16-bit kernels, a scale below this is zero. A row's largest is at least 64.
[[maybe_unused]] constexpr float kLeastScale = 0x1p-24F;

/// `Sum` is float for FP8 and int32_t for int8. Each `ScaleCols` columns of a row have a scale.
template <class Sum, int ScaleCols, int TileTokens>
class Consumer : public ConsumerWarp<Consumer<Sum, ScaleCols, TileTokens>, TileTokens, Sum> {
 public:
  using Consumer::ConsumerWarp::ConsumerWarp;

  template <int Sums>
  __device__ __forceinline__ void multiply(const Piece& piece, Sum (&sums)[Sums]) {
    constexpr tiled::Shape kStored = tiled::Layout<ByteCodes<Float8, ScaleCols>>::kShape;
    static_assert(WgmmaPlan::weight_steps(paired_shape(kStored)) == 2);
    StepFragments fragments[2];
    int in_flight = -1;  // The stage of activations that unfinished wgmmas read.
    float2 unit{1, 1};   // What the sums of this lane's two rows must be multiplied by.
    int steps_left = this->p_.weights.steps - uniform(piece.begin) * kTileSteps;

    int tiles = uniform(piece.end - piece.begin);
    ptx::pin_sums(sums);
    do {
      const std::byte* stored = nullptr;
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        StepFragments& a = fragments[step % 2];
        const auto release_last_step = [&] {
          if (step > 0 || in_flight >= 0) this->release_activations(in_flight);
        };
        if (step % 2 == 0) stored = this->wait_for_weights(kStored.tile_bytes());
        read(stored + kStored.tile_bytes(step % 2 * 2), a);
        if constexpr (kBlockScales) {
          const float2 change = take_scales(stored, step % 2, steps_left-- > 0, unit, a);
          ptx::wgmma_wait<0>();
          release_last_step();
          rescale(sums, change);
        }
        start_step(a, sums);
        if (step % 2 == 1) this->release_weights();
        if constexpr (!kBlockScales) {
          ptx::wgmma_wait<1>();
          release_last_step();
        }
        in_flight = this->pass_activations();
      }
      // ptxas would reserve fragments that are in flight here for the whole kernel. The other
      // warpgroup keeps the tensor cores busy meanwhile.
      if constexpr (TileTokens == WgmmaPlan::kMaxTileTokens) ptx::wgmma_wait<0>();
    } while (--tiles > 0);
    ptx::wgmma_wait<0>();
    ptx::pin_sums(sums);
    this->release_activations(in_flight);
    if constexpr (kBlockScales) rescale(sums, unit);
  }

 private:
  static constexpr bool kBlockScales = ScaleCols == kWgmma8StepCols;

  __device__ __forceinline__ void read(const std::byte* data, StepFragments& a) const {
    const auto words = Words<16>::load_interleaved(data, this->lane_);
#pragma unroll
    for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = words[i];
  }

  /// A second set of accumulators would not fit the registers. So the sums are kept in units of the
  /// latest step's scales, and are rescaled between steps, while the other warpgroup multiplies.
  /// This returns the factors for that rescaling. A step whose scale is zero, or that lies past the
  /// row's end, gets weights of zero.
  __device__ __forceinline__ float2 take_scales(const std::byte* header, int group, bool exists,
                                                float2& unit, StepFragments& a) const {
    const auto scales = Words<2>::load(header, this->lane_ / 4 * 2 + group);
    const auto take = [&](int odd, float& own_unit) {
      const float scale = __uint_as_float(scales[odd]), before = own_unit;
      const bool counts = exists && !(fabsf(scale) < kLeastScale);
      if (counts) own_unit = scale;
#pragma unroll
      for (int i = odd; i < 16; i += 2) a[i / 4][i % 4] = counts ? a[i / 4][i % 4] : 0;
      return before == own_unit ? 1 : __fdividef(before, own_unit);
    };
    return {take(0, unit.x), take(1, unit.y)};
  }

  template <int Sums>
  __device__ __forceinline__ static void rescale(float (&sums)[Sums], float2 factors) {
    ptx::pin_sums(sums);
#pragma unroll
    for (int i = 0; i < Sums; ++i) sums[i] *= i % 4 < 2 ? factors.x : factors.y;
    ptx::pin_sums(sums);
  }

  template <int Sums>
  __device__ __forceinline__ void start_step(StepFragments& a, Sum (&sums)[Sums]) const {
    const ptx::MatrixDescriptor b = this->wait_for_activations();
#pragma unroll
    for (auto& fragment : a) ptx::pin(fragment);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < tiled::kStepFragments; ++i)
      ptx::wgmma8<2 * Sums>(sums, a[i], b.advanced(i * kFragmentCols));
    ptx::wgmma_commit();
  }
};

template <class Sum, int ScaleCols, int TileTokens>
__global__ void __maxnreg__(kLaunchRegisters) kernel8(const __grid_constant__ WgmmaParams p) {
  if constexpr (ptx::kHopper) {
    extern __shared__ __align__(1024) std::byte shared[];
    const int warp = warp_index();
    prefetch_params(p, warp);
    const Block block(p, shared);
    block.initialize(warp);
    // An earlier kernel may be requantizing into int8 weights, so they cannot be read ahead.
    if constexpr (std::is_same_v<Sum, int32_t>) ptx::griddep_wait();
    if (warp >= kConsumerWarps) {
      produce<TileTokens>(block, warp);
    } else {
      ptx::setmaxnreg_inc<consumer_registers(kLaunchRegisters)>();
      Consumer<Sum, ScaleCols, TileTokens> consumer(block, warp);
      block.for_each_piece<true>([&](const Piece& piece) { consumer.run(piece); });
    }
  }
}

template <int TileTokens>
auto kernel_for(Format format) {
  if (format == Format::kI8) return kernel8<int32_t, kWholeRow, TileTokens>;
  return format == Format::kF8_E4M3 ? kernel8<float, kWholeRow, TileTokens>
                                    : kernel8<float, kWgmma8StepCols, TileTokens>;
}

}  // namespace
}  // namespace qmill::cuda::wgmma_matmul

namespace qmill::cuda {

void launch_wgmma8_matmul(const DeviceContext& ctx, const WgmmaParams& params) {
  using wgmma_matmul::kernel_for;
  const WgmmaPlan& plan = params.plan;
  const Format format = params.weights.parts[0].format;
  launch(ctx,
         plan.tile_tokens == kWgmma8MinTileTokens ? kernel_for<kWgmma8MinTileTokens>(format)
                                                  : kernel_for<WgmmaPlan::kMaxTileTokens>(format),
         {dim3(plan.blocks()), dim3(wgmma_matmul::kThreads), plan.shared_bytes(), plan.cluster},
         params);
}

}  // namespace qmill::cuda
