#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace qmill::io {

/// A whole file, mapped for reading. Its bytes stay where they are when it is moved.
class MappedFile {
 public:
  /// Throws `FileError` for a file that is unreadable, empty or a Git LFS pointer.
  explicit MappedFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  std::span<const std::byte> bytes() const { return {data_.get(), data_.get_deleter().bytes}; }

  /// Part of `bytes()`. If the file ends too soon, throws a `FileError` that names `what`.
  std::span<const std::byte> range(uint64_t offset, uint64_t length, std::string_view what) const;

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const;
  };

  std::string name_;
  std::unique_ptr<std::byte, Unmap> data_;
};

/// Whether a path exists. It is true of a broken link too, so that opening that reports the fault.
bool is_listed(const std::filesystem::path& path);

}  // namespace qmill::io
