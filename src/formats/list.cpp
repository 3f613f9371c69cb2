#include "formats/list.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <ostream>
#include <string>

#include "base/require.h"

namespace qmill {
namespace {

constexpr auto kFormats = std::apply(
    []<class... F>(F...) {
      return std::array{FormatInfo{F::kFormat, F::kName, F::kValues, sizeof(typename F::Block)}...};
    },
    format::Gguf{});

std::string all_names() {
  std::string names;
  for (const FormatInfo& info : kFormats) names += concat(names.empty() ? "" : ", ", info.name);
  return names;
}

}  // namespace

void fail_unknown_format(Format id) {
  require(!is_grouped(id) && !needs_scales(id), id,
          " has no GGUF blocks: its weights come as several tensors");
  fail("weight format ", static_cast<int>(id), " is not supported: qmill reads ", all_names());
}

std::span<const FormatInfo> formats() { return kFormats; }

const FormatInfo& format_info(Format format) {
  const auto found = std::ranges::find(kFormats, format, &FormatInfo::format);
  if (found == kFormats.end()) fail_unknown_format(format);
  return *found;
}

const FormatInfo& format_info(std::string_view name) {
  const auto same_letter = [](unsigned char given, char upper) {
    return std::toupper(given) == upper;
  };
  for (const FormatInfo& info : kFormats) {
    if (std::ranges::equal(name, info.name, same_letter)) return info;
  }
  fail("weight format '", name, "' is not supported: qmill reads ", all_names());
}

std::ostream& operator<<(std::ostream& out, Format format) {
  if (format == Format::kGptq) return out << "GPTQ";
  if (format == Format::kGptqV2) return out << "GPTQ_V2";
  if (format == Format::kAwq) return out << "AWQ";
  if (format == Format::kCompressedInt) return out << "COMPRESSED_INT";
  if (format == Format::kF8_E4M3_128) return out << format::F8_E4M3_128::kName;
  if (format == Format::kI8) return out << format::I8::kName;
  const auto found = std::ranges::find(kFormats, format, &FormatInfo::format);
  if (found == kFormats.end()) return out << "format " << static_cast<int>(format);
  return out << found->name;
}

}  // namespace qmill
