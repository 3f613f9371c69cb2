#include "models/load/settings.h"

#include <algorithm>

#include "io/printable.h"

namespace qmill::models {

Settings Settings::within(std::string_view name) const {
  require<FileError>(!has(name), metadata_.source(), ": the setting ", prefix_, name,
                     " must be an object");
  return {metadata_, concat(prefix_, name, ".")};
}

int Settings::size(std::string_view name, std::optional<int64_t> fallback, int64_t most) {
  const int64_t value = metadata_.integer(key(name), fallback);
  expect(value >= 1 && value <= most, name, value, concat("must be from 1 to ", most));
  return static_cast<int>(value);
}

int Settings::count(std::string_view name, int fallback) {
  const int64_t value = metadata_.is_null(key(name)) ? 0 : metadata_.integer(key(name), fallback);
  expect(value >= 0 && value <= kMaxSize, name, value, concat("must be from 0 to ", kMaxSize));
  return static_cast<int>(value);
}

double Settings::number(std::string_view name, std::optional<double> fallback) {
  const double value = metadata_.number(key(name), fallback);
  expect(value == 0 || (value >= 1e-30 && value <= 1e30), name, value,
         "must be 0, or from 1e-30 to 1e30");
  return value;
}

double Settings::positive(std::string_view name, std::optional<double> fallback) {
  const double value = number(name, fallback);
  expect(value > 0, name, value, "must be positive");
  return value;
}

double Settings::number_or_null(std::string_view name, double fallback) {
  return metadata_.is_null(key(name)) ? 0 : number(name, fallback);
}

std::string Settings::choice(std::string_view name, const std::string& fallback,
                             Choices implemented) {
  std::string value = metadata_.text(key(name), fallback);
  expect(std::ranges::count(implemented, value) > 0, name, io::printable(value));
  return value;
}

std::vector<std::string> Settings::choices(std::string_view name, Choices implemented) {
  std::vector<std::string> values = metadata_.texts(key(name));
  for (const std::string& value : values) {
    expect(std::ranges::count(implemented, value) > 0, name, "a list with " + io::printable(value));
  }
  return values;
}

void Settings::only(std::string_view name, bool implemented) {
  expect(flag(name, implemented) == implemented, name, implemented ? "false" : "true");
}

void Settings::only(std::string_view name, double implemented) {
  const double value = metadata_.number(key(name), implemented);
  expect(value == implemented, name, value);
}

std::optional<std::string> Settings::unread() const {
  for (const auto& [full_name, value] : metadata_.entries()) {
    if (full_name.starts_with(prefix_) && !asked_.contains(full_name)) return full_name;
  }
  return std::nullopt;
}

void Settings::refuse_unread() const {
  if (const auto name = unread()) {
    fail<FileError>(metadata_.source(), " has the setting ", io::printable(*name),
                    ", which qmill does not implement");
  }
}

}  // namespace qmill::models
