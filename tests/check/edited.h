// Small programs that the checker passes, and the edits that make it refuse them.
#pragma once

#include <gmock/gmock.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "check/check.h"

namespace headrace {

/// Each pair replaces the first occurrence of some text.
using Edits = std::initializer_list<std::pair<std::string_view, std::string_view>>;

inline std::string edited(std::string_view program, Edits edits) {
  std::string text(program);
  for (const auto& [from, to] : edits) text.replace(text.find(from), from.size(), to);
  return text;
}

/// The counterexample, or "passes".
inline std::string verdict(std::string_view program, Edits edits = {}) {
  Lines lines;
  const Program parsed = parse_program(edited(program, edits), "p", &lines);
  const std::optional<Finding> finding = check_program(parsed);
  return finding ? to_text(parsed, *finding, "p", lines) : "passes";
}

/// Matches a counterexample that starts with the rule's name and has these words.
template <class... Words>
auto breaks(const char* rule, Words... words) {
  return testing::AllOf(testing::StartsWith(std::string(rule) + ": "), testing::HasSubstr(words)...);
}

}  // namespace headrace
