// The regular expressions by which configs name modules.
#pragma once

#include <regex>
#include <string>
#include <string_view>

#include "base/json.h"

namespace headrace::llm {

/// Compiles a pattern of Python's, after `prefix` and before `suffix`, so that no match can take for ever.
/// Throws InputError, naming `where`, if we might read it otherwise than Python does.
std::regex compile_pattern(std::string_view prefix, const std::string& pattern, std::string_view suffix,
                           const Json& where);

}  // namespace headrace::llm
