#include "engine/drafters/source.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <string>

#include "args/round.h"
#include "base/require.h"
#include "models/mtp.h"

namespace qmill::engine {
namespace {

namespace fs = std::filesystem;

/// A pass of a model makes one draft. A match of n-grams makes all, and is often right for long.
constexpr int kDefaultDrafts = 3;
constexpr int kMaxDrafts = Round::kMaxPlaces - 1;

/// llama.cpp's converter writes the MTP layer of NAME-TYPE.gguf to mtp-NAME-TYPE.gguf. A publisher
/// may offer it in one type for all of the model's.
std::optional<fs::path> mtp_file_beside(const fs::path& model) {
  const std::string own = "mtp-" + model.filename().string();
  std::set<fs::path> found;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(fs::absolute(model).parent_path(), unreadable)) {
    const std::string name = entry.path().filename().string();
    if (name == own) return entry.path();
    const size_t type = name.rfind('-');
    if (name.ends_with(".gguf") && type != name.npos && type > own.find('-') &&
        own.starts_with(name.substr(0, type + 1))) {
      found.insert(entry.path());
    }
  }
  return found.empty() ? std::nullopt : std::optional(*found.begin());
}

bool holds_mtp_layer_alone(const io::Checkpoint& file) {
  return file.container == io::Container::kGguf && models::has_mtp_layer(file) &&
         std::ranges::none_of(file.tensors, [](const io::StoredTensor& tensor) {
           return tensor.name.starts_with("blk.0.");
         });
}

DraftSource find_drafter(const io::Checkpoint& target, const Speculation& options) {
  using enum DrafterType;
  DraftSource source{options.drafter};
  if (source.type == kNone || source.type == kNgrams) return source;
  if (!options.model.empty()) {
    source.file = io::open_checkpoint(options.model);
    if (source.type == kAuto) source.type = holds_mtp_layer_alone(*source.file) ? kMtp : kModel;
    if (source.type == kModel) return source;
  } else if (!models::has_mtp_layer(target) && target.container == io::Container::kGguf) {
    if (const auto path = mtp_file_beside(target.name)) source.file = io::open_checkpoint(*path);
  }
  const io::Checkpoint& holder = source.file ? *source.file : target;
  const bool found = models::has_mtp_layer(holder);
  require(found || source.type == kAuto, holder.name, " has no MTP layer to draft with");
  if (!found) return {};
  source.type = kMtp;
  return source;
}

/// The probability p for which a round gives 1 + p + ... + p^drafts = `length` tokens on average.
float rate_for(double length, int drafts) {
  double low = 0, high = 1;
  for (int i = 0; i < 40; ++i) {
    const double rate = (low + high) / 2;
    double tokens = 1;
    for (int draft = 0; draft < drafts; ++draft) tokens = 1 + rate * tokens;
    (tokens < length ? low : high) = rate;
  }
  return static_cast<float>(low);
}

}  // namespace

void check_speculation(const Speculation& options) {
  require(options.max_drafts.value_or(0) >= 0, "the number of drafts is ",
          options.max_drafts.value_or(0), ", and must not be negative");
  require(options.drafter != DrafterType::kModel || !options.model.empty(),
          "drafting with a model needs the path of that model");
  require(options.drafter != DrafterType::kNgrams || options.model.empty(),
          "drafting from n-grams takes no draft model");
}

bool is_automatic(const Speculation& options) {
  return options.drafter == DrafterType::kAuto && options.model.empty() &&
         !options.synthetic_length;
}

DraftSource choose_drafter(const io::Checkpoint& target, const Speculation& options) {
  DraftSource source = options.max_drafts == 0 ? DraftSource{} : find_drafter(target, options);
  if (source.type != DrafterType::kNone) {
    const int usual = source.type == DrafterType::kNgrams ? kMaxDrafts : kDefaultDrafts;
    source.drafts = std::min(options.max_drafts.value_or(usual), kMaxDrafts);
  }
  if (const std::optional<float> length = options.synthetic_length) {
    require(source.drafts > 0, "a synthetic acceptance length needs a drafter");
    require(*length >= 1 && *length <= static_cast<float>(source.drafts + 1),
            "the synthetic acceptance length is ", *length, ", and with ", source.drafts,
            " drafts it must be from 1 to ", source.drafts + 1);
    source.synthetic_rate = rate_for(*length, source.drafts);
  }
  return source;
}

}  // namespace qmill::engine
