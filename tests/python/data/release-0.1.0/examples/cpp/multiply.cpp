// multiply FILE OFFSET TYPE ROWS COLS
//
// Multiplies a vector of ones by the tensor that starts OFFSET bytes into a GGUF file, and prints
// the result. This runs on the CPU. For a GPU, name it as the device and allocate with cudaMalloc.
#include <qmill/matmul.h>
#include <qmill/weight.h>

#include <exception>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

/// Aligned as a workspace must be, which also serves a weight.
struct alignas(256) Line {
  std::byte bytes[256];
};

std::vector<Line> allocate(size_t bytes) { return std::vector<Line>(bytes / sizeof(Line) + 1); }

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6) {
    std::cerr << "usage: multiply FILE OFFSET TYPE ROWS COLS\n";
    return 2;
  }
  const qmill::FormatInfo& format = qmill::format_info(argv[3]);
  const int64_t rows = std::stoll(argv[4]), cols = std::stoll(argv[5]);
  qmill::Context ctx(qmill::Device::cpu());
  qmill::Weight weight{format.format, rows, cols, ctx.device()};
  std::vector<Line> packed = allocate(qmill::packed_bytes(weight));
  weight.data = packed.data();

  std::vector<char> blocks(rows * (cols / format.block_values) * format.block_bytes);
  std::ifstream file(argv[1], std::ios::binary);
  if (!file.seekg(std::stoll(argv[2])).read(blocks.data(), std::ssize(blocks))) {
    throw std::runtime_error("cannot read the tensor");
  }
  qmill::pack_weight(ctx, std::as_bytes(std::span(blocks)), weight);

  std::vector<float> x(cols, 1), y(rows);
  const auto row_of = [&](std::vector<float>& values) {
    return qmill::TensorView::contiguous(values.data(), qmill::DType::kF32, ctx.device(),
                                         {1, std::ssize(values)});
  };
  const qmill::MatmulArgs args{.x = row_of(x), .weights = {&weight, 1}, .y = row_of(y)};
  const size_t bytes = qmill::matmul_workspace_bytes(ctx, args);
  std::vector<Line> workspace = allocate(bytes);
  qmill::matmul(ctx, args, {workspace.data(), bytes});

  for (const float value : y) std::cout << value << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
