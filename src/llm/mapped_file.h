#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace headrace::llm {

/// One of a checkpoint's files, mapped for reading.
class MappedFile {
 public:
  /// Throws InputError unless the path leads to a readable regular file that is no Git LFS pointer.
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(data_), size_}; }
  std::string_view text() const { return {static_cast<const char*>(data_), size_}; }

  /// Drops the pages read so far from the process's memory. The bytes stay readable.
  void release() const;

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

/// Counts a dangling link as present, so that a broken download is reported and not passed over.
bool is_present(const std::filesystem::path& path);

}  // namespace headrace::llm
