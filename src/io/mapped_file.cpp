#include "io/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <system_error>

#include "base/require.h"

namespace qmill::io {
namespace {

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

void check(bool succeeded, const std::string& name) {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  fail<FileError>("cannot read ", name, ": ", reason);
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : name_(path.string()) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status = {};
  check(file.number >= 0 && fstat(file.number, &status) == 0, name_);
  require<FileError>(S_ISREG(status.st_mode), name_, " is not a regular file");
  require<FileError>(status.st_size > 0, name_, " is empty; download it again");

  const auto size = static_cast<size_t>(status.st_size);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
  check(data != MAP_FAILED, name_);
  data_ = {static_cast<std::byte*>(data), Unmap{size}};

  const std::string_view text(static_cast<const char*>(data), size);
  require<FileError>(!text.starts_with("version https://git-lfs"), name_,
                     " is a Git LFS pointer, not the file itself; run `git lfs pull`");
}

void MappedFile::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

std::span<const std::byte> MappedFile::range(uint64_t offset, uint64_t length,
                                             std::string_view what) const {
  const size_t size = bytes().size();
  require<FileError>(offset <= size && length <= size - offset, name_, " is truncated: it has ",
                     size, " bytes, and ", what, " needs ", length, " from byte ", offset,
                     "; download it again");
  return bytes().subspan(offset, length);
}

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace qmill::io
