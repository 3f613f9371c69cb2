#include "qmill/model.h"

#include <algorithm>
#include <utility>

#include "base/require.h"
#include "engine/executor.h"
#include "engine/history.h"
#include "engine/memory_plan.h"
#include "engine/sequences.h"
#include "engine/shift.h"

namespace qmill {
namespace {

std::vector<int> sequences_of(std::span<const Input> inputs) {
  std::vector<int> sequences;
  for (const Input& input : inputs) sequences.push_back(input.sequence);
  return sequences;
}

bool is_decode(std::span<const Input> inputs) {
  return std::ranges::all_of(inputs, [](const Input& input) { return input.tokens.size() <= 1; });
}

void require_token(int32_t token, int sequence) {
  require<Error>(token != kNoToken, "the logits of sequence ", sequence,
                 " are not finite: the weights are damaged, or values overflowed an f16 cache");
}

}  // namespace

/// Checks each call, keeps the books, and leaves the device's work to the executor.
class Model::Engine {
 public:
  Engine(const io::Checkpoint& checkpoint, const ModelOptions& options)
      : ctx_(options.device, options.threads),
        stream_(options.device),
        plan_(engine::plan_memory(ctx_, checkpoint, options, free_memory(options.device))),
        weights_(options.device, plan_.weight_bytes),
        sequences_(plan_.limits),
        history_(options.device, plan_.limits.sequences) {
    ctx_.set_stream(stream_.handle());
    models::Loader loader(ctx_, checkpoint, options, models::Arena(weights_), [&](size_t done) {
      if (options.progress) options.progress(done, plan_.weight_bytes);
    });
    network_ = std::make_unique<models::Decoder>(models::load_decoder(loader));

    // Allocated last, so that packing can use this memory.
    cache_ = Buffer(options.device, plan_.cache_bytes);
    step_memory_ = Buffer(options.device, plan_.step_bytes);
    models::Arena cache(cache_);
    executor_.emplace(ctx_, *network_, plan_.limits, options.kv_type, models::Arena(step_memory_),
                      cache, history_.table());
    synchronize(ctx_);
    info_ = {.architecture = models::architecture_of(checkpoint),
             .device = options.device,
             .vocab_size = network_->config().vocab,
             .context = plan_.limits.context,
             .trained_context = network_->config().context,
             .chunk = plan_.limits.chunk,
             .sequences = plan_.limits.sequences,
             .recurrent = plan_.limits.recurrent,
             .parameters = loader.parameters(),
             .weight_bytes = plan_.weight_bytes,
             .cache_bytes = plan_.cache_bytes};
  }

  ~Engine() {
    try {
      synchronize(ctx_);            // Steps in flight use the memory that is about to go.
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
      // A device that has failed runs nothing.
    }
  }

  const ModelInfo& info() const { return info_; }
  engine::Sequences& sequences() { return sequences_; }
  int pending() const { return history_.pending(); }

  void truncate(int sequence, int length) {
    if (length == sequences_.at(sequence).length) return;
    sequences_.truncate(sequence, length);
    history_.forget_sample(sequence);
  }

  void discard(int sequence, int first, int count) {
    const engine::Sequence& held = sequences_.at(sequence);
    require(!info_.recurrent, "a recurrent model cannot discard tokens");
    require(first >= 0 && count >= 0 && first <= held.length - count, "cannot discard ", count,
            " tokens from ", first, " on: sequence ", sequence, " has ", held.length);
    if (count == 0) return;
    try {
      engine::shift_cache(ctx_, executor_->ropes(), executor_->caches(), held, first, count);
    } catch (...) {
      truncate(sequence, first);  // The later tokens may have moved in some layers alone.
      throw;
    }
    sequences_.truncate(sequence, held.length - count);
  }

  void submit(std::span<const Input> inputs) {
    check(inputs);
    run_or_undo(inputs, [&] {
      history_.make_room();
      if (is_decode(inputs)) {
        decode(inputs);
      } else {
        executor_->sample(prefill(inputs, nullptr));
      }
      sampled_rows_ = sequences_of(inputs);
      history_.add(ctx_, sampled_rows_);
    });
  }

  std::vector<int32_t> collect() {
    engine::History::Step step = history_.take();
    for (size_t row = 0; row < step.tokens.size(); ++row) {
      require_token(step.tokens[row], step.sequences[row]);
    }
    return std::move(step.tokens);
  }

