#include "bench/trace_costs.h"

#include <algorithm>
#include <ranges>

#include "isa/address.h"
#include "isa/registry.h"

namespace headrace::bench {

using trace::Nanos, trace::Span;

Terms Samples::fit() const {
  // Each row's counts over its time, so that every right answer is 1.
  std::vector<Terms> rows;
  for (auto [counts, times] : times_) {
    const auto median = times.begin() + std::ssize(times) / 2;
    std::ranges::nth_element(times, median);
    Terms& row = rows.emplace_back(counts);
    for (double& count : row) count /= std::max(*median, 1.0);
  }
  // The problem is convex, so taking the best value of each cost in turn finds its minimum.
  Terms costs{};
  for (uint32_t turn = 0; turn < 2000 * costs.size(); ++turn) {
    const size_t term = turn % costs.size();
    double slope = 0, curvature = 0;
    for (const Terms& row : rows) {
      slope += (1 - dot(row, costs)) * row[term];
      curvature += row[term] * row[term];
    }
    if (curvature > 0) costs[term] = std::max(costs[term] + slope / curvature, 0.0);
  }
  return costs;
}

void TraceCosts::add(const trace::Timeline& timeline) {
  for (const Span& span : std::views::join(timeline.units())) {
    if (span.kind() != UopKind::kCompute) continue;
    const bool is_first = span.uop->recv != 0 || span.previous == nullptr;
    if (is_first) add_edge(span);
    const Nanos begin = is_first ? span.ready : span.previous->finish;
    uops_[info_of(*span.uop).name].add(uop_terms(*span.uop, span.event->entries - span.uop->recv),
                                       static_cast<double>(span.finish - begin - span.event->stalled));
  }
}

void TraceCosts::add_edge(const Span& first) {
  const Span *latest = nullptr, *producer = nullptr;
  uint64_t bytes = 0;
  uint32_t rows = 0;
  for (const Span* load : first.loads) {
    const MemoryFields& fields = load->uop->memory;
    if (!takes_slots(load->uop->opcode)) {
      bytes += uint64_t{fields.rows} * fields.cols * bytes_of(fields.place.dtype());
      rows = std::max(rows, fields.rows);
    }
    const Span* const source = load->source != nullptr ? load->source->source : nullptr;
    if (source == nullptr || (producer != nullptr && source->finish <= producer->finish)) continue;
    producer = source;
    latest = load;
  }
  if (latest == nullptr) return;
  const Nanos begin = std::max(producer->finish, first.previous != nullptr ? first.previous->finish : 0);
  Samples& samples = latest->uop->opcode == Opcode::kLoadHandoff ? handoffs_ : counters_;
  samples.add(edge_terms(bytes, rows), static_cast<double>(first.start - begin));
}

void TraceCosts::fit(Costs& costs) const {
  for (const auto& [mnemonic, samples] : uops_) costs.of(mnemonic) = samples.fit();
  if (!handoffs_.empty()) costs.handoff = handoffs_.fit();
  if (!counters_.empty()) costs.counter = counters_.fit();
}

}  // namespace headrace::bench
