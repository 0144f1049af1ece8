// Tables in reports for people.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <string>
#include <vector>

namespace headrace {

using TextRow = std::vector<std::string>;

/// The first column and those in `words` are aligned to the left, and the others to the right.
inline std::string text_table(const std::vector<TextRow>& rows, std::initializer_list<size_t> words = {}) {
  std::vector<size_t> widths(rows[0].size());
  for (const TextRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string result;
  for (const TextRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      result += "  " + (i == 0 || std::ranges::count(words, i) != 0 ? row[i] + padding : padding + row[i]);
    }
    result.erase(result.find_last_not_of(' ') + 1) += '\n';
  }
  return result;
}

}  // namespace headrace
