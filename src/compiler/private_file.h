// Files that no other user can have written. Root counts as the user, since it can write anything.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

/// `folder` if only the user can write to it, or if it is yet to be made. Otherwise a folder of the user's
/// inside it, or an empty path if another user has taken that name.
std::filesystem::path private_folder(const std::filesystem::path& folder);

/// The content of a regular file, if only the user can write to it, to `folder` and to the folders between.
/// No link below `folder` is followed.
std::optional<std::string> read_private_file(const std::filesystem::path& folder,
                                             const std::filesystem::path& relative, uint64_t most_bytes);

/// Makes a new file, and the folders above it, for the user alone. Says whether all of `content` is in it.
bool create_private_file(const std::filesystem::path& path, std::string_view content);

}  // namespace headrace