  void logits(std::span<const Input> inputs, LogitRows rows, std::span<float> out) {
    check(inputs);
    int64_t count = 0;
    for (const Input& input : inputs) {
      count += rows == LogitRows::kAll ? engine::token_count(input) : 1;
    }
    require(std::ssize(out) == count * info_.vocab_size, "logits: out has ", out.size(),
            " values, and must have ", count, " rows of ", info_.vocab_size);

    run_or_undo(inputs, [&] {
      if (is_decode(inputs)) {
        history_.make_room();
        decode(inputs);
        history_.add_unwanted();
        executor_->read_logits(count, out.data());
      } else if (rows == LogitRows::kAll) {
        prefill(inputs, out.data());
      } else {
        prefill(inputs, nullptr);
        executor_->read_logits(count, out.data());
      }
    });
    sampled_rows_.clear();
    for (const Input& input : inputs) history_.forget_sample(input.sequence);
  }

 private:
  void check(std::span<const Input> inputs) const {
    require(!inputs.empty(), "a step needs at least one input");
    sequences_.require_room(inputs);
    for (const Input& input : inputs) {
      require(!input.tokens.empty() || history_.has_sample(input.sequence), "sequence ",
              input.sequence, " was given no tokens, and has no sample to continue from");
      for (const int32_t token : input.tokens) {
        require(token >= 0 && token < info_.vocab_size, "token id ", token,
                " is outside the vocabulary of ", info_.vocab_size);
      }
    }
  }

  /// If `step` fails, as for want of memory, no sequence counts a token that may not have run.
  template <class Step>
  void run_or_undo(std::span<const Input> inputs, const Step& step) {
    std::vector<int> lengths;
    for (const Input& input : inputs) lengths.push_back(sequences_.at(input.sequence).length);
    try {
      step();
    } catch (...) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (sequences_.at(inputs[i].sequence).length == lengths[i]) continue;
        truncate(inputs[i].sequence, info_.recurrent ? 0 : lengths[i]);
      }
      sampled_rows_.clear();
      executor_->set_steps(history_.steps());
      throw;
    }
  }

  /// The first token of each input. Waits for the device if one of them is a sample.
  std::vector<int32_t> first_tokens(std::span<const Input> inputs) {
    std::vector<int32_t> tokens;
    for (const Input& input : inputs) {
      tokens.push_back(input.tokens.empty() ? history_.sample_of(input.sequence) : input.tokens[0]);
      require_token(tokens.back(), input.sequence);
    }
    return tokens;
  }

  std::vector<const engine::Sequence*> extend(std::span<const Input> inputs) {
    std::vector<const engine::Sequence*> batch;
    for (const Input& input : inputs) {
      sequences_.extend(input.sequence, static_cast<int>(engine::token_count(input)));
      batch.push_back(&sequences_.at(input.sequence));
    }
    return batch;
  }

  void decode(std::span<const Input> inputs) {
    const auto own_sample = [](const Input& input) { return input.tokens.empty(); };
    const bool on_device = std::ranges::all_of(inputs, own_sample) &&
                           std::ranges::equal(inputs, sampled_rows_, {}, &Input::sequence);
    const std::vector<int32_t> ids = on_device ? std::vector<int32_t>() : first_tokens(inputs);
    executor_->decode(extend(inputs), ids);
  }

  std::vector<const engine::Sequence*> prefill(std::span<const Input> inputs, float* all_logits) {
    const std::vector<int32_t> samples = first_tokens(inputs);
    std::vector<Input> given(inputs.begin(), inputs.end());
    for (size_t i = 0; i < given.size(); ++i) {
      if (given[i].tokens.empty()) given[i].tokens = {&samples[i], 1};
    }
    std::vector<const engine::Sequence*> batch = extend(given);
    executor_->prefill(batch, given, all_logits);
    return batch;
  }

  Context ctx_;
  Stream stream_;
  engine::MemoryPlan plan_;
  Buffer weights_;
  Buffer cache_;
  Buffer step_memory_;
  engine::Sequences sequences_;
  engine::History history_;
  std::unique_ptr<models::Decoder> network_;
  std::optional<engine::Executor> executor_;
  ModelInfo info_;
  /// The sequences whose samples lie on the device as the next step's ids, in order.
  std::vector<int> sampled_rows_;
};

Model::Model(const std::filesystem::path& path, const ModelOptions& options)
    : engine_(std::make_unique<Engine>(io::open_checkpoint(path), options)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

const ModelInfo& Model::info() const { return engine_->info(); }
int Model::length(int sequence) const { return engine_->sequences().at(sequence).length; }
void Model::truncate(int sequence, int length) { engine_->truncate(sequence, length); }
void Model::discard(int sequence, int first, int count) {
  engine_->discard(sequence, first, count);
}
void Model::submit(std::span<const Input> inputs) { engine_->submit(inputs); }
int Model::pending() const { return engine_->pending(); }
std::vector<int32_t> Model::collect() { return engine_->collect(); }

void Model::set_sampling(int sequence, const Sampling& sampling) {
  engine_->sequences().set_sampling(sequence, sampling);
}

void Model::logits(std::span<const Input> inputs, LogitRows rows, std::span<float> out) {
  engine_->logits(inputs, rows, out);
}

}  // namespace qmill
