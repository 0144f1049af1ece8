#include "base/input_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>
#include <system_error>

#include "isa/require.h"

namespace headrace::llm {
namespace {

constexpr std::string_view kLfsPointerStart = "version https://git-lfs";

bool same_time(const timespec& a, const timespec& b) {
  return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/// A writer can set mtime back, but not ctime. Unlinking also moves ctime, and leaves an open file whole.
bool same_contents(const struct stat& a, const struct stat& b) {
  return a.st_size == b.st_size && same_time(a.st_mtim, b.st_mtim) &&
         (same_time(a.st_ctim, b.st_ctim) || a.st_nlink != b.st_nlink);
}

}  // namespace

InputFile::Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : name_(path.string()), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_.number < 0) refuse_with_errno();
  opened_ = status();
  require(S_ISREG(opened_.st_mode), "{}: is not a regular file", name_);
  require(size() > 0, "{}: is empty", name_);
  std::string start(std::min<uint64_t>(size(), kLfsPointerStart.size()), '\0');
  read(0, std::as_writable_bytes(std::span(start)));
  require(start != kLfsPointerStart, "{}: is a Git LFS pointer, not the file itself; run `git lfs pull`",
          name_);
}

void InputFile::refuse_with_errno() const {
  const int error = errno;
  refuse("{}: {}", name_, std::generic_category().message(error));
}

struct stat InputFile::status() const {
  struct stat status{};
  if (fstat(descriptor_.number, &status) != 0) refuse_with_errno();
  return status;
}

void InputFile::read(uint64_t offset, std::span<std::byte> out) const {
  ensure(offset <= size() && out.size() <= size() - offset, "a read is within the file");
  while (!out.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(descriptor_.number, out.data(), out.size(), static_cast<off_t>(offset)));
    if (count < 0) refuse_with_errno();
    if (count == 0) break;
    offset += static_cast<uint64_t>(count);
    out = out.subspan(static_cast<size_t>(count));
  }
  // A write moves the times before it changes the data, so a check after the read covers that read.
  require(out.empty() && same_contents(opened_, status()),
          "{}: changed while it was being read; try again once it is written", name_);
}

std::string read_text(const std::filesystem::path& path) {
  const InputFile file(path);
  require(file.size() <= kMaxTextBytes, "{}: has {} bytes, but the limit is {}", file.name(), file.size(),
          kMaxTextBytes);
  std::string text(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

bool is_present(const std::filesystem::path& path) {
  std::error_code error;
  return exists(symlink_status(path, error));
}

}  // namespace headrace::llm
