// GGUF, versions 2 and 3, little-endian:
//
//     "GGUF" | version | tensor count | key count | key-values | tensor list | padding | data
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <iomanip>
#include <limits>
#include <optional>
#include <set>
#include <string_view>
#include <type_traits>

#include "base/integer.h"
#include "base/require.h"
#include "io/limits.h"
#include "io/printable.h"
#include "io/readers.h"

namespace qmill::io {
namespace {

static_assert(std::endian::native == std::endian::little);

struct TensorType {
  uint32_t id;
  std::string_view name;
  int block_values;
  int block_bytes;
};

/// The types that GGUF defines beyond `formats()`, so that a message can name them.
constexpr TensorType kOtherTypes[] = {
    {9, "Q8_1", 32, 36},       {15, "Q8_K", 256, 292},     {24, "I8", 1, 1},
    {25, "I16", 1, 2},         {26, "I32", 1, 4},          {27, "I64", 1, 8},
    {28, "F64", 1, 8},         {31, "Q4_0_4_4", 32, 18},   {32, "Q4_0_4_8", 32, 18},
    {33, "Q4_0_8_8", 32, 18},  {36, "IQ4_NL_4_4", 32, 18}, {37, "IQ4_NL_4_8", 32, 18},
    {38, "IQ4_NL_8_8", 32, 18}};

std::optional<TensorType> find_type(uint32_t id) {
  for (const FormatInfo& info : formats()) {
    if (static_cast<uint32_t>(info.format) == id)
      return {{id, info.name, info.block_values, info.block_bytes}};
  }
  const TensorType* other = std::ranges::find(kOtherTypes, id, &TensorType::id);
  return other == std::end(kOtherTypes) ? std::nullopt : std::optional(*other);
}

enum class ValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};

/// Reads one file from start to end, checking each step against its size and the limits.
class Parser {
 public:
  /// Strings and arrays take several times their size in memory. To check a file, leave them empty.
  enum class Values : uint8_t { kLeftEmpty, kKept };

  Parser(const MappedFile& file, Values values) : file_(file), keep_(values == Values::kKept) {}

  /// Appends the file's tensors to `tensors`.
  Metadata parse(std::vector<StoredTensor>& tensors) {
    read_signature();
    const uint64_t tensor_count = read_count(kMaxGgufTensors - tensors.size(), "tensors");
    Metadata metadata(file_.name(), read_entries(read_count(kMaxKeys, "keys")));
    const int64_t alignment = metadata.integer("general.alignment", 32);
    expect(alignment > 0 && std::has_single_bit(static_cast<uint64_t>(alignment)),
           "general.alignment is ", alignment, ", and must be a power of two");
    read_tensors(tensor_count, static_cast<uint64_t>(alignment), tensors);
    return metadata;
  }

 private:
  template <class... Parts>
  void expect(bool condition, const Parts&... parts) const {
    require<FileError>(condition, file_.name(), ": ", parts...);
  }

