#include "checkpoint/pattern.h"

#include <fmt/format.h>

namespace headrace::llm {

std::regex compile_pattern(std::string_view prefix, const std::string& pattern, std::string_view suffix,
                           const Json& where) {
  constexpr size_t kMaxLength = 256;
  if (pattern.size() > kMaxLength)
    where.refuse(fmt::format("a pattern has at most {} characters", kMaxLength));
  // Python and ECMAScript read other escaped letters differently.
  if (std::regex_search(pattern, std::regex(R"(\\(?![dDwWsSbB])[A-Za-z])")))
    where.refuse(R"(of escaped letters, a pattern may have only \d, \w, \s, \b and their capitals)");
  try {
    // libstdc++'s flag rules out backtracking.
    return std::regex(fmt::format("{}({}){}", prefix, pattern, suffix),
                      std::regex::ECMAScript | std::regex_constants::__polynomial);
  } catch (const std::regex_error& error) {
    where.refuse(fmt::format("the pattern is no regular expression that we can read: {}", error.what()));
  }
}

}  // namespace headrace::llm
