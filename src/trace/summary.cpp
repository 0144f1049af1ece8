#include "trace/summary.h"

#include <algorithm>
#include <set>

#include "trace/tiles.h"

namespace headrace::trace {
namespace {

using Rows = std::map<Operator, OperatorSummary>;

/// Names the operator or load that delivered the last input that a compute µop needed to start.
std::string awaited_by(const Timeline& timeline, const Span& compute) {
  const Span* last = nullptr;
  for (const Span* load : compute.loads) {
    if (last == nullptr || load->arrival() > last->arrival()) last = load;
    if (load->first_entry >= compute.first_entry + compute.uop->recv) break;  // it needs no later tiles yet
  }
  if (last == nullptr) return "dispatch";
  return last->source != nullptr ? std::string(timeline.name_of(last->source->op)) : timeline.name_of(*last);
}

void add_compute(const Timeline& timeline, const Span& span, OperatorSummary& row) {
  const Nanos start = std::max<Nanos>(span.start, 0);
  const Nanos waiting = start - std::max<Nanos>(span.issue, 0);
  const Nanos running = std::max(span.finish, start) - start;
  row.waiting += waiting;
  if (waiting > 0) row.waiting_for[awaited_by(timeline, span)] += waiting;
  if (span.takes_tiles()) {
    row.streaming += running;
    row.starved += std::clamp<Nanos>(span.event->stalled - (start - span.ready), 0, running);
  } else {
    row.computing += running;
  }
}

std::string name_of(const Timeline& timeline, const Hop& hop) {
  switch (hop.kind) {
    case HopKind::kCompute: return timeline.name_of(*hop.to);
    case HopKind::kStore: return "store";
    case HopKind::kFlight: return "flight to the poller";
    case HopKind::kOperand: return "operand to compute";
    case HopKind::kReuse: return "reuse of a place";
    default: return "dispatch";
  }
}

void add_path(const Timeline& timeline, Rows& rows, Summary& summary) {
  const std::vector<Interval> idle = memory_idle(timeline);
  summary.memory_idle = coverage(idle, {0, timeline.length()});

  std::map<std::string, HopSummary> hops;
  for (const Hop& hop : critical_path(timeline)) {
    OperatorSummary& row = rows[hop.to->op];
    row.path[static_cast<size_t>(hop.kind)] += hop.time.length();
    row.memory_idle += coverage(idle, hop.time);
    const std::string name = name_of(timeline, hop);
    HopSummary& total = hops.try_emplace(name, HopSummary{name}).first->second;
    total.count += 1;
    total.time += hop.time.length();
  }
  for (const auto& [name, total] : hops) summary.hops.push_back(total);
  std::ranges::stable_sort(summary.hops, std::greater(), &HopSummary::time);
}

}  // namespace

Summary summarise(const Timeline& timeline) {
  Summary summary;
  Rows rows;
  for (const std::vector<Span>& spans : timeline.units()) {
    std::set<Operator> run_here;
    for (const Span& span : spans) {
      OperatorSummary& row = rows[span.op];
      row.bytes += tile_bytes(timeline.program(), span);
      if (span.kind() != UopKind::kCompute) continue;
      row.streams += run_here.insert(span.op).second ? 1 : 0;
      add_compute(timeline, span, row);
    }
  }
  add_path(timeline, rows, summary);

  for (const Operator op : timeline.operators()) {
    rows[op].name = timeline.name_of(op);
    summary.bytes += rows[op].bytes;
    summary.operators.push_back(std::move(rows[op]));
  }
  return summary;
}

}  // namespace headrace::trace
