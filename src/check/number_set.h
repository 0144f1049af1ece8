#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <vector>

namespace headrace::check {

/// A set of numbers that mostly come in long runs.
class NumberSet {
 public:
  size_t runs() const { return runs_.size(); }

  bool contains(uint32_t number) const { return includes(Run{number, number + 1}); }
  bool includes(const NumberSet& other) const {
    return std::ranges::all_of(other.runs_, [&](Run run) { return includes(run); });
  }

  void add(uint32_t number) { add(Run{number, number + 1}); }
  void add(const NumberSet& other) {
    for (const Run run : other.runs_) add(run);
  }

 private:
  struct Run {
    uint32_t begin, end;
  };

  bool includes(Run run) const {
    const auto holder = std::ranges::lower_bound(runs_, run.end, {}, &Run::end);
    return holder != runs_.end() && holder->begin <= run.begin;
  }

  void add(Run run) {
    const auto first = std::ranges::lower_bound(runs_, run.begin, {}, &Run::end);
    const auto last = std::ranges::upper_bound(runs_, run.end, {}, &Run::begin);
    if (first == last) {
      runs_.insert(first, run);
      return;
    }
    *first = {std::min(run.begin, first->begin), std::max(run.end, std::prev(last)->end)};
    runs_.erase(first + 1, last);
  }

  std::vector<Run> runs_;  // in order, with gaps between them
};

}  // namespace headrace::check
