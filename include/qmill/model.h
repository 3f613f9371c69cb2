#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "qmill/kv_cache.h"
#include "qmill/precision.h"
#include "qmill/tensor.h"
#include "qmill/weight.h"

namespace qmill {

/// What guesses the next tokens, for speculative decoding.
enum class DrafterType : uint8_t {
  kAuto,  ///< `Speculation::model` if it is given, or else the model's MTP layer if it has one.
  kNone,
  kNgrams,  ///< Repeats passages of the request's own text.
  kModel,   ///< A smaller model with the same vocabulary.
  kMtp,     ///< The model's own multi-token prediction layer.
};

/// Lets one pass over the weights verify several guessed tokens. It changes results by rounding
/// alone.
struct Speculation {
  DrafterType drafter = DrafterType::kAuto;
  /// The draft model, or a file that holds the MTP layer.
  std::filesystem::path model{};
  /// The most tokens to draft at once, of which up to 15 count. By default it is 15 for n-grams and
  /// 3 for the others. The engine drafts fewer, or none, where that promises to be faster.
  std::optional<int> max_drafts{};
  bool fixed = false;  ///< Always drafts the most.
  /// For benchmarks on random weights, since THE OUTPUT IS NOT THE MODEL'S: drafts are accepted at
  /// random, so that a round gives this many tokens on average. It implies `fixed`.
  std::optional<float> synthetic_length{};
};

struct ModelOptions {
  Device device{};
  /// Quantizes an unquantized checkpoint while loading it.
  std::optional<Format> quant{};
  /// A LoRA adapter, which is applied beside the weights and not merged: a PEFT folder, or for a
  /// GGUF model also a GGUF file.
  std::filesystem::path lora{};
  KvType kv_type = KvType::kF16;
  /// The most tokens in a sequence. 0 takes the model's own, cut to what fits in memory.
  int context = 0;
  /// The most prompt tokens that go through the model at once.
  int chunk = 2048;
  /// How many sequences exist, numbered from 0. An `Engine` also takes 0, and then picks a number.
  int sequences = 1;
  /// The tokens that the cache holds over all sequences. 0 gives each its whole context; an
  /// `Engine` cuts that to what fits, and takes a modest pool if it picks the number of sequences.
  int64_t cache_tokens = 0;
  /// The threads that compute on the CPU. 0 takes one for each core.
  int threads = 0;
  /// Told how many of the weights' bytes are loaded. What it throws cancels the load.
  std::function<void(size_t done, size_t total)> progress{};
  /// For an `Engine` with the device to itself: in place of a modest pool, it takes what fits.
  bool fill_memory = false;
  Speculation speculation{};  ///< For an `Engine`.
  /// How far the layers' products may round their operands; the head and routers never do. By
  /// default it is `kNative` for a checkpoint that states 8-bit activations, and else `k16Bit`.
  std::optional<Precision> activations{};
  /// On a GPU, the last layers whose matrices lie there. The head counts as the very last, and the
  /// others lie on the host. If neither this nor the next is set, the host takes what does not fit.
  std::optional<int> gpu_layers{};
  std::optional<int> cpu_expert_layers{};  ///< The first layers whose experts lie on the host.
  /// The GPUs that share the layers with `device`, in order. Without this list, the other visible
  /// GPUs take what does not fit, before the host does. An empty list keeps the model off them.
  std::optional<std::vector<Device>> other_devices{};
  /// The proportions in which `device` and then the others take the layers. One with 0 is not used.
  /// By default, each is filled to the same fraction of its free memory.
  std::vector<float> tensor_split{};
};

/// A run of layers on one device. The first also has the embedding, the head and any drafter.
struct StageInfo {
  Device device;
  int layers = 0;
  size_t weight_bytes = 0;
};

struct ModelInfo {
  std::string architecture;
  Device device;  ///< The first stage's.
  int vocab_size = 0;
  int context = 0;          ///< The most tokens in a sequence.
  int trained_context = 0;  ///< What the checkpoint states.
  int chunk = 0;
  int sequences = 0;
  bool recurrent = false;  ///< Whether its state has a fixed size, and cannot be rewound.
  int64_t parameters = 0;
  size_t weight_bytes = 0;  ///< On the devices of all stages.
  size_t cache_bytes = 0;
  int64_t cache_tokens = 0;         ///< Over all sequences.
  std::vector<int32_t> stop_ids{};  ///< The tokens that end an answer, in ascending order.
  DrafterType drafter = DrafterType::kNone;
  int max_drafts = 0;
  /// What the checkpoint states or holds and the model does not use, for the user to read.
  std::vector<std::string> warnings{};
  Precision activations = Precision::k16Bit;  ///< What `ModelOptions` or the checkpoint allows.
  size_t host_bytes = 0;                      ///< Of the weights that a GPU leaves to the host:
  int host_layers = 0;                        ///< those of the first layers,
  int host_expert_layers = 0;                 ///< and the experts of as many or more.
  /// Whether the host holds them twice, so that the GPU can take long prompts.
  bool streams_weights = false;
  std::vector<StageInfo> stages{};
};

/// How a sequence's next token is chosen. The filters apply in the order below, each to what the
/// one before left, and the temperature applies last. A draw's noise depends on the seed and on how
/// many tokens precede it, dropped ones included: in a request's answer, or in a `Model`'s
/// sequence.
struct Sampling {
  int top_k = 0;          ///< Keeps the k likeliest tokens. 0 keeps all.
  float top_p = 1;        ///< Keeps the fewest likeliest tokens whose probabilities reach this.
  float min_p = 0;        ///< Keeps the tokens at least this many times as likely as the best.
  float temperature = 0;  ///< 0 takes the likeliest token.
  uint64_t seed = 0;
};

/// Tokens to append to one sequence.
struct Input {
  int sequence = 0;
  /// Empty stands for the token that the sequence's last `submit` samples, collected or not.
  std::span<const int32_t> tokens{};
};

enum class LogitRows : uint8_t {
  kLast,  ///< One row for each input.
  kAll,   ///< One row for each token, input after input.
};

/// A language model with the state of its sequences, for those who schedule its steps themselves.
/// It works on token ids. `Engine`, in engine.h, schedules requests.
///
/// To keep a GPU busy, submit each step before collecting the one before it:
///
///     const Input prompt[] = {{0, ids}}, own_sample[] = {{0}};
///     model.submit(prompt);
///     while (wanted) {
///       model.submit(own_sample);
///       use(model.collect()[0]);
///     }
///
/// A call that throws `InvalidArgument` has changed nothing. After a want of memory, each sequence
/// that the call named holds a prefix of what it held, which `length` tells, and maybe no sample.
///
/// The same calls give the same bits; another split into chunks or batches changes rounding alone.
/// Use a model from one thread at a time. Separate models may work at once.
class Model {
 public:
  /// `path` is a GGUF file or a Hugging Face folder of safetensors.
  explicit Model(const std::filesystem::path& path, const ModelOptions& options = {});
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  const ModelInfo& info() const;

