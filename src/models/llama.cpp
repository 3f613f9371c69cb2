#include "models/llama.h"

#include <vector>

#include "models/blocks.h"

namespace qmill::models {
namespace {

class Llama final : public Network {
 public:
  explicit Llama(Loader& loader)
      : Network(read_decoder_config(loader.checkpoint())), vocabulary_(loader, config()) {
    // Converting to GGUF reorders the rows of Q and K so that a pair's channels are neighbours.
    const bool reordered = loader.checkpoint().container == io::Container::kGguf;
    const Rope rope =
        load_rope(loader, config().rope, reordered ? RopePairing::kAdjacent : RopePairing::kHalves);
    for (int layer = 0; layer < config().layers; ++layer) {
      layers_.push_back({{loader, config(), layer, rope}, {loader, config(), layer}});
    }
  }

  void forward(Runner& run, const Pass& pass, const TensorView& residual) const override {
    vocabulary_.embed(run, pass.ids, residual);
    for (const Layer& layer : layers_) {
      layer.attention(run, pass, residual);
      layer.feed_forward(run, residual);
    }
  }

  void project(Runner& run, const TensorView& rows, const TensorView& logits) const override {
    vocabulary_.project(run, rows, logits);
  }

 private:
  struct Layer {
    Attention attention;
    FeedForward feed_forward;
  };

  Vocabulary vocabulary_;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Network> load_llama(Loader& loader) { return std::make_unique<Llama>(loader); }

}  // namespace qmill::models
