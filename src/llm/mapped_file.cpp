#include "llm/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "isa/require.h"

namespace headrace::llm {
namespace {

[[noreturn]] void refuse_with_errno(const std::filesystem::path& path) {
  const int error = errno;
  refuse("{}: {}", path.string(), std::generic_category().message(error));
}

class Descriptor {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit Descriptor(const std::filesystem::path& path)
      : number_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (number_ < 0) refuse_with_errno(path);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  int number() const { return number_; }

 private:
  int number_;
};

bool is_lfs_pointer(const Descriptor& file) {
  std::array<char, 64> start{};
  if (pread(file.number(), start.data(), start.size(), 0) <= 0) return false;
  return std::string_view(start.data(), start.size()).starts_with("version https://git-lfs");
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path);
  struct stat status{};
  if (fstat(file.number(), &status) != 0) refuse_with_errno(path);
  require(S_ISREG(status.st_mode), "{}: is not a regular file", path.string());
  require(status.st_size > 0, "{}: is empty", path.string());
  require(!is_lfs_pointer(file), "{}: is a Git LFS pointer, not the file itself; run `git lfs pull`",
          path.string());
  size_ = static_cast<size_t>(status.st_size);
  data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (data_ == MAP_FAILED) refuse_with_errno(path);
}

MappedFile::~MappedFile() { munmap(data_, size_); }

void MappedFile::release() const { madvise(data_, size_, MADV_DONTNEED); }

bool is_present(const std::filesystem::path& path) {
  std::error_code error;
  return exists(symlink_status(path, error));
}

}  // namespace headrace::llm