  /// The tokens that a sequence holds, those of steps not yet collected included.
  int length(int sequence) const;
  /// Keeps a sequence's first `length` tokens. A recurrent model can keep all or none.
  void truncate(int sequence, int length);
  /// Drops `count` tokens from `first` on, and moves the later ones down to their positions, which
  /// makes room to generate on. Those keep what they learned from the dropped ones, and a sample
  /// stays valid. Waits for the device. A recurrent model refuses.
  void discard(int sequence, int first, int count);
  /// Applies to later steps. A sequence starts with `Sampling{}`.
  void set_sampling(int sequence, const Sampling& sampling);

  /// Starts a step, which appends each input to its sequence and samples the token after it.
  /// Inputs may have any lengths, and name each sequence at most once.
  void submit(std::span<const Input> inputs);
  /// The number of steps submitted and not collected.
  int pending() const;
  /// Waits for the oldest such step, and returns a token for each of its inputs. Throws `Error`,
  /// and drops the step, if its logits were not finite.
  std::vector<int32_t> collect();

  /// Appends each input to its sequence, and writes f32 [rows, vocab_size] to host memory. Throws
  /// `Error`, and undoes the call as after a want of memory, if they are not finite.
  void logits(std::span<const Input> inputs, LogitRows rows, std::span<float> out);

 private:
  class Steps;
  std::unique_ptr<Steps> steps_;
};

}  // namespace qmill
