#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/require.h"
#include "io/metadata.h"

namespace qmill::models {

/// Reads the settings under a prefix, checks their ranges, and remembers which were asked for.
/// Each failure is a `FileError` that names the setting.
///
/// JSON's null is refused unless it has one clear meaning: an empty list or object, a flag that is
/// off by default, or what the caller says.
class Settings {
 public:
  static constexpr int64_t kMaxSize = 1 << 24;

  Settings(const io::Metadata& metadata, std::string prefix)
      : metadata_(metadata), prefix_(std::move(prefix)) {}

  /// The settings of a nested object.
  Settings within(std::string_view name) const;
  const std::string& prefix() const { return prefix_; }

  bool has(std::string_view name) const { return metadata_.contains(concat(prefix_, name)); }
  bool is_null(std::string_view name) const { return metadata_.is_null(concat(prefix_, name)); }
  bool is_list(std::string_view name) const { return metadata_.is_list(concat(prefix_, name)); }
  bool is_text(std::string_view name) const;

  using Choices = std::initializer_list<std::string_view>;
  /// Says that a null for one of these settings means its default.
  void nullable(Choices names);
  /// For a setting with several names: the first that is present, which overrides the others.
  std::string spelling(Choices names);

  /// From 1 to `most`.
  int size(std::string_view name, std::optional<int64_t> fallback = {}, int64_t most = kMaxSize);
  /// A size or 0.
  int count(std::string_view name, int fallback = 0);
  /// As `count`, and 0 for JSON's null.
  int count_or_null(std::string_view name, int fallback);
  /// 0, or positive and well within the range of a float.
  double number(std::string_view name, std::optional<double> fallback = {});
  double positive(std::string_view name, std::optional<double> fallback = {});
  /// As `number`, and 0 for JSON's null.
  double number_or_null(std::string_view name, double fallback);
  bool flag(std::string_view name, bool fallback);
  int64_t integer(std::string_view name, int64_t fallback) {
    return metadata_.integer(stated(name), fallback);
  }
  std::vector<int64_t> integers(std::string_view name) { return metadata_.integers(key(name)); }

  /// One of `implemented`.
  std::string choice(std::string_view name, const std::string& fallback, Choices implemented);
  /// A list of them, which is empty if it is absent.
  std::vector<std::string> choices(std::string_view name, Choices implemented);

  /// For a setting of which only the default is implemented.
  void only(std::string_view name, bool implemented);
  void only(std::string_view name, double implemented);
  /// For a setting that does not affect the output.
  void ignore(std::string_view name) { key(name); }
  /// Likewise, for all whose names start with `start`.
  void ignore_all(std::string_view start);

  /// A setting under the prefix that nothing has asked for.
  std::optional<std::string> unread() const;
  void refuse_unread() const;

  /// For a setting whose value can be read in two ways. `reading` says which was taken.
  void doubt(std::string_view name, double value, std::string_view reading) {
    doubts_.push_back(concat(prefix_, name, " is ", value, ", and ", reading));
  }
  const std::vector<std::string>& doubts() const { return doubts_; }

  template <class T>
  void expect(bool condition, std::string_view name, const T& value,
              std::string_view rule = "qmill does not implement that") const {
    require<FileError>(condition, metadata_.source(), ": ", prefix_, name, " is ", value, ", and ",
                       rule);
  }

 private:
  const std::string& key(std::string_view name) {
    return *asked_.insert(prefix_ + std::string(name)).first;
  }
  /// As `key`, for a setting that may not be null.
  const std::string& stated(std::string_view name);

  const io::Metadata& metadata_;
  std::string prefix_;
  std::set<std::string> asked_;
  std::set<std::string> nullable_;
  std::vector<std::string> doubts_;
};

}  // namespace qmill::models
