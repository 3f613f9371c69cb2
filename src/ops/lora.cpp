#include "ops/lora.h"

#include "base/integer.h"

namespace qmill {

LoraProducts::LoraProducts(const MatmulArgs& args, void* workspace) {
  const Lora& lora = *args.lora;
  const int64_t tokens = args.y.shape[0];
  const auto result = [&](int64_t width) {
    void* const data = workspace == nullptr ? nullptr : static_cast<std::byte*>(workspace) + bytes;
    bytes += round_up(tokens * width * sizeof(float), 256);
    return TensorView::contiguous(data, DType::kF32, args.y.device, {tokens, width});
  };
  auto& [down, up, main] = products;
  down = {.x = args.x,
          .weights = {&lora.a, 1},
          .y = result(lora.a.rows),
          .norm_weight = args.norm_weight,
          .norm_eps = args.norm_eps};
  up = {.x = down.y, .weights = {&lora.b, 1}, .y = result(lora.b.rows), .bias = args.bias};
  main = args;
  main.lora = nullptr;
  main.bias = up.y;
}

}  // namespace qmill
