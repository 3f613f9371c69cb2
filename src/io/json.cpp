#include "io/json.h"

#include <algorithm>
#include <string_view>

#include "base/require.h"
#include "io/limits.h"
#include "io/mapped_file.h"
#include "io/printable.h"

namespace qmill::io {
namespace {

using nlohmann::json;

std::string dump(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string_view characters_of(std::span<const std::byte> text) {
  return {reinterpret_cast<const char*>(text.data()), text.size()};
}

json parse(std::string_view text, const std::string& source,
           const json::parser_callback_t& callback = nullptr) {
  try {
    json object = json::parse(text, callback);
    require<FileError>(object.is_object(), source, " does not hold a JSON object");
    return object;
  } catch (const json::exception& error) {
    fail_to_parse(source, error);
  }
}

Metadata::Value to_value(const json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  if (value.is_string()) return value.get<std::string>();
  const auto all = [&](auto is_kind) {
    return std::all_of(value.begin(), value.end(), std::mem_fn(is_kind));
  };
  if (all(&json::is_boolean)) {
    const auto flags = value.get<std::vector<bool>>();
    return std::vector<int64_t>(flags.begin(), flags.end());
  }
  if (all(&json::is_number_integer)) return value.get<std::vector<int64_t>>();
  if (all(&json::is_number)) return value.get<std::vector<double>>();
  if (all(&json::is_string)) return value.get<std::vector<std::string>>();
  return dump(value);
}

void flatten(const json& object, const std::string& prefix, const std::string& source,
             Metadata::Entries& entries, Metadata::Keys& nulls) {
  for (const auto& [name, value] : object.items()) {
    const std::string key = prefix + name;
    require<FileError>(key.size() <= kMaxNameBytes && entries.size() + nulls.size() < kMaxKeys,
                       source, " has over ", kMaxKeys, " keys, or one of over ", kMaxNameBytes,
                       " bytes");
    if (value.is_object() && !value.empty()) {
      flatten(value, key + ".", source, entries, nulls);
    } else if (value.is_null() || value.is_object()) {
      nulls.insert(key);
    } else {
      entries.emplace(key, to_value(value));
    }
  }
}

}  // namespace

void fail_to_parse(const std::string& source, const json::exception& error) {
  const std::string_view reason = error.what();  // "[its id] the reason"
  fail<FileError>(source,
                  " is not valid JSON in UTF-8: ", printable(reason.substr(reason.find(' ') + 1)));
}

JsonSize measure_json(std::span<const std::byte> text, const std::string& source) {
  const std::string_view characters = characters_of(text);
  JsonSize size;
  int depth = 0;
  size_t value_start = 0;
  bool in_string = false;
  for (size_t i = 0; i < characters.size(); ++i) {
    require<FileError>(i - value_start <= kMaxJsonValueBytes, source, " has a JSON value of over ",
                       kMaxJsonValueBytes, " bytes");
    const char c = characters[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    if (c == ']' || c == '}') --depth;
    if (c != '[' && c != '{' && c != ',') continue;
    require<FileError>(c == ',' || ++depth <= kMaxJsonDepth, source, " nests JSON over ",
                       kMaxJsonDepth, " deep");
    ++size.values;
    if (c == '{') ++size.objects;
    value_start = i;
  }
  return size;
}

json parse_json_object(std::span<const std::byte> text, const std::string& source) {
  require<FileError>(measure_json(text, source).values <= kMaxJsonValues, source, " has over ",
                     kMaxJsonValues, " JSON values");
  return parse(characters_of(text), source);
}

json read_json(const std::filesystem::path& path, size_t max_bytes) {
  const MappedFile file(path);
  require<FileError>(file.bytes().size() <= max_bytes, file.name(), " has over ", max_bytes,
                     " bytes");
  return parse_json_object(file.bytes(), file.name());
}

void for_each_member(std::span<const std::byte> text, const std::string& source,
                     const std::function<void(const std::string&, const json&)>& visit) {
  using enum json::parse_event_t;
  std::string name;
  size_t values = 0;
  // The parser drops what its callback does not return true for.
  parse(characters_of(text), source, [&](int depth, json::parse_event_t event, json& parsed) {
    if (depth == 0) return event != array_start;
    if (depth == 1 && event == key) {
      name = parsed.get<std::string>();
      values = 0;
    }
    if (event == key || event == object_start || event == array_start) return true;
    if (++values > kMaxMemberValues) {
      fail<FileError>(source, ": ", printable(name), " has over ", kMaxMemberValues, " values");
    }
    if (depth == 1) visit(name, parsed);
    return depth > 1;
  });
}

Metadata to_metadata(const json& object, const std::string& source) {
  Metadata::Entries entries;
  Metadata::Keys nulls;
  flatten(object, "", source, entries, nulls);
  return {source, std::move(entries), std::move(nulls)};
}

std::string to_json(const Metadata& metadata) {
  json object = json::object();
  for (const auto& [key, value] : metadata.entries()) {
    object[key] = std::visit([](const auto& held) { return json(held); }, value);
  }
  return dump(object);
}

}  // namespace qmill::io