  std::string_view take(uint64_t length) {
    expect(length <= kMaxHeaderBytes - position_, "the header has over ", kMaxHeaderBytes,
           " bytes");
    const auto bytes = file_.range(position_, length, "its header");
    position_ += length;
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  template <class T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof(T)).data(), sizeof(T));
    return value;
  }

  uint64_t read_count(uint64_t limit, const char* what) {
    const auto count = read<uint64_t>();
    expect(count <= limit, "it declares ", count, " ", what, ", and the limit is ", limit);
    return count;
  }

  std::string read_name() {
    return std::string(take(read_count(kMaxNameBytes, "bytes in a name")));
  }

  void read_signature() {
    require<FileError>(take(4) == "GGUF", file_.name(),
                       " is not a GGUF file; for a Hugging Face model, give its folder");
    const auto version = read<uint32_t>();
    expect(version == 0 || version % 0x10000 != 0, "big-endian GGUF is not supported");
    expect(version == 2 || version == 3, "GGUF version ", version,
           " is not supported (2 and 3 are)");
  }

  /// Reads a `Stored` as the type that `Metadata` holds it in.
  template <class Stored>
  auto read_scalar() {
    if constexpr (std::is_same_v<Stored, std::string>) {
      const std::string_view text = take(read<uint64_t>());
      return std::string(keep_ ? text : "");
    } else if constexpr (std::is_floating_point_v<Stored>) {
      return double{read<Stored>()};
    } else {
      return static_cast<int64_t>(read<Stored>());
    }
  }

  /// One value, or an array of `count`.
  template <class Stored>
  Metadata::Value read_as(std::optional<uint64_t> count) {
    if (!count) return read_scalar<Stored>();
    std::vector<decltype(read_scalar<Stored>())> values;
    if (keep_) values.reserve(*count);
    for (uint64_t i = 0; i < *count; ++i) {
      auto value = read_scalar<Stored>();
      if (keep_) values.push_back(std::move(value));
    }
    return values;
  }

  Metadata::Value read_value(const std::string& key) {
    auto type = read<ValueType>();
    std::optional<uint64_t> count;
    if (type == ValueType::kArray) {
      type = read<ValueType>();
      count = read_count(array_values_left_, "more values in arrays");
      array_values_left_ -= *count;
    }
    switch (type) {
      // clang-format off
      case ValueType::kU8: return read_as<uint8_t>(count);
      case ValueType::kI8: return read_as<int8_t>(count);
      case ValueType::kU16: return read_as<uint16_t>(count);
      case ValueType::kI16: return read_as<int16_t>(count);
      case ValueType::kU32: return read_as<uint32_t>(count);
      case ValueType::kI32: return read_as<int32_t>(count);
      case ValueType::kU64: return read_as<uint64_t>(count);
      case ValueType::kI64: return read_as<int64_t>(count);
      case ValueType::kF32: return read_as<float>(count);
      case ValueType::kF64: return read_as<double>(count);
      case ValueType::kString: return read_as<std::string>(count);
      case ValueType::kBool: return count ? read_as<uint8_t>(count) : read<uint8_t>() != 0;
      case ValueType::kArray: break;
        // clang-format on
    }
    fail<FileError>(file_.name(), ": key ", printable(key), " has the unsupported value type ",
                    static_cast<uint32_t>(type));
  }

  Metadata::Entries read_entries(uint64_t count) {
    Metadata::Entries entries;
    while (entries.size() < count) {
      const std::string key = read_name();
      expect(entries.emplace(key, read_value(key)).second, "key ", printable(key), " occurs twice");
    }
    return entries;
  }

  struct Listed {
    StoredTensor tensor;
    uint64_t offset;                ///< From the start of the data.
    std::optional<uint64_t> bytes;  ///< Absent for a type that is newer than `kOtherTypes`.
  };

  Listed read_listing() {
    const std::string name = read_name();
    const auto rank = read<uint32_t>();
    expect(rank <= kMaxRank, "tensor ", printable(name), " has over ", kMaxRank, " axes");
    std::vector<uint64_t> shape(rank);  // The file lists the innermost axis first.
    std::generate(shape.rbegin(), shape.rend(), [&] { return read<uint64_t>(); });

    const auto id = read<uint32_t>();
    const std::optional<TensorType> type = find_type(id);
    if (!type)
      return {declare_tensor(file_, name, concat("ggml type ", id), shape), read<uint64_t>(), {}};
    const uint64_t cols = shape.empty() ? 1 : shape.back();
    expect(cols % type->block_values == 0, "tensor ", printable(name), " has ", cols,
           " columns, and ", type->name, " needs a multiple of ", type->block_values);

    StoredTensor tensor = declare_tensor(file_, name, std::string(type->name), shape);
    const uint64_t bytes = tensor.elements() / type->block_values * type->block_bytes;
    return {std::move(tensor), read<uint64_t>(), bytes};
  }

  void read_tensors(uint64_t count, uint64_t alignment, std::vector<StoredTensor>& tensors) {
    std::vector<Listed> listed;
    while (listed.size() < count) listed.push_back(read_listing());
    const uint64_t start = round_up(position_, alignment);
    // A tensor of an unknown type is listed with the bytes up to the next one, or to the file's
    // end.
    std::set<uint64_t> ends = {std::max(file_.bytes().size(), start) - start};
    for (const Listed& entry : listed) ends.insert(entry.offset);
    for (auto& [tensor, offset, bytes] : listed) {
      const std::string what = "tensor " + printable(tensor.name);
      expect(offset % alignment == 0 && offset <= std::numeric_limits<uint64_t>::max() - start,
             what, " has the impossible offset ", offset);
      const auto end = ends.upper_bound(offset);
      const uint64_t room = end == ends.end() ? 1 : *end - offset;
      tensor.data = file_.range(start + offset, bytes.value_or(room), what);
      tensors.push_back(std::move(tensor));
    }
  }

  const MappedFile& file_;
  bool keep_;
  uint64_t position_ = 0;
  uint64_t array_values_left_ = kMaxArrayValues;
};

Metadata add_file(const std::filesystem::path& path, Checkpoint& checkpoint) {
  const MappedFile& file = checkpoint.files.emplace_back(path);
  std::vector<StoredTensor> unwanted;
  Parser(file, Parser::Values::kLeftEmpty).parse(unwanted);
  return Parser(file, Parser::Values::kKept).parse(checkpoint.tensors);
}

/// How the name of a split file's part ends. Parts count from 0 in the metadata.
std::string part_suffix(int64_t part, int64_t parts) {
  return concat(std::setfill('0'), '-', std::setw(5), part + 1, "-of-", std::setw(5), parts,
                ".gguf");
}

/// Reads every part of the file whose part at `path` has the metadata `opened`.
Checkpoint read_parts(const std::string& path, const Metadata& opened) {
  const int64_t parts = opened.integer("split.count");
  const int64_t own_part = opened.integer("split.no");
  require<FileError>(parts <= kMaxFiles && own_part >= 0 && own_part < parts, path,
                     ": split.no is ", own_part, " and split.count ", parts,
                     ", which is impossible");
  const std::string suffix = part_suffix(own_part, parts);
  require<FileError>(path.ends_with(suffix), path,
                     " is part of a split file, so its name must end in ", suffix);
  const std::string stem = path.substr(0, path.size() - suffix.size());

  Checkpoint checkpoint;
  for (int64_t part = 0; part < parts; ++part) {
    Metadata metadata = add_file(stem + part_suffix(part, parts), checkpoint);
    require<FileError>(
        metadata.integer("split.no") == part && metadata.integer("split.count") == parts,
        metadata.source(), " is not the part that its name says");
    if (part == 0) checkpoint.metadata = std::move(metadata);
  }
  return checkpoint;
}

}  // namespace

Checkpoint read_gguf(const std::filesystem::path& path) {
  Checkpoint checkpoint;
  checkpoint.metadata = add_file(path, checkpoint);
  if (checkpoint.metadata.integer("split.count", 1) <= 1) return checkpoint;
  return read_parts(path.string(), checkpoint.metadata);
}

}  // namespace qmill::io
