#include "compiler/private_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <memory>

namespace headrace {
namespace {

struct CloseFile {
  void operator()(FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using OpenFile = std::unique_ptr<FILE, CloseFile>;

/// Null on failure. It does not wait for a FIFO's other end.
OpenFile open_at(int folder, const std::filesystem::path& name, int flags) {
  const int descriptor = openat(folder, name.c_str(), flags | O_CLOEXEC | O_NONBLOCK, S_IRUSR | S_IWUSR);
  return OpenFile(descriptor < 0 ? nullptr : fdopen(descriptor, (flags & O_WRONLY) != 0 ? "wb" : "rb"));
}

/// A umask of 002 leaves files writable by their group, which is harmless if the group cannot reach them.
bool is_private(const struct stat& status, bool group_can_reach = true) {
  const mode_t others = group_can_reach ? S_IWGRP | S_IWOTH : S_IWOTH;
  return (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & others) == 0;
}

void create_private_folders(const std::filesystem::path& folder) {
  std::filesystem::path above;
  for (const std::filesystem::path& name : folder) mkdir((above /= name).c_str(), S_IRWXU);
}

}  // namespace

std::filesystem::path private_folder(const std::filesystem::path& folder) {
  struct stat status{};
  if (stat(folder.c_str(), &status) != 0 || is_private(status)) return folder;
  std::filesystem::path own = folder / fmt::format("user-{}", geteuid());
  if (lstat(own.c_str(), &status) != 0 || (S_ISDIR(status.st_mode) && is_private(status))) return own;
  return {};
}

std::optional<std::string> read_private_file(const std::filesystem::path& folder,
                                             const std::filesystem::path& relative, uint64_t most_bytes) {
  // Each is examined once it is open, so that nobody can swap it in between.
  struct stat status{};
  bool group_can_reach = true;
  const auto is_trusted = [&](const OpenFile& file) {
    return file && fstat(fileno(file.get()), &status) == 0 && is_private(status, group_can_reach);
  };
  OpenFile file = open_at(AT_FDCWD, folder, O_RDONLY | O_DIRECTORY);
  for (const std::filesystem::path& name : relative) {
    if (!is_trusted(file)) return std::nullopt;
    group_can_reach &= (status.st_mode & (S_IXGRP | S_IXOTH)) != 0;
    file = open_at(fileno(file.get()), name, O_RDONLY | O_NOFOLLOW);
  }
  if (!is_trusted(file) || !S_ISREG(status.st_mode) || static_cast<uint64_t>(status.st_size) > most_bytes)
    return std::nullopt;
  std::string content(status.st_size, '\0');
  if (std::fread(content.data(), 1, content.size(), file.get()) != content.size()) return std::nullopt;
  return content;
}

bool create_private_file(const std::filesystem::path& path, std::string_view content) {
  create_private_folders(path.parent_path());
  const OpenFile file = open_at(AT_FDCWD, path, O_WRONLY | O_CREAT | O_EXCL);
  return file && std::fwrite(content.data(), 1, content.size(), file.get()) == content.size() &&
         std::fflush(file.get()) == 0;
}

}  // namespace headrace
