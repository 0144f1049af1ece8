#pragma once

#include <map>
#include <vector>

#include "compiler/costs.h"
#include "trace/timeline.h"

namespace headrace::bench {

/// The times of one kind of µop or edge, by what each counted as.
class Samples {
 public:
  void add(const Terms& counts, double ns) { times_[counts].push_back(ns); }
  bool empty() const { return times_.empty(); }

  /// The costs, none negative, whose relative errors from the median times have the least sum of squares.
  Terms fit() const;

 private:
  std::map<Terms, std::vector<double>> times_;
};

/// Learns what µops and edges cost from traces.
class TraceCosts {
 public:
  void add(const trace::Timeline& timeline);

  /// Sets those that were seen.
  void fit(Costs& costs) const;
  bool has_seen(std::string_view mnemonic) const { return uops_.contains(mnemonic); }

 private:
  void add_edge(const trace::Span& first);

  std::map<std::string_view, Samples> uops_;
  Samples handoffs_, counters_;
};

}  // namespace headrace::bench
