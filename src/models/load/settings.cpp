#include "models/load/settings.h"

#include <algorithm>

#include "io/printable.h"

namespace qmill::models {

Settings Settings::within(std::string_view name) const {
  require<FileError>(!has(name), metadata_.source(), ": the setting ", prefix_, name,
                     " must be an object");
  return {metadata_, concat(prefix_, name, ".")};
}

bool Settings::is_text(std::string_view name) const {
  const auto entry = metadata_.entries().find(concat(prefix_, name));
  return entry != metadata_.entries().end() && std::holds_alternative<std::string>(entry->second);
}

const std::string& Settings::stated(std::string_view name) {
  const std::string& full_name = key(name);
  expect(!metadata_.is_null(full_name) || nullable_.contains(full_name), name, "null",
         "must have a value");
  return full_name;
}

void Settings::nullable(Choices names) {
  for (const std::string_view name : names) nullable_.insert(concat(prefix_, name));
}

std::string Settings::spelling(Choices names) {
  for (const std::string_view name : names) ignore(name);
  const auto* present = std::ranges::find_if(names, [&](auto name) { return has(name); });
  return std::string(present == names.end() ? *names.begin() : *present);
}

int Settings::size(std::string_view name, std::optional<int64_t> fallback, int64_t most) {
  const int64_t value = metadata_.integer(stated(name), fallback);
  expect(value >= 1 && value <= most, name, value, concat("must be from 1 to ", most));
  return static_cast<int>(value);
}

int Settings::count(std::string_view name, int fallback) {
  const int64_t value = integer(name, fallback);
  expect(value >= 0 && value <= kMaxSize, name, value, concat("must be from 0 to ", kMaxSize));
  return static_cast<int>(value);
}

int Settings::count_or_null(std::string_view name, int fallback) {
  return is_null(name) ? 0 : count(name, fallback);
}

double Settings::number(std::string_view name, std::optional<double> fallback) {
  const double value = metadata_.number(stated(name), fallback);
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
  return is_null(name) ? 0 : number(name, fallback);
}

bool Settings::flag(std::string_view name, bool fallback) {
  return metadata_.flag(fallback ? stated(name) : key(name), fallback);
}

std::string Settings::choice(std::string_view name, const std::string& fallback,
                             Choices implemented) {
  std::string value = metadata_.text(stated(name), fallback);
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
  expect(metadata_.flag(key(name), implemented) == implemented, name,
         implemented ? "false" : "true");
}

void Settings::only(std::string_view name, double implemented) {
  const double value = metadata_.number(key(name), implemented);
  expect(value == implemented, name, value);
}

void Settings::ignore_all(std::string_view start) {
  const std::string full_start = concat(prefix_, start);
  for (const auto& [full_name, value] : metadata_.entries()) {
    if (full_name.starts_with(full_start)) asked_.insert(full_name);
  }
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
