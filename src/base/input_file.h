#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace headrace::llm {

constexpr size_t kMaxTextBytes = 32 << 20;

/// A file that another process may write at any time. All reads see it as it was when it was opened, or fail.
/// It is not mapped, since a mapped file that shrinks raises SIGBUS.
class InputFile {
 public:
  /// Throws InputError unless the path leads to a readable regular file that is no Git LFS pointer.
  explicit InputFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  uint64_t size() const { return static_cast<uint64_t>(opened_.st_size); }

  /// Fills `out` from a range within size(). Throws InputError if the file has changed since it was opened.
  void read(uint64_t offset, std::span<std::byte> out) const;

 private:
  struct Descriptor {
    explicit Descriptor(int opened) : number(opened) {}
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor();

    int number;
  };

  [[noreturn]] void refuse_with_errno() const;
  struct stat status() const;

  std::string name_;
  Descriptor descriptor_;
  struct stat opened_{};
};

/// The whole of a file of at most kMaxTextBytes.
std::string read_text(const std::filesystem::path& path);

/// Counts a dangling link as present, so that a broken download is reported and not passed over.
bool is_present(const std::filesystem::path& path);

}  // namespace headrace::llm
