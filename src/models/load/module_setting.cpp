#include "models/load/module_setting.h"

#include <algorithm>
#include <optional>
#include <regex>

#include "io/printable.h"
#include "models/load/settings.h"

namespace qmill::models {
namespace {

constexpr double kPeftDefault = 8;  // Of both the rank and alpha.
constexpr int kMaxExpressions = 256;

/// Some tools give every module a pattern of its own, which is its name.
bool is_name(const std::string& pattern) {
  return pattern.find_first_of(R"(\^$|?*+()[]{})") == std::string::npos;
}

bool ends_in_name(const std::string& module, const std::string& name) {
  if (module.size() < name.size()) return false;
  const size_t start = module.size() - name.size();
  return (start == 0 || module[start - 1] == '.') &&
         std::equal(name.begin(), name.end(), module.begin() + start,
                    [](char wanted, char c) { return wanted == '.' || wanted == c; });
}

/// Nothing for a malformed pattern, or one whose cost is not bounded by its length.
std::optional<std::regex> compile(const std::string& pattern) {
  for (const char* costly : {"{", "(?=", "(?!"}) {
    if (pattern.find(costly) != std::string::npos) return std::nullopt;
  }
  try {
    // libstdc++'s flag for matching without backtracking.
    return std::regex(concat(R"((.*\.)?()", pattern, ")"),
                      std::regex::nosubs | std::regex_constants::__polynomial);
  } catch (const std::regex_error&) {
    return std::nullopt;
  }
}

}  // namespace

ModuleSetting::ModuleSetting(const io::Metadata& metadata, const char* name, const char* overrides)
    : source_(metadata.source()), value_(metadata.number(name, kPeftDefault)) {
  const Settings settings(metadata, "");
  settings.expect(!settings.is_null(name), name, "null", "must be a number");
  const std::string prefix = settings.within(overrides).prefix();
  int expressions = 0;
  for (const auto& [key, unused] : metadata.entries()) {
    if (!key.starts_with(prefix)) continue;
    const std::string pattern = key.substr(prefix.size());
    Override& added = overrides_.emplace_back(Override{key, {}, metadata.number(key)});
    if (is_name(pattern)) {
      added.matches = [=](const std::string& module) { return ends_in_name(module, pattern); };
      continue;
    }
    require<FileError>(++expressions <= kMaxExpressions, source_, ": ", overrides, " has over ",
                       kMaxExpressions, " regular expressions");
    const std::optional<std::regex> regex = compile(pattern);
    require<FileError>(regex.has_value(), source_, ": cannot read the pattern ", io::printable(key),
                       " (counted repeats, lookarounds and back-references are not implemented)");
    added.matches = [=](const std::string& module) { return std::regex_match(module, *regex); };
  }
}

double ModuleSetting::of(const std::string& module) const {
  std::optional<double> found;
  for (const auto& [key, matches, value] : overrides_) {
    if (!matches(module)) continue;
    require<FileError>(!found || *found == value, source_, ": ", module,
                       " matches patterns that disagree, such as ", io::printable(key));
    found = value;
  }
  return found.value_or(value_);
}

}  // namespace qmill::models
