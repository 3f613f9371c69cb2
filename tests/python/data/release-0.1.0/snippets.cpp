// Gives the C++ snippets of snippets.md the variables that they use, and prints their results.
// test_release_snippets.py writes the .inc files and the tensors.
#include <qmill/attention.h>
#include <qmill/context_parallel.h>
#include <qmill/experts.h>
#include <qmill/grouped.h>
#include <qmill/kv_cache.h>
#include <qmill/matmul.h>
#include <qmill/model.h>
#include <qmill/norm.h>
#include <qmill/prepare_qkv.h>
#include <qmill/recurrence.h>
#include <qmill/rope.h>
#include <qmill/self_attention.h>
#include <qmill/unfused.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <vector>

// What the docs name outside their snippets.
namespace names {

using qmill::attention, qmill::self_attention, qmill::prepare_qkv, qmill::softmax, qmill::convert;
using qmill::move_cache, qmill::route, qmill::expert_matmul, qmill::expert_feed_forward;
using qmill::pack_gated_weight, qmill::rms_norm, qmill::rg_lru, qmill::causal_conv;
using qmill::rope_frequencies, qmill::rotate, qmill::write_cache, qmill::read_cache;
using qmill::scatter_heads, qmill::join_sequences, qmill::cut_sequences, qmill::gather_heads;

template <class Args>
concept HasMatmulOptions = requires(Args a) {
  a.norm_weight, a.norm_eps, a.weights, a.lora, a.bias, a.gate, a.y, a.accumulate, a.prefetch;
};
static_assert(HasMatmulOptions<qmill::MatmulArgs>);
using Cache = decltype(qmill::AttentionArgs::cache);
using Resumed = decltype(qmill::RecurrentBatch::resumed);

}  // namespace names

namespace {

using qmill::DType;
using qmill::TensorView;

constexpr int64_t kRows = 64, kCols = 256, kGroups = 2;

void* allocate(size_t bytes) { return std::aligned_alloc(256, (bytes / 256 + 1) * 256); }

void print(auto value) { std::cout << value << ' '; }

TensorView read(const char* file, DType dtype, std::initializer_list<int64_t> shape) {
  const size_t bytes = std::filesystem::file_size(file);
  void* data = allocate(bytes);
  std::ifstream(file, std::ios::binary).read(static_cast<char*>(data), bytes);
  return TensorView::contiguous(data, dtype, qmill::Device::cpu(), shape);
}

void print_row_sums() {
  qmill::Context ctx(qmill::Device::cpu());
  const TensorView qweight = read("qweight", DType::kI32, {kCols / 8, kRows});
  const TensorView qzeros = read("qzeros", DType::kI32, {kGroups, kRows / 8});
  const TensorView scales = read("scales", DType::kF16, {kGroups, kRows});
  const TensorView g_idx = read("g_idx", DType::kI32, {kCols});
#include "formats-2.inc"

  std::vector<float> ones(kCols, 1), sums(kRows);
  const qmill::Weight& w = weight;
  const auto x = TensorView::contiguous(ones.data(), DType::kF32, ctx.device(), {1, kCols});
  const auto y = TensorView::contiguous(sums.data(), DType::kF32, ctx.device(), {1, kRows});
  void* scratch = allocate(1 << 20);
#include "matmul-2.inc"
  for (const float sum : sums) print(sum);
}

void print_tokens() {
  const std::vector<int32_t> ids = {5, 6, 7};
#include "models-2.inc"
}

}  // namespace

int main() {
  print_row_sums();
  std::cout << '\n';
  print_tokens();
}
