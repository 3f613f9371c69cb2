// Converts activations to the rows that the kernels for many tokens read, with their norm applied:
// fp16, FP8 or int8 with one scale for each token, or int8 with one for each 32 values. A block
// takes a token and reads it once, if it fits the registers. With experts it takes one input of a
// token, and writes a row for each slot that uses it. If there are many inputs and each needs only
// one warp, several share a block.

#include "cuda/launch.cuh"
#include "cuda/matmul/input.cuh"
#include "cuda/matmul/prepare.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/byte_codes.cuh"
#include "cuda/tile/warp.cuh"
#include "formats/int8_rows.h"

namespace qmill::cuda {
namespace {

constexpr int kMaxThreads = 512;
/// A block of this size fits beside a narrow wgmma block.
constexpr int kGuestThreads = 256;
/// The warps that share a block. A block of one takes longer to start than to convert its input.
constexpr int kSharingWarps = 4;
constexpr int kMaxHeldRuns = 4;  // The runs of eight values that a thread keeps in registers.
constexpr int kRunCols = Run::kCols;

using Form = Rows::Form;

/// Reduces each thread's `peak` and each warp's `squares` over the block. Every thread gets the
/// results.
__device__ void reduce_over_block(Peak& peak, double& squares) {
  __shared__ uint32_t warp_peaks[kMaxThreads / 32];
  __shared__ double warp_squares[kMaxThreads / 32];
  const unsigned lane = threadIdx.x % 32;
  peak.reduce_over_warp();
  if (blockDim.x == 32) return;  // The block's other warps have other inputs, or have ended.
  if (lane == 0) {
    warp_peaks[threadIdx.x / 32] = peak.bits;
    warp_squares[threadIdx.x / 32] = squares;
  }
  __syncthreads();
  const bool is_warp = lane < blockDim.x / 32;
  peak.bits = is_warp ? warp_peaks[lane] : 0;
  peak.reduce_over_warp();
  squares = warp_sum(is_warp ? warp_squares[lane] : 0);
}

/// Calls `write(row)` for each row that holds this input of this token.
template <class Write>
__device__ void for_each_row(const PrepareParams& p, int64_t token, int input, Write write) {
  const Routing& routing = p.routing;
  if (!routing.present()) return write(token);
  // Each lane looks one slot up, so that their loads overlap.
  for (int first = input; first < routing.used; first += 32 * routing.inputs) {
    const int use = first + threadIdx.x % 32 * routing.inputs;
    int row = -1;
    if (use < routing.used) {
      const int rank = p.groups.ranks[token * routing.used + use];
      if (const int expert = routing.expert(token, use); expert >= 0)
        row = p.groups.starts[expert] + rank;
    }
    if (row >= 0 && threadIdx.x < 32)
      p.groups.output_offsets[row] = token * p.y_stride + use * routing.use_stride;
#pragma unroll 1
    for (int lane = 0; lane < 32 && first + lane * routing.inputs < routing.used; ++lane) {
      if (const int found = __shfl_sync(kAllLanes, row, lane); found >= 0) {
        write(found);
        continue;
      }
      std::byte* const y =
          p.y + token * p.y_stride + (first + lane * routing.inputs) * routing.use_stride;
#pragma unroll 1
      for (int64_t i = threadIdx.x; i < p.y_row_bytes / 2; i += blockDim.x)
        reinterpret_cast<uint16_t*>(y)[i] = 0;
    }
  }
}

/// Unlike `Peak::add`, this counts a NaN as the largest.
__device__ void add_bits(Peak& peak, const Run& values) {
#pragma unroll
  for (const float value : values.value) peak.bits = max(peak.bits, __float_as_uint(fabsf(value)));
}

/// Two neighbouring lanes hold the codes of 16 columns, whose pairs they interleave.
__device__ uint2 interleaved(const uint32_t (&words)[2]) {
  const bool second = threadIdx.x % 2 != 0;
  const uint32_t other = __shfl_xor_sync(kAllLanes, second ? words[0] : words[1], 1);
  const uint32_t low = second ? other : words[0];
  const uint32_t high = second ? words[1] : other;
  return {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
}

/// The Hadamard transform of the 64 columns that eight lanes hold, divided by 64.
__device__ void mix(Run& values) {
#pragma unroll
  for (float& value : values.value) value *= 1.0F / tiled::kStepCols;
  hadamard(values.value);
#pragma unroll
  for (int distance = 1; distance < tiled::kStepCols / kRunCols; distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1 : 1;
#pragma unroll
    for (float& value : values.value)
      value = fmaf(sign, value, __shfl_xor_sync(kAllLanes, value, distance));
  }
}

/// Rounds a token's values to the 8-bit form F.
template <Form F>
class ByteCoder {
 public:
  __device__ explicit ByteCoder(Peak peak) {
    const float largest = __uint_as_float(peak.bits);
    if constexpr (F == Form::kFp8) {
      // A power of two takes the peak into [224, 448).
      const Peak raised{__float_as_uint(largest * (512.0F / 448))};
      gain_ = raised.gain() / 64;
      scale_ = raised.scale() * 64;
    } else {
      constexpr float kLeast = 0x1p-100F;  // This floor keeps the gain finite.
      scale_ = (largest < kLeast ? kLeast : largest) / 127;
      gain_ = 1 / scale_;
    }
    // A NaN or an infinity among the values makes the scale NaN.
    scale_ = fmaf(largest, 0, scale_);
  }

  __device__ float scale() const { return scale_; }

  /// Every lane of the warp must call this.
  __device__ uint2 codes(const Run& values) const {
    const auto word = [&](const float* four) {
      return F == Form::kFp8 ? to_e4m3(four, gain_) : to_int8(four, gain_);
    };
    return interleaved({word(values.value), word(values.value + 4)});
  }

 private:
  float gain_, scale_;
};

/// Writes a thread's share of a `tiled::Int8Record`, with zeros up to the row's end. Called by
/// whole warps: four lanes hold a run.
__device__ void store_codes(std::byte* row, int column, int cols, const Run& values, float factor) {
  using tiled::Int8Record;
  Peak peak;  // Scaling by the peak's gain keeps the reciprocal in range.
  add_bits(peak, values);
  peak.reduce_over<4>();
  const uint32_t largest = peak.bits;
  const float to_code = largest == 0 ? 0 : __fdividef(127, __uint_as_float(largest) * peak.gain());
  uint32_t words[2] = {};
  int sum = 0;
#pragma unroll
  for (int i = 0; i < kRunCols; ++i) {
    const float code = values.value[i] * peak.gain() * to_code;
    const int rounded = __float2int_rz(code + copysignf(0.5F, code));
    words[i / 4] |= (rounded & 0xFF) << 8 * (i % 4);
    sum += rounded;
  }
  sum = warp_sum<4>(sum);
  const uint2 codes = interleaved(words);

  const int in_step = column % tiled::kStepCols;
  if (column - in_step >= cols) return;
  Int8Record& record = reinterpret_cast<Int8Record*>(row)[column / tiled::kStepCols];
  reinterpret_cast<uint2&>(record.codes[in_step]) = codes;
  if (in_step % Int8Record::kRunCols == 0) {
    const float size = __uint_as_float(largest) * factor * (1.0F / 127);
    record.runs[in_step / Int8Record::kRunCols] = {size, size * static_cast<float>(sum)};
  }
  if (column == cols) *reinterpret_cast<uint4*>(&record + 1) = {};
}

template <class T, bool Aligned, Form F>
__device__ void prepare_token(const PrepareParams& p, int64_t token, int input) {
  constexpr bool kBytes = F != Form::kFp16 && F != Form::kInt8;
  constexpr int kHeldRuns = Aligned ? kMaxHeldRuns : 1;
  const Input& in = p.in;
  const T* const x =
      static_cast<const T*>(in.x) + token * in.stride + input * p.routing.input_stride;
  const int block_cols = kRunCols * blockDim.x;
  Packed<T> held[kHeldRuns];
  const auto column = [&](int run) {
    return run * block_cols + kRunCols * static_cast<int>(threadIdx.x);
  };
  const auto load = [&](int run) { return load_run<Aligned>(x, column(run), in.cols); };
  const auto weighted = [&](const Packed<T>& stored, int run) {
    Run values(stored);
    if (in.norm_weight != nullptr) {
      values.multiply(Run(load_run<Aligned>(in.norm_weight, column(run), in.cols)));
    }
    if constexpr (F == Form::kMixedInt8) mix(values);
    return values;
  };
  const auto for_each_held = [&](auto f) {
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run) {
      if (run * block_cols < in.cols) f(run);
    }
  };
  const auto for_each_other = [&](auto f) {
#pragma unroll 1
    for (int run = kHeldRuns; run * block_cols < in.cols; ++run) f(run);
  };

  Peak peak;
  double squares = 0;
  const auto measure = [&](const Packed<T>& stored, int run) {
    kBytes ? add_bits(peak, weighted(stored, run)) : peak.add(weighted(stored, run).value);
    if (in.norm_weight != nullptr) squares += warp_sum_of_squares(Run(stored));
  };
#pragma unroll
  for (int run = 0; run < kHeldRuns; ++run) held[run] = load(run);
  for_each_other([&](int run) { ptx::prefetch_l1(x + min(column(run), in.cols - 1)); });
  for_each_held([&](int run) { measure(held[run], run); });
  for_each_other([&](int run) { measure(load(run), run); });
  reduce_over_block(peak, squares);
  const float factor = in.norm_weight != nullptr ? norm_factor(in, squares) : 1;
  const ByteCoder<F> coder(peak);

  for_each_row(p, token, input, [&](int64_t row) {
    std::byte* const out = p.rows.data + row * p.rows.stride;
    if (threadIdx.x == 0 && F != Form::kInt8)
      p.rows.scales[row] = (kBytes ? coder.scale() : peak.scale()) * factor;
    const auto store = [&](const Packed<T>& stored, int run) {
      const Run values = weighted(stored, run);
      if constexpr (F == Form::kInt8) {
        store_codes(out, column(run), in.cols, values, factor);
      } else if constexpr (kBytes) {
        const uint2 codes = coder.codes(values);
        if (column(run) < round_up(in.cols, tiled::kStepCols))
          *reinterpret_cast<uint2*>(out + column(run)) = codes;
      } else if (column(run) < in.cols) {
        *reinterpret_cast<uint4*>(out + 2 * column(run)) = values.to_fp16(peak);
      }
    };
    for_each_held([&](int run) {
      // If the compiler widened the runs ahead of time, they would not fit the registers.
      ptx::pin(held[run].words);
      store(held[run], run);
    });
    for_each_other([&](int run) { store(load(run), run); });
  });
}

/// Whether the kernel needs at most 64 registers, so that two of its largest blocks fit on a
/// multiprocessor.
template <class T, Form F>
constexpr bool kIsLight = F == Form::kFp16 || (F != Form::kInt8 && sizeof(T) == 2);

template <class T, bool Aligned, Form F>
__global__ void __launch_bounds__(kMaxThreads, (kIsLight<T, F> ? 2 : 1))
    prepare_activations(const __grid_constant__ PrepareParams p) {
  // With experts, the next kernel reads the list of tiles without `griddep_wait`. So it may start
  // only once the previous kernel has completed that list.
  if (p.routing.present()) ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  prefetch_norm_weights(p.in);
  ptx::griddep_wait();
  const unsigned inputs = max(p.routing.inputs, 1);
  const unsigned index = blockIdx.x * blockDim.y + uniform(threadIdx.y);
  if (index / inputs < p.in.tokens) prepare_token<T, Aligned, F>(p, index / inputs, index % inputs);
}

/// `prepare_plain_bf16` is `prepare_activations` for aligned bf16 without a norm or experts, whose
/// rows fit the registers of `kGuestThreads` threads. The input of a feed-forward's second product
/// is such. With few tokens, instruction fetches dominate the time, and this kernel has far less
/// code.
constexpr int kPlainRuns = 10;

__global__ void __launch_bounds__(kGuestThreads, 4)
    prepare_plain_bf16(const __grid_constant__ PrepareParams p) {
  const auto* const x = static_cast<const nv_bfloat16*>(p.in.x) + blockIdx.x * p.in.stride;
  auto* const out =
      reinterpret_cast<Packed<nv_bfloat16>*>(p.rows.data + blockIdx.x * p.rows.stride);
  const auto place = [](int run) { return run * kGuestThreads + static_cast<int>(threadIdx.x); };
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  Packed<nv_bfloat16> held[kPlainRuns];
  nv_bfloat162 top{};
#pragma unroll
  for (int run = 0; run < kPlainRuns; ++run)
    held[run] = load_run<true>(x, kRunCols * place(run), p.in.cols);
#pragma unroll
  for (const auto& run : held) {
#pragma unroll
    for (const uint32_t pair : run.words) top = __hmax2(top, __habs2(as_bf16x2(pair)));
  }
  Peak peak{uint32_t{__bfloat16_as_ushort(__hmax(top.x, top.y))} << 16};
  double unused = 0;
  reduce_over_block(peak, unused);
  if (threadIdx.x == 0) p.rows.scales[blockIdx.x] = peak.scale();
  const nv_bfloat162 gain = __float2bfloat162_rn(peak.gain());
#pragma unroll
  for (int run = 0; run < kPlainRuns; ++run) {
    if (kRunCols * place(run) >= p.in.cols) return;
#pragma unroll
    for (uint32_t& pair : held[run].words) pair = scaled_to_fp16(pair, gain);
    out[place(run)] = held[run];
  }
}

bool is_plain_bf16(const PrepareParams& p) {
  return p.in.dtype == DType::kBF16 && p.in.aligned && p.in.norm_weight == nullptr &&
         !p.routing.present() && p.rows.form == Form::kFp16 &&
         p.in.cols <= kPlainRuns * kGuestThreads * kRunCols;
}

template <class T, Form F>
auto kernel_for(bool aligned) {
  return aligned ? prepare_activations<T, true, F> : prepare_activations<T, false, F>;
}

template <Form F>
auto kernel_for(const Input& in) {
  if (in.dtype == DType::kF32) return kernel_for<float, F>(in.aligned);
  return in.dtype == DType::kF16 ? kernel_for<half, F>(in.aligned)
                                 : kernel_for<nv_bfloat16, F>(in.aligned);
}

auto kernel_for(Form form, const Input& in) {
  if (form == Form::kInt8) return kernel_for<Form::kInt8>(in);
  if (form == Form::kFp8) return kernel_for<Form::kFp8>(in);
  if (form == Form::kPlainInt8) return kernel_for<Form::kPlainInt8>(in);
  return form == Form::kMixedInt8 ? kernel_for<Form::kMixedInt8>(in) : kernel_for<Form::kFp16>(in);
}

}  // namespace

void launch_prepare_activations(const DeviceContext& ctx, const PrepareParams& params) {
  const auto inputs = static_cast<unsigned>(params.in.tokens * std::max(params.routing.inputs, 1));
  // Few tokens are bound by latency, and many by how much each thread has in flight.
  const bool few = static_cast<int>(inputs) <= ctx.info().multiprocessors;
  if (static_cast<int>(inputs) <= 2 * ctx.info().multiprocessors && is_plain_bf16(params))
    return launch(ctx, prepare_plain_bf16, {dim3(inputs), dim3(kGuestThreads)}, params);
  const int wanted = round_up(ceil_div(params.in.cols, (few ? 1 : kMaxHeldRuns) * kRunCols), 32);
  const int threads = std::min(wanted, few ? kGuestThreads : kMaxThreads);
  const unsigned together = !few && threads == 32 ? kSharingWarps : 1;
  launch(ctx, kernel_for(params.rows.form, params.in),
         {dim3(ceil_div(inputs, together)), dim3(threads, together)}, params);
}

}  // namespace qmill::cuda
