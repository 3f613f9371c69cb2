// Strided conversion, bound by memory. A thread takes the same eight channels of several tokens:
// their addresses share most of the work, and their reads are in flight together.

#include <functional>
#include <limits>
#include <optional>
#include <utility>

#include "cuda/attention/octets.cuh"
#include "cuda/attention/unfused.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace qmill::attn {
namespace {

constexpr int kThreads = 256;
template <class T>
constexpr int kTokens = sizeof(T) == 4 ? 2 : 4;

/// The element type of a plain copy, whatever the tensor's own type is.
using Bits = uint16_t;

/// Adds or multiplies by an operand, which may be absent.
class Term {
 public:
  __device__ Term(const Operand& operand, const Line& line, int64_t channel)
      : operand_(operand), first_(operand.data != nullptr ? operand.at(line, channel) : nullptr) {}

  template <class Operation>
  __device__ void apply(Octet& values, int token, int count, Operation operation) const {
    if (operand_.data == nullptr) return;
    Octet others;
    load_octet(others, first_ + token * operand_.token_stride, operand_.type, count);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = operation(values[i], others[i]);
  }

 private:
  const Operand& operand_;
  const std::byte* first_;
};

/// T is the type of x, or `Bits`.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    convert_kernel(const __grid_constant__ Conversion p) {
  uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto digit = [&](uint64_t base) {
    return static_cast<int64_t>(std::exchange(index, index / base) % base);
  };
  const int64_t channel = digit(ceil_div(p.channels, kOctet)) * kOctet;
  const int64_t head = digit(p.heads);
  const int64_t token = digit(ceil_div(p.tokens, kTokens<T>)) * kTokens<T>;
  const Line line{static_cast<int64_t>(index), token, head};
  const int count = static_cast<int>(std::min<int64_t>(p.channels - channel, int{kOctet}));
  const Conversion::Ends origin = p.origin(line, channel);
  ptx::griddep_wait();
  if (line.sequence >= p.sequences) return;

  const float scale = p.scale != nullptr ? *p.scale : 1;
  Conversion::Ends ends[kTokens<T>] = {};
  Packed<T> held[kTokens<T>] = {};
#pragma unroll
  for (int i = 0; i < kTokens<T>; ++i) {
    if (token + i < p.tokens) ends[i] = p.ends(origin, {line.sequence, token + i, head});
  }
#pragma unroll
  for (int i = 0; i < kTokens<T>; ++i) {
    if (ends[i].from != nullptr && ends[i].to != nullptr)
      held[i] = Packed<T>::load(reinterpret_cast<const T*>(ends[i].from), count);
  }
  const Term bias(p.bias, line, channel), gain(p.gain, line, channel);
#pragma unroll
  for (int i = 0; i < kTokens<T>; ++i) {
    if (ends[i].to == nullptr) continue;
    if (std::is_same_v<T, Bits>) {
      held[i].store(reinterpret_cast<T*>(ends[i].to), count);
      continue;
    }
    Octet values = {};
    if (ends[i].from != nullptr) {
      held[i].widen(values);
#pragma unroll
      for (float& value : values) value = __fmul_rn(value, scale);
      bias.apply(values, i, count, std::plus());
      gain.apply(values, i, count, std::multiplies());
    }
    store_octet(ends[i].to, p.y.type, count, values);
  }
}

/// A thread takes several tokens. If there is only one, this makes another axis the token axis.
Conversion with_several_tokens(Conversion p) {
  constexpr int kParts = kTokens<half>;
  if (p.tokens > 1 || p.rows != nullptr) return p;
  const auto set_strides = [&](auto stride) {
    for (Operand* operand : {&p.x, &p.y, &p.bias, &p.gain})
      operand->token_stride = stride(*operand);
  };
  if (p.sequences >= kParts) {
    std::swap(p.tokens, p.sequences);
    set_strides([](const Operand& operand) { return operand.sequence_stride; });
  } else if (p.heads >= kParts) {
    std::swap(p.tokens, p.heads);
    set_strides([](const Operand& operand) { return operand.head_stride; });
  } else if (p.channels % (kParts * kOctet) == 0) {
    p.tokens = kParts;
    p.channels /= kParts;
    set_strides([&](const Operand& operand) { return p.channels * element_bytes(operand.type); });
  }
  return p;
}

/// The same work as a copy of `Bits`, if it converts nothing and its rows are aligned to them.
std::optional<Conversion> as_bits(Conversion p) {
  const int64_t bytes = p.channels * element_bytes(p.x.type);
  int64_t offsets = bytes;
  for (const Operand& side : {p.x, p.y}) {
    offsets |= reinterpret_cast<intptr_t>(side.data) | side.sequence_stride | side.token_stride |
               side.head_stride;
  }
  if (!p.only_copies() || offsets % int64_t{sizeof(Bits)} != 0) return {};
  p.channels = bytes / int64_t{sizeof(Bits)};
  p.x.type = p.y.type = Element::kF16;
  return p;
}

template <class T>
void launch_for(const cuda::DeviceContext& ctx, const Conversion& conversion) {
  const Conversion p = with_several_tokens(conversion);
  const int64_t blocks = ceil_div(
      p.sequences * ceil_div(p.tokens, kTokens<T>) * p.heads * ceil_div(p.channels, kOctet),
      kThreads);
  require(blocks <= std::numeric_limits<int>::max(), "convert: ", p.lines(), " x ", p.channels,
          " elements are more than one launch holds");
  launch(ctx, convert_kernel<T>, {.grid = dim3(blocks), .block = dim3(kThreads), .prefer_l1 = true},
         p);
}

}  // namespace
}  // namespace qmill::attn

void qmill::cuda::convert(const DeviceContext& ctx, const attn::Conversion& conversion) {
  if (const auto bits = attn::as_bits(conversion)) return attn::launch_for<attn::Bits>(ctx, *bits);
  attn::with_element(conversion.x.type, [&]<class T>(T) { attn::launch_for<T>(ctx, conversion); });
}
