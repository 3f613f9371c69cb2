// A task takes a strip of channels through one sequence, token after token.
#include "cpu/recurrence.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "cpu/activation.h"
#include "cpu/float_rows.h"
#include "qmill/recurrence.h"

namespace qmill::cpu {
namespace {

using recurrence::Rows;
using recurrence::Sequence;

constexpr int kStripChannels = 128;
using Values = std::array<float, kStripChannels>;

struct Strip {
  DType dtype;
  int first;
  int count;

  void load(const void* data, int64_t offset, std::span<float> values) const {
    load_floats({const_cast<void*>(data), dtype, Device::cpu()}, offset, values);
  }

  /// The strip's part of the row that starts at `row`. An absent tensor gives zeros.
  Values load(const void* data, int64_t row = 0) const {
    Values values{};
    if (data != nullptr) load(data, row + first, std::span(values).first(count));
    return values;
  }

  void store(const Values& values, void* data, int64_t row) const {
    store_floats(std::span(values).first(count), {data, dtype, Device::cpu()}, row + first);
  }
};

template <class Op, class Body>
void for_each_strip(ThreadPool& pool, const Op& op, const Body& body) {
  const int64_t strips = ceil_div(op.channels, kStripChannels);
  pool.run(op.batch.size * strips, [&](int64_t task, int) {
    const Sequence sequence = op.batch[static_cast<int>(task / strips)];
    const int first = static_cast<int>(task % strips) * kStripChannels;
    if (sequence.slot < 0) return;
    body(sequence, Strip{op.dtype, first, std::min(kStripChannels, op.channels - first)});
  });
}

/// As `Strip::load`, for a row of gates or their bias.
Values load_gates(const recurrence::RgLru& op, const Strip& strip, const void* data,
                  int64_t row = 0) {
  Values values{};
  for (int i = 0; data != nullptr && i < strip.count;) {
    const int channel = strip.first + i;
    const int run = std::min(strip.count - i, op.gate_block - channel % op.gate_block);
    strip.load(data, row + op.gate_column(channel), std::span(values).subspan(i, run));
    i += run;
  }
  return values;
}

}  // namespace

void rg_lru(ThreadPool& pool, const recurrence::RgLru& op) {
  for_each_strip(pool, op, [&](const Sequence& sequence, const Strip& strip) {
    Values rate = strip.load(op.decay_param);
    for (float& value : rate) value = -8 * softplus(value);
    const Values gate_x_bias = load_gates(op, strip, op.gate_x_bias);
    const Values gate_a_bias = load_gates(op, strip, op.gate_a_bias);
    const Values y_bias = strip.load(op.y_bias);

    float* const h = op.state + sequence.slot * op.slot_stride + strip.first;
    if (!sequence.resumes) std::fill_n(h, strip.count, 0.0F);
    for (int token = 0; token < sequence.length; ++token) {
      const auto row = [&](const Rows& rows) { return rows.offset(sequence, token); };
      const Values x = strip.load(op.x.data, row(op.x));
      const Values y = strip.load(op.y.data, row(op.y));
      const Values gate_x = load_gates(op, strip, op.gate_x.data, row(op.gate_x));
      const Values gate_a = load_gates(op, strip, op.gate_a.data, row(op.gate_a));
      Values out;
      for (int i = 0; i < strip.count; ++i) {
        const float u = x[i] * sigmoid(gate_x[i] + gate_x_bias[i]);
        // 1 - a keeps its precision when a is close to 1.
        const float loss = -std::expm1(rate[i] * sigmoid(gate_a[i] + gate_a_bias[i]));
        const bool starts = token == 0 && !sequence.resumes;
        h[i] = starts ? u : (1 - loss) * h[i] + std::sqrt(loss * (2 - loss)) * u;
        out[i] = h[i] * (op.gelu     ? activate(Activation::kGeluTanh, y[i] + y_bias[i])
                         : op.y.data ? y[i]
                                     : 1);
      }
      strip.store(out, op.out.data, row(op.out));
    }
  });
}

void causal_conv(ThreadPool& pool, const recurrence::CausalConv& op) {
  constexpr int kMaxWidth = CausalConvArgs::kMaxWidth;
  for_each_strip(pool, op, [&](const Sequence& sequence, const Strip& strip) {
    std::array<Values, kMaxWidth> weights{};
    for (int i = 0; i < strip.count; ++i) {
      for (int j = 0; j < op.width; ++j) {
        strip.load(op.weight, (strip.first + i) * op.weight_stride + j, {&weights[j][i], 1});
      }
    }
    const Values bias = strip.load(op.bias);

    // Entry j of the state starts as input j, and token t is input t + width - 1.
    std::array<Values, kMaxWidth> ring{};
    const auto input = [&](int number) -> Values& { return ring[number % kMaxWidth]; };
    const auto state = [&](int j) {
      return op.state + sequence.slot * op.slot_stride + j * op.state_token_stride + strip.first;
    };
    for (int j = 0; sequence.resumes && j < op.width - 1; ++j) {
      std::copy_n(state(j), strip.count, input(j).data());
    }
    const int kept = op.batch.kept(sequence);
    const auto store_state = [&] {
      for (int j = 0; j < op.width - 1; ++j) {
        std::copy_n(input(kept + j).data(), strip.count, state(j));
      }
    };
    if (kept == 0) store_state();
    for (int token = 0; token < sequence.length; ++token) {
      input(token + op.width - 1) = strip.load(op.x.data, op.x.offset(sequence, token));
      Values out = bias;
      for (int j = 0; j < op.width; ++j) {
        const Values& x = input(token + j);
        for (int i = 0; i < kStripChannels; ++i) out[i] += weights[j][i] * x[i];
      }
      for (int i = 0; op.silu && i < strip.count; ++i) out[i] = activate(Activation::kSilu, out[i]);
      strip.store(out, op.out.data, op.out.offset(sequence, token));
      if (token + 1 == kept) store_state();
    }
  });
}

}  // namespace qmill::cpu
