#include "models/mtp.h"

#include "models/families/families.h"
#include "support/device_tensor.h"
#include "support/device_test.h"
#include "support/random.h"
#include "support/tiny_llama.h"

namespace qmill::test {
namespace {

/// Logits have a deviation of 1, and rounding costs them 0.5%.
constexpr double kTolerance = 0.025;

class Mtp : public DeviceTest {
 protected:
  DeviceTensor list(const std::vector<int32_t>& values) {
    return DeviceTensor::of(ctx(), DType::kI32, {std::ssize(values)},
                            {values.begin(), values.end()});
  }
};
QMILL_TEST_ON_EVERY_DEVICE(Mtp);

TEST_P(Mtp, LogitsMatchReferenceAfterRejectedDrafts) {
  constexpr int kTokens = 70, kRejected = 3, kHidden = TinyLlama::kHidden;
  TinyLlama llama([](const std::string&) { return Format::kF16; });
  llama.make_mtp_layer();
  const TempFolder folder;
  const io::Checkpoint file = io::open_checkpoint(folder.write("m.gguf", llama.file.bytes()));

  // The layer takes the trunk's hidden states as they are given, so the trunk needs no blocks.
  const Buffer trunk_memory(device(), 4 << 20), memory(device(), 4 << 20),
      scratch(device(), 64 << 20);
  models::Loader trunk_loader(ctx(), file, {}, models::Arena(trunk_memory));
  models::DecoderConfig config = models::read_decoder_config(trunk_loader);
  config.layers.pop_back();
  config.delta.key_heads = 1;
  config.attention.head_norms = config.attention.output_gate = true;
  models::Loader loader(ctx(), file, {}, models::Arena(memory));
  const models::MtpLayer layer(loader, models::Decoder(trunk_loader, config));

  const std::vector<int64_t> pages = {2, TinyLlama::kKvHeads, kPageTokens, TinyLlama::kHeadDim};
  const DeviceTensor keys(ctx(), DType::kF16, pages), values(ctx(), DType::kF16, pages);
  const DeviceTensor page_table = DeviceTensor::of(ctx(), DType::kI32, {1, 2}, {1, 0});
  const DeviceTensor last_hidden(ctx(), DType::kF32, {1, kHidden});
  const DeviceTensor zero = list({0}), starts = list({0, kTokens}), rejected = list({kRejected});
  DeviceTensor length = list({kTokens});
  models::BlockState states[] = {{.cache = {{keys.view()}, {values.view()}, TinyLlama::kHeadDim},
                                  .paged_batch = {length.view(), page_table.view(), starts.view()}},
                                 {.recurrent = last_hidden.view(),
                                  .recurrent_batch = {.slots = zero.view(), .resumed = zero.view()},
                                  .drafts = rejected.view()}};

  Random random(1);
  std::vector<int32_t> ids(kTokens);
  for (int32_t& id : ids) id = random.count(0, TinyLlama::kVocab - 1);
  const std::vector<double> residual = random.normals(kTokens * kHidden, 3);
  models::Runner run(ctx(), models::Arena(scratch));
  layer.follow(run, states, list(ids).view(),
               DeviceTensor::of(ctx(), DType::kF32, {kTokens, kHidden}, residual).view());

  Rows kept;
  for (auto row = residual.begin(); kept.size() < kTokens - kRejected; row += kHidden)
    kept.emplace_back(row, row + kHidden);
  const std::vector<int32_t> next = {7, 8, 9};
  ids.resize(kept.size());
  ids.push_back(next[0]);
  const Rows wanted = llama.mtp_logits(ids, kept, std::span(next).subspan(1));

  const DeviceTensor hidden(ctx(), DType::kF32, {1, kHidden});
  const DeviceTensor logits(ctx(), DType::kF32, {1, TinyLlama::kVocab});
  states[0].paged_batch.row_starts = {};
  layer.recall(run, states, hidden.view());
  for (size_t pass = 0; pass < next.size(); ++pass) {
    length.upload({static_cast<double>(ids.size() + pass)});
    layer.predict(run, states, list({next[pass]}).view(), hidden.view(), logits.view());
    EXPECT_THAT(logits.download(),
                testing::Pointwise(testing::DoubleNear(kTolerance), wanted[pass]));
  }
}

}  // namespace
}  // namespace qmill::test
